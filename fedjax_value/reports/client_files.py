"""The tables and plots of the clients' values, for rounds and for whole runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fedjax_value.reports import plots, tables
from fedjax_value.reports.values import ClientValues
from fedjax_value.training.history import Entry
from fedjax_value.training.valuation import Ledger


def write_rounds(
    history: Sequence[Entry], method: str, ledger: Ledger, samples: Any, out: Path
) -> pd.DataFrame:
    """Write the three tables and the plot, and give the table of `values.csv`."""
    tables.write(values := tables.values(ledger, samples), out / "values.csv")
    tables.write(tables.rounds(history, method), out / "rounds.csv")
    tables.write(tables.history(history, method, ledger.ids), out / "history.csv")
    plots.values(values, out / "values.png", f"Who helped, by {method}")
    return values


def values(result: ClientValues, noisy: Any = None) -> pd.DataFrame:
    """`values.csv`: every run's columns, then the result's others. `value` and `total` agree."""
    table = result.table().reset_index()
    table = table.assign(noisy=tables.flags(noisy), total=table["value"])
    return table[[*tables.VALUE_COLUMNS, *table.columns.drop(tables.VALUE_COLUMNS)]]


def ties(result: ClientValues) -> pd.DataFrame:
    """`ties.csv`: the pairs that cannot be told apart."""
    return pd.DataFrame(result.ties(), columns=["client", "other"])


def write_whole_run(result: ClientValues, name: str, out: Path) -> None:
    """Write both tables, and the plot. `name` says what the data are."""
    tables.write(table := values(result), out / "values.csv")
    tables.write(ties(result), out / "ties.csv")
    title = f"What each client's data was worth\n{name}".strip()
    plots.intervals(table, out / "values.png", title, result.about.title)
