"""A table from an Excel workbook.

Cells come from openpyxl's sheet parser. Its worksheets fill in every empty cell up to the last, and
either do not know which rows are hidden or cannot tell an uncalculated formula from an empty cell.
"""

import bisect
import collections
import contextlib
import csv
import dataclasses
import io
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

from fedjax_value.core.checks import InputError
from fedjax_value.data import reading as files
from fedjax_value.data.tables import delimited
from fedjax_value.data.tables.table import Table, decimal_marks, key_of

_UNCALCULATED = "=…"
# What an XML element costs to parse, in bytes of a `TableLimit`: a cell's, and a style's.
# A row costs as much as three cells' elements.
_ELEMENT, _STYLE = 160, 2048
_TRUE = ("1", "true")


class _Parser(WorkSheetParser):
    """Also collects the formulas' results, by row and column."""

    results: dict[tuple[int, int], Any]

    def parse_cell(self, element: Any) -> Any:
        cell = super().parse_cell(element)
        if element.find(FORMULA_TAG) is not None:
            text = element.get("t") == "str" and element.find(VALUE_TAG) is not None
            self.results[cell["row"], cell["column"]] = "" if text else cell["value"]
        return cell


def read(path: Path, request: delimited.Request) -> Table:
    """The table of the one sheet that has the required columns."""
    reading, required, limit = request.reading, request.required, request.limit
    # openpyxl warns of styles, and passes on whatever its XML parser raises.
    with files.reading(path, Exception), warnings.catch_warnings(action="ignore"):
        stale = _inspect(path, limit)
        book = openpyxl.load_workbook(path, read_only=True, keep_links=False)
        with contextlib.closing(book):
            sheets = [s for s in book if key_of(reading.sheet or s.title) == key_of(s.title)]
            if not sheets:
                raise InputError(
                    f"{path} has no sheet {reading.sheet}, only {', '.join(book.sheetnames)}"
                )
            contents = {sheet: _cells(sheet, stale, limit) for sheet in sheets}
    found = {}
    for sheet, (rows, hidden) in contents.items():
        text = _as_text(rows, reading.decimal, limit)
        with contextlib.suppress(*[delimited.NoHeaderError] * (len(sheets) > 1)):
            table = delimited.read(path, text, request, sorted(rows))
            notes = (f"{path.name} has {what}, read like any other" for what in hidden)
            name = sheet.title + " (hidden)" * (sheet.sheet_state != "visible")
            found[name] = dataclasses.replace(table, notes=(*notes,))
    if len(found) != 1:
        which = f"several sheets, {', '.join(found)}," if found else "no sheet"
        wanted = f"the columns {' and '.join(required)}" if required else "a table"
        raise InputError(f"{path} has {which} with {wanted}: pass --sheet")
    (table,) = found.values()
    ignored = set(map(key_of, reading.ignore))
    advice = "a formula that was never calculated: open the file in Excel, and save it"
    if _UNCALCULATED in table.titles.values():
        raise InputError(f"{path}: a column's name is {advice}")
    for key, cells in table.columns.items():
        if cells.dtype == object and key not in ignored:
            table.refuse(key, cells == _UNCALCULATED, f"is {advice}")
    return table


def _inspect(path: Path, limit: files.TableLimit) -> bool:
    """Pay for the archive's XML, and tell whether its writer left the formulas to Excel."""
    stale = False
    with zipfile.ZipFile(path) as archive:
        limit.spend(text=sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f"cannot read {path}: it is not compressed as a workbook is")
            cost = _STYLE if member.filename.endswith(("styles.xml", "workbook.xml")) else _ELEMENT
            with archive.open(member) as stream:
                while block := stream.read(2**20):
                    if b"<!ENTITY" in block:
                        raise InputError(f"cannot read {path}: it defines XML entities")
                    elements = block.count(b"<") - block.count(b"</") + 2 * block.count(b"<row")
                    limit.spend(other=cost * elements)
                    stale |= bool(re.search(rb'fullCalcOnLoad="(1|true)"', block))
    return stale


def _cells(
    sheet: Any, stale: bool, limit: files.TableLimit
) -> tuple[dict[int, dict[int, Any]], list[str]]:
    """The cells that hold something, by row and column; and what of them is hidden, in words."""
    book, rows = sheet.parent, collections.defaultdict(dict)
    formats = book.epoch, book._date_formats, book._timedelta_formats
    with sheet._get_source() as source:
        parser: Any = _Parser(source, sheet._shared_strings, True, *formats)
        parser.results = {}
        for _, cells in parser.parse():
            for cell in cells:
                if cell["value"] not in (None, ""):
                    value = "" if cell["data_type"] == "e" else cell["value"]
                    rows[cell["row"]][cell["column"]] = value
    # XlsxWriter stores 0 as every formula's result.
    zeros = stale and all(result in (0, None) for result in parser.results.values())
    for (row, column), result in parser.results.items():
        if result is None or zeros:
            rows[row][column] = _UNCALCULATED
    numbers = sorted(rows)
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
        first, last = (bisect.bisect(numbers, end) for end in (merged.min_row, merged.max_row))
        limit.spend(cells=max(last - first, 0))
        if (value := rows.get(merged.min_row, {}).get(merged.min_col)) is not None:
            for row in numbers[first:last]:
                rows[row][merged.min_col] = value

    used = sorted(set().union(*rows.values()))
    spans = [c for c in parser.column_dimensions.values() if c.get("hidden") in _TRUE]
    counts = {
        "row": sum(parser.row_dimensions.get(str(n), {}).get("hidden") in _TRUE for n in numbers),
        "column": sum(
            bisect.bisect(used, int(c["max"])) - bisect.bisect_left(used, int(c["min"]))
            for c in spans
        ),
    }
    hidden = [f"{n:,} hidden {what}{'s' * (n > 1)}" for what, n in counts.items() if n]
    return rows, hidden + [f"the hidden sheet {sheet.title}"] * (sheet.sheet_state != "visible")


def _as_text(
    rows: dict[int, dict[int, Any]], decimal: str | None, limit: files.TableLimit
) -> io.StringIO:
    """A line for each row. True numbers get the decimal mark of those typed as text."""
    used, ordered = sorted(set().union(*rows.values())), [rows[n] for n in sorted(rows)]
    length = sum(len(c) for row in ordered for c in row.values() if isinstance(c, str))
    limit.spend(text=length, cells=len(rows) * len(used), other=32 * len(rows) * len(used))
    columns = [[row.get(column, "") for row in ordered] for column in used]
    typed = [decimal_marks(cell for cell in cells if isinstance(cell, str)) for cells in columns]
    usual, written = min(set().union(*typed), default="."), []
    for cells, marks in zip(columns, typed, strict=True):
        mark = decimal or min(marks, default=usual)
        cells = [int(c) if isinstance(c, float) and c.is_integer() else c for c in cells]
        texts = (str(c).replace(".", mark) if isinstance(c, float) else str(c) for c in cells)
        written.append([" ".join(text.splitlines()) for text in texts])
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(zip(*written, strict=True))
    text.seek(0)
    return text
