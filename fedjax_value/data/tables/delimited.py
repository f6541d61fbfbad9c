"""Text tables as people save them: any separator, a title above the header, and empty rows.

pandas parses the cells. It would fill out a short row in silence, and knows no row's line, so the
rows are counted off first.
"""

import collections
import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from fedjax_value.core.checks import InputError
from fedjax_value.data.reading import TEXT_CELL, TableLimit
from fedjax_value.data.tables import Reading, table
from fedjax_value.data.tables.table import UNNAMED, Table, composed, key_of

_LONGEST_LINE = 2**24
SEPARATORS = ",;\t|"
# The header is looked for in so many lines, and the decimal mark in so many rows.
_HEAD, _SAMPLE = 1000, 200


class NoHeaderError(InputError):
    """No row names the columns that are required."""


class NoRowsError(InputError):
    """A table has nothing but its header."""


@dataclasses.dataclass(frozen=True)
class Request:
    """What is wanted of a table, as `formats.read_table` describes it, and what it may cost."""

    required: Sequence[str]
    as_text: Callable[[str], bool]
    reading: Reading
    limit: TableLimit

    def verbatim(self, title: str) -> bool:
        """Whether the column is kept as it was written."""
        return key_of(title) in map(key_of, self.required) or self.as_text(title)

    def titles(self, path: Path, header: Sequence[str]) -> dict[str, str]:
        """Each column's title, by its key."""
        names = [composed(cell).strip() or f"{UNNAMED}{n}" for n, cell in enumerate(header, 1)]
        keys = [*map(key_of, names)]
        if twice := [key for key, count in collections.Counter(keys).items() if count > 1]:
            raise InputError(f"{path} has two columns named {twice[0]}")
        if lacking := [name for name in self.required if key_of(name) not in keys]:
            raise InputError(f"{path} has no column {lacking[0]}, only {', '.join(names):.200}")
        return dict(zip(keys, names, strict=True))


def read(
    path: Path, file: IO[Any], request: Request, line_numbers: Sequence[int] = range(1, 2**62)
) -> Table:
    """The table in this text."""
    lines, reading = _lines(path, file), request.reading
    head = [line.removeprefix("\ufeff") for line in itertools.islice(lines, _HEAD)]
    request.limit.spend(columns=max((n.count(s) for n in head for s in SEPARATORS), default=0))
    separator, header, skipped = _header(path, head, request.required)
    titles = request.titles(path, header)
    verbatim = {n: [] for n, title in enumerate(titles.values()) if request.verbatim(title)}
    body, numbers, sample = io.BytesIO(), [], []
    for number, row, text in _rows(itertools.chain(head[skipped:], lines), separator, skipped):
        if not any(map(str.strip, row)) or _repeats(row, header):
            continue
        number = line_numbers[number - 1]
        if len(row) < len(header) or any(map(str.strip, row[len(header) :])):
            split = separator == "," and len(row) > len(header) and re.search(r"\d,\d", text[0])
            raise InputError(
                f"{path}, line {number}: {len(row)} cells, under {len(header)} columns"
                + "; is there a decimal comma, or a stray cell?" * bool(split)
            )
        if len(text) > 1 and sum(t.count(separator) >= max(len(header) - 1, 2) for t in text) > 1:
            raise InputError(
                f"{path}, line {number}: a cell runs on over other rows: an open quote?"
            )
        numbers.append(number)
        sample += text if len(numbers) <= _SAMPLE else []
        for place, cells in verbatim.items():
            cells.append(row[place])
        body.write("".join(text).encode())
    if not numbers:
        raise NoRowsError(f"{path} has no rows under its header")

    cells = (cell for _, row, _ in _rows(sample, separator) for cell in row)
    marks = {reading.decimal} if reading.decimal else table.decimal_marks(cells)
    mark = next(iter(marks)) if len(marks) == 1 else None
    # With no mark, as no number has this one, each column is settled by its own cells.
    decimal = mark or ("." if separator == "," and not marks else "\x01")
    rest = [place for place in range(len(header)) if place not in verbatim]
    found = {place: np.array(cells, object) for place, cells in verbatim.items()}
    found |= _parsed(body, rest, reading, sep=separator, decimal=decimal) if rest else {}
    if any(len(cells) != len(numbers) for cells in found.values()):
        raise InputError(f"{path} has a stray quote or control code")
    texts = sum(cells.dtype == object for cells in found.values())
    request.limit.spend(other=TEXT_CELL * texts * len(numbers))
    columns = {key: found[place] for place, key in enumerate(titles)}
    return Table(path, titles, columns, np.array(numbers), mark, reading)


def arrays(frame: pd.DataFrame) -> dict[Any, np.ndarray]:
    """Each column as `Table` holds it. The numeric ones are converted together, for speed."""
    is_number = [dtype.kind in "iuf" for dtype in frame.dtypes]
    numeric = frame if all(is_number) else frame.loc[:, is_number]
    found = dict(zip(numeric.columns, numeric.to_numpy(float, na_value=np.nan).T, strict=True))
    for name in frame.columns.difference(numeric.columns):
        found[name] = np.where(frame[name].isna(), "", frame[name].astype(str).to_numpy(object))
    return found


def _lines(path: Path, file: IO[Any]) -> Iterator[str]:
    while line := file.readline(_LONGEST_LINE):
        if len(line) == _LONGEST_LINE:
            raise InputError(f"{path} has a line of over {_LONGEST_LINE:,} characters")
        yield line


def _parsed(body: io.BytesIO, places: list[int], reading: Reading, **form: Any) -> dict[int, Any]:
    cases = (str.lower, str.upper, str.title)
    blanks = ["NaN", *(case(cell) for cell in reading.blanks for case in cases)]
    body.seek(0)
    # In chunks, pandas would make numbers of some of a column's text.
    form |= {"low_memory": False, "skipinitialspace": True, "keep_default_na": False}
    return arrays(pd.read_csv(body, header=None, usecols=places, na_values=blanks, **form))


def _rows(lines: Iterable[str], separator: str, skipped: int = 0) -> Iterator[tuple[int, Any, Any]]:
    """Each row's first line's number, its cells, and its lines."""
    lines, number = iter(lines), skipped + 1
    for line in lines:
        if '"' in line:
            ahead, copy = itertools.tee(itertools.chain([line], lines))
            rows = csv.reader(ahead, delimiter=separator, skipinitialspace=True)
            row, text = next(rows), [*itertools.islice(copy, rows.line_num)]
        else:  # Three times as fast.
            row, text = line.removesuffix("\n").split(separator), [line]
        yield number, row, text
        number += len(text)


def _header(path: Path, head: list[str], required: Sequence[str]) -> tuple[str, list[str], int]:
    """The separator, the header's cells, and its last line.

    It is the first row with every required name; or with none, the first as wide as most rows.
    """
    wanted = set(map(key_of, required))
    if not wanted and (line := _above_numbers(head)):
        return ";", next(csv.reader(head[line - 1 : line], delimiter=";")), line
    separators = SEPARATORS if wanted else SEPARATORS[1:] + ","
    lone = "," if all(line.rstrip()[-1:] in "," for line in head) else ";"
    for fewest, separator in [*((2, each) for each in separators), (1, lone)]:
        with contextlib.suppress(csv.Error):  # Under a wrong separator, a cell may be too long.
            width = fewest if wanted else _usual_width(head, separator)
            above = [], 0
            for number, row, text in _rows(head, separator):
                while row and not row[-1].strip():
                    row.pop()
                if len(row) >= max(width, fewest) and wanted <= set(map(key_of, row)):
                    if not wanted and len(above[0]) > 1 and row[-1].strip().isdigit():
                        return separator, above[0], above[1]  # Decimal commas widened the rows.
                    return separator, row, number + len(text) - 1
                above = row, number + len(text) - 1
    if any("\0" in line for line in head[:2]):
        raise InputError(f"{path} is not text in that encoding: pass --encoding, such as utf-16-le")
    if not any(map(str.strip, head)):
        raise NoHeaderError(f"{path} is empty")
    start = " ".join(next(filter(str.strip, head), "").split())
    raise NoHeaderError(
        f"{path} has no header row with the columns {' and '.join(required)}; "
        f"it begins {start[:150]!r}"
    )


def _above_numbers(head: list[str]) -> int:
    """The line of a single title above single numbers, whose commas are then decimal; or 0."""
    blanks = Reading().blanks
    filled = [(n, cell) for n, line in enumerate(head, 1) if (cell := line.strip().strip('"% '))]
    numbers = [table.is_number(c) or c.casefold() in blanks for _, c in filled]
    first = numbers.index(True) if any(numbers) else 0
    single = first and not set(filled[first - 1][1]) & set(SEPARATORS)
    return filled[first - 1][0] if single and 2 * sum(numbers) > len(filled) - first else 0


def _usual_width(head: list[str], separator: str) -> int:
    filled = (np.flatnonzero([*map(bool, row)]) for _, row, _ in _rows(head[:20], separator))
    widths = collections.Counter(int(places[-1]) + 1 for places in filled if len(places))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _repeats(row: list[str], header: list[str]) -> bool:
    """A header that recurs, as in files that were joined, is no row."""
    return all(key_of(a).strip("\ufeff") == key_of(b) for a, b in zip(row, header, strict=False))
