"""Lines and progress bars in the terminal."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console
from rich.text import Text

_SECONDS_BETWEEN_LINES = 10


def say(text: str = "", *, error: bool = False) -> None:
    """Print text as it is, on one line however long."""
    Console(stderr=error).print(Text(text), soft_wrap=True)


@contextlib.contextmanager
def progress_bar(
    label: str, total: int, done: int = 0, show: bool = True
) -> Iterator[Callable[..., None]]:
    """A function that counts steps and shows a status. Into a pipe, it prints lines instead."""
    if not show:
        yield lambda *_: None
        return
    columns = (
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, speed_estimate_period=600, refresh_per_second=4) as bar:
        task, shown = bar.add_task("compiling", total=total, completed=done), time.monotonic()

        def advance(status: str, steps: float = 1) -> None:
            nonlocal shown
            bar.update(task, advance=min(steps, total - bar.tasks[0].completed), description=status)
            if not bar.console.is_terminal and time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
                shown, now = time.monotonic(), bar.tasks[0]
                left = f", {now.time_remaining:.0f} s left" if now.time_remaining else ""
                say(f"{label} {now.completed:.0f}/{total}: {status}{left}")

        yield advance
