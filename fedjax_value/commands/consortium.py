"""The rows that `value` is given: reading them, and accounting for every column and row."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedjax_value.commands import console
from fedjax_value.core.checks import InputError
from fedjax_value.data.sources import load_dataset
from fedjax_value.data.sources.folders import has_class_folders
from fedjax_value.data.tables import folds
from fedjax_value.data.tables.columns import summary
from fedjax_value.data.tables.load import load_rows, tables_in
from fedjax_value.data.tables.reading import is_table
from fedjax_value.data.tables.rows import Rows
from fedjax_value.results import tables


def load(options: Any) -> Rows:
    """The distinct rows, client by client. What was made of them is printed."""
    path = Path(options.data).expanduser()
    if is_table(path) or (path.is_dir() and tables_in(path) and not has_class_folders(path)):
        columns = options.label_column, options.client_column
        rows = load_rows(path, *columns, options, options.validation)
    elif options.validation:
        raise InputError("--validation is for tables: give images a test split of their own")
    else:
        with console.brief_warnings():
            data = load_dataset(options.data)
        if data.owners is None:
            raise InputError(f"{data.name} names no clients, so there is nobody to value")
        rows = Rows.of(data)
    if not rows.clients:
        raise InputError(f"{path} has no training rows with a client: pass --client-column")
    rows = rows.distinct(options)
    # In this order, a table gives the same folds however its clients' rows are interleaved.
    rows = rows.take(np.argsort(rows.owners, kind="stable"))
    console.say(f"Data: {rows.name}, with {len(rows.y):,} rows and {len(rows.clients)} clients")
    for line in (*summary(rows.columns), *rows.notes, *rows.losses()):
        console.say(f"  {line}")
    for doubt in rows.doubts:
        console.say(f"warning: {doubt}", error=True)
    for position in np.setdiff1d(range(len(rows.clients)), rows.owners):
        console.say(f"warning: the client {rows.clients[position]!r} has no row left", error=True)
    _check(rows)
    return rows


def write(rows: Rows, out: Path) -> None:
    """Write `left_out.csv`, and for a table `columns.csv`."""
    tables.write(rows.left_out.sort_values(["file", "line"]), out / "left_out.csv")
    if rows.columns:
        listed = pd.DataFrame(map(dataclasses.astuple, rows.columns))
        tables.write(listed.set_axis(["column", "role", "detail"], axis=1), out / "columns.csv")


def _check(rows: Rows) -> None:
    """Refuse rows on which no model could be trained and scored."""
    trained, counts = ~rows.held, np.bincount(rows.owners[~rows.held], minlength=1)
    if trained.sum() < 2 * folds.FOLDS or counts.max() < 2:
        raise InputError(
            f"{rows.name} leaves {trained.sum()} rows to train on, and its largest client has "
            f"{counts.max()}: that is too few"
        )
    if len(seen := np.unique(rows.labels[trained])) < 2:
        raise InputError(f"{rows.name}: every training row has the label {seen[0]}")
    if rows.regression:
        return
    if 2 * len(seen) > trained.sum():
        raise InputError(
            f"{rows.name}: {trained.sum():,} rows have {len(seen):,} different labels: is "
            "--label-column right?"
        )
    for row in np.flatnonzero(~np.isin(rows.labels, seen))[:1]:
        file, line = rows.origins.iloc[row][["file", "line"]]
        raise InputError(f"{file}, line {line}: no training row has the label {rows.labels[row]}")
