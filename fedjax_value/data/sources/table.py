"""Tables as people save them: any separator or letter case, a title above, and empty rows."""

import csv
import dataclasses
import io
import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedjax_value.core.checks import InputError
from fedjax_value.data.sources.files import reading

MAX_TABLE_BYTES = 2**28
_SEPARATORS = ",;\t|"
# Such as 1,234: a fraction in some countries, and over a thousand in others.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_CONTROL = re.compile(r"[\x00-\x08\n-\x1f]")


@dataclasses.dataclass(frozen=True)
class Table:
    """Cells as text, without the spaces around them.

    Attributes:
        columns: The cells of each column, under its name in lower case.
        lines: Each row's line in the file.
    """

    path: Path
    columns: dict[str, list[str]]
    lines: list[int]

    def refuse(self, column: str, row: int, problem: str) -> InputError:
        """An error that points at a cell."""
        cell = self.columns[column][row]
        return InputError(f"{self.path}, line {self.lines[row]}: {column} {cell!r:.60} {problem}")

    def names(self, column: str) -> list[str]:
        """A column of names. None may be empty, or be another one spelt differently."""
        spellings: dict[str, str] = {}
        for row, cell in enumerate(self.columns[column]):
            if not cell:
                raise self.refuse(column, row, "is empty")
            if _CONTROL.search(cell):
                raise self.refuse(column, row, "has a line break or control code: an open quote?")
            plain = unicodedata.normalize("NFKC", cell).casefold().removesuffix(".")
            if (other := spellings.setdefault(plain, cell)) != cell:
                how = "letter case, width or a final full stop"
                raise self.refuse(column, row, f"differs from {other!r} only in {how}")
        return self.columns[column]

    def numbers(self, column: str) -> np.ndarray:
        """A column of finite numbers, with a decimal point or else a decimal comma throughout."""
        cells = self.columns[column]
        commas = [row for row, cell in enumerate(cells) if "," in cell]
        points = any("." in cell for cell in cells)
        if commas and (points or all(_EITHER.fullmatch(cells[row]) for row in commas)):
            raise self.refuse(column, commas[0], "is ambiguous: use a decimal point, and no commas")
        values = np.array([_number(cell.replace(",", ".")) for cell in cells])
        for row in np.flatnonzero(~np.isfinite(values))[:1]:
            raise self.refuse(column, row, "is not a number")
        return values

    def counts(self, column: str) -> np.ndarray:
        """A column of whole numbers from 0 up."""
        for row, cell in enumerate(self.columns[column]):
            if _EITHER.fullmatch(cell):
                raise self.refuse(column, row, "is ambiguous: write it in digits alone")
        values = self.numbers(column)
        for row in np.flatnonzero((values < 0) | (values % 1 != 0) | (values > 2**53))[:1]:
            raise self.refuse(column, row, "is not a count")
        return values.astype(np.int64)


def composed(text: str) -> str:
    """Text with each accent joined to its letter. macOS stores the two apart."""
    return unicodedata.normalize("NFC", text)


def read_table(path: Path, required: Sequence[str]) -> Table:
    """Read a UTF-8 table. Its header is the first row with every `required` name, in any case."""
    wanted = {name.casefold() for name in required}
    with reading(path, csv.Error):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_TABLE_BYTES >> 20} MiB for a table")
        text = composed(path.read_text(encoding="utf-8-sig"))
        for separator in _SEPARATORS:
            rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            for header in rows:
                names = [cell.strip().casefold() for cell in header]
                if wanted <= set(names) and len(names) > 1:
                    body = [(rows.line_num, [cell.strip() for cell in row]) for row in rows]
                    return _table(path, names, body)
    raise InputError(f"{path} has no header row with the columns {' and '.join(required)}")


def _table(path: Path, names: list[str], body: list[tuple[int, list[str]]]) -> Table:
    # A header that recurs, as in files that were joined, is no row.
    body = [(line, row) for line, row in body if any(row) and [c.casefold() for c in row] != names]
    if not body:
        raise InputError(f"{path} has no rows under its header")
    while not names[-1]:
        names.pop()
    for line, row in body:
        if len(row) < len(names) or any(row[len(names) :]):
            raise InputError(f"{path}, line {line}: {len(row)} cells, under {len(names)} columns")
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}")
    # A column with no name is a spreadsheet's margin, or the row numbers that pandas writes.
    columns = {name: [row[i] for _, row in body] for i, name in enumerate(names) if name}
    return Table(path, columns, [line for line, _ in body])


def _number(text: str) -> float:
    try:
        return math.nan if "_" in text else float(text.replace("−", "-"))  # Python reads 1_2 as 12.
    except ValueError:
        return math.nan
