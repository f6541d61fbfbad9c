"""What a command shows in the terminal."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedjax_value.core.checks import ValuationWarning

_SECONDS_BETWEEN_LINES = 10
_MOST_WARNINGS = 5
_WIDEST = 160


def say(text: str = "", *, error: bool = False) -> None:
    """Print text as it is, on one line however long."""
    Console(stderr=error).print(Text(text), soft_wrap=True)


@contextlib.contextmanager
def progress_bar(label: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
    """A function that counts one step and shows a status. Into a pipe, it prints lines instead."""
    columns = (
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, speed_estimate_period=600, refresh_per_second=4) as bar:
        task, shown = bar.add_task("compiling", total=total, completed=done), time.monotonic()

        def advance(status: str) -> None:
            nonlocal shown
            bar.update(task, advance=1, description=status)
            if not bar.console.is_terminal and time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
                shown, now = time.monotonic(), bar.tasks[0]
                left = f", {now.time_remaining:.0f} s left" if now.time_remaining else ""
                say(f"{label} {now.completed:.0f}/{total}: {status}{left}")

        yield advance


@contextlib.contextmanager
def brief_warnings() -> Iterator[None]:
    """Show the first few of the library's warnings as plain lines, and count the others."""
    count, original = 0, warnings.showwarning

    def show(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        nonlocal count
        if category is not ValuationWarning:
            return original(message, category, *where, **more)
        count += 1
        if count <= _MOST_WARNINGS:
            say(f"warning: {message}", error=True)

    with warnings.catch_warnings(action="always", category=ValuationWarning):
        warnings.showwarning = show
        yield
    if count > _MOST_WARNINGS:
        say(f"warning: {count - _MOST_WARNINGS} more warnings were not shown", error=True)


def show_table(table: pd.DataFrame, title: str = "", gap_after: int | None = None) -> None:
    """Print a small table, with a rule after row number `gap_after`."""
    view = Table(title=Text(title), box=box.HORIZONTALS, padding=(0, 0, 0, 1), title_justify="left")
    for name in table.columns:
        view.add_column(Text(str(name)), justify="right", overflow="fold")
    for number, row in enumerate(table.itertuples(index=False), 1):
        cells = [f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row]
        view.add_row(*map(Text, cells), end_section=number == gap_after)
    # A wide table runs on, since numbers that are folded into narrow columns cannot be read.
    Console(width=_WIDEST).print(view)


def show_best_and_worst(values: pd.DataFrame, title: str, each: int = 5) -> None:
    """Print both ends of the table in `values.csv`."""
    table = values.sort_values("rank")[["rank", "client", "samples", "noisy", "value", "total"]]
    table = table.assign(noisy=table["noisy"].map({0: "no", 1: "yes"}))
    table = table.dropna(axis=1, how="all").fillna("")
    if len(table) <= 2 * each:
        return show_table(table, title)
    show_table(pd.concat([table.head(each), table.tail(each)]), title, gap_after=each)
