"""From people's tables to labelled rows with clients.

A file is parsed (`formats`, `delimited`, `excel`) into a `Table` of cells. `columns` gives each
column its role, and `load` makes `Rows` of them. Predictions go through `matching` and `outputs`.
This module has the options, and tells what is a table. It alone is quick to import.
"""

import dataclasses
import functools
import io
import re
from pathlib import Path

from fedjax_value.core.checks import InputError, check_choice
from fedjax_value.data.reading import by_number, visible

SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".xlsx", ".xlsm", ".parquet")
# What spreadsheets, R, pandas and databases write for no value. "None" is often a real answer.
_MISSING = ("", "na", "n/a", "n.a.", "nan", "null", "?", "#n/a", "<na>", "\\n")
# A spreadsheet's error values, also in German, French, Spanish, Italian and Dutch.
_ERRORS = (
    "#null! #div/0! #value! #ref! #name? #num! #spill! #calc! #field! #blocked! #connect! #busy! "
    "#unknown! #python! #timeout! #external! #getting_data #error! #nv #wert! #bezug! #zahl! "
    "#valeur! #nom? #nombre! #nul! #n/d #¡div/0! #¡valor! #¡ref! #¿nombre? #¡num! #¡nulo! #valore! "
    "#rif! #nome? #n/b #deel/0! #waarde! #verw! #naam? #getal!"
)
# How Spark, Dask, Arrow, DuckDB, Hive and Hugging Face name a table's parts.
_PART = re.compile(
    r"part[-._]\d+.*|[\da-f-]{32,36}(-\d+)?\..*|data_\d+\.parquet|\d{5,}_\d+\..*|.*\d-of-\d+[-.].*"
)


def is_table(path: Path) -> bool:
    """Whether it is a file with a table's suffix, or a folder of one table's parts."""
    return _has_suffix(path) if path.is_file() else bool(parts_of(path))


def parts_of(folder: Path) -> list[Path]:
    """The files of a table that was written in parts, or none if the folder is not one."""
    if not folder.is_dir():
        return []
    named, found = _has_suffix(folder), []
    for path in visible(folder, numbered=True):
        if path.name.startswith("_") and "=" not in path.name:
            continue
        if path.is_dir() and ("=" in path.name or named):
            inside = (file for file in path.rglob("[!._]*") if _has_suffix(file) and file.is_file())
            found += sorted(inside, key=lambda file: by_number(str(file)))
        elif path.is_file() and _has_suffix(path) and (named or _PART.fullmatch(path.name)):
            found.append(path)
        elif path.is_dir() or _has_suffix(path):
            return []
    return found


def _has_suffix(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """The flags that overrule what is made of a table."""

    encoding: str = "utf-8"
    """A text table's encoding, such as cp1252 or utf-16 for one that Excel saved."""
    sheet: str | None = None
    """The sheet of an Excel file, if several have the columns."""
    decimal: str | None = None
    """The decimal mark, . or , where the numbers do not show which it is."""
    missing: tuple[str, ...] = ()
    """More cells that stand for no value, besides an empty one, NA, n/a, NaN, null, ? and #REF!."""
    not_missing: tuple[str, ...] = ()
    """Those of the usual ones that are real values here, such as a class named NA."""
    id_column: str | None = None
    """The column of the rows' own ids. The default is one with a name such as id or patient_id."""
    numeric: tuple[str, ...] = ()
    """Columns to read as numbers."""
    categorical: tuple[str, ...] = ()
    """Columns to read as categories, such as numbers that are codes."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out."""
    task: str = "auto"
    """classification or regression. auto takes fractions, or over 20 numbers, for a regression."""
    duplicates: str = "auto"
    """auto leaves out the repeated rows that chance cannot explain; drop, all; keep, none."""
    shared_rows: str = "nobody"
    """Who keeps a row that several clients hold: nobody, or the first in the table."""

    def check_reading(self) -> None:
        """Raise for an option that has no meaning."""
        check_choice("--task", self.task, ("auto", "classification", "regression"))
        check_choice("--duplicates", self.duplicates, ("auto", "drop", "keep"))
        check_choice("--shared-rows", self.shared_rows, ("nobody", "first"))
        check_choice("--decimal", self.decimal or ".", (".", ","))
        for name in ("missing", "not_missing", "numeric", "categorical", "ignore"):
            if isinstance(getattr(self, name), str):
                raise InputError(f"{name} is a list of strings, not one string")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is no known text encoding") from None

    @functools.cached_property
    def blanks(self) -> frozenset[str]:
        """The cells that stand for no value, in lower case."""
        more, fewer = ({c.strip().casefold() for c in s} for s in (self.missing, self.not_missing))
        return frozenset({*_MISSING, *_ERRORS.split(), *more} - fewer | {""})
