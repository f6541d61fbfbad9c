"""What the study scripts share: a grid of runs over seeds, resumed from the finished ones."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from common.shelf import Record, Shelf

from fedjax_value.client_value.tables.learners import MODELS
from fedjax_value.commands import console
from fedjax_value.commands.federation import Federation
from fedjax_value.commands.options import Options, Resuming, check_counts, check_seed
from fedjax_value.core.checks import InputError, check_choice
from fedjax_value.data.sources import Dataset
from fedjax_value.results import tables
from fedjax_value.training.fedavg import FedAvg
from fedjax_value.training.history import Report
from fedjax_value.training.loop import simulate

LAST_ROUNDS = 10
"""A run's `test_accuracy` is the mean over so many of its last rounds."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(Resuming, Options):
    """The flags of every study."""

    seeds: tuple[int, ...] = (0, 1, 2)
    """The seeds to run. Each fixes the split, the first model, the batches and the corruption."""
    resume: bool = False
    """Changes nothing: a study always goes on from where it stopped."""
    rounds: int | None = None
    """Rounds in each run. The preset gives the default."""
    model: str | None = None
    """mlp, cnn, small-cnn or narrow-mlp. The preset gives the default."""
    samples: int | None = None
    """Use only so many training samples."""


def begin(command: str, options: Any, *grid: str) -> tuple[Dataset, Shelf]:
    """Check the shared flags, load the data and open the folder.

    `grid` names the flags that list what to run, and so may differ from an earlier start's.
    """
    check_counts(options, "rounds", "samples")
    if getattr(options, "model", None) is not None:
        check_choice("--model", options.model, MODELS)
    for name in ("seeds", *grid):
        if not getattr(options, name):
            raise InputError(f"--{name.replace('_', '-')} needs at least one value")
    for seed in options.seeds:
        check_seed(seed)
    dataset = options.dataset()
    console.say(f"Data: {dataset.name}")
    return dataset, Shelf(command, options, dataset, ("seeds", *grid))


def grid(**choices: Iterable[Any]) -> list[Record]:
    """Every combination, with the last setting changing fastest."""
    lists = (dict.fromkeys(values) for values in choices.values())
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*lists)]


def complete(
    shelf: Shelf,
    jobs: Sequence[Record],
    work: Callable[..., Record],
    together: Sequence[str],
    kind: str = "run",
    rows: str = "rounds.csv",
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Run the jobs that have not finished, and return the shelf's tables.

    Jobs that agree in the settings `together` run in a row, so that `work` can reuse its data.
    The results' "by_round" is written to the file `rows`.
    """
    jobs = list({tuple(job.values()): job for job in jobs}.values())
    left = [job for job in jobs if not shelf.has(job, kind)]
    if not jobs:
        raise InputError("these flags leave nothing to run")
    if len(left) < len(jobs):
        console.say(f"Skipping {len(jobs) - len(left)} of {len(jobs)} runs, which have finished")
    with console.brief_warnings(), console.progress_bar(kind, len(left)) as advance:
        for job in sorted(left, key=lambda job: [job[name] for name in together]):
            shelf.once(job, work, kind)
            advance(" ".join(map(str, job.values())))
    summary, rounds = shelf.tables(kind)
    if kind == "run":
        tables.write(summary, shelf.file("summary.csv"))
    if len(rounds):
        tables.write(rounds, shelf.file(rows))
    return summary, rounds


def trained(
    fed: FedAvg,
    federation: Federation,
    rounds: int,
    *,
    note: Callable[[Report], dict[str, float]] | None = None,
    curve: bool = True,
    **hooks: Any,
) -> Record:
    """Simulate with these hooks, and give the run's results.

    `note` adds columns to its rounds. Without `curve`, only the last rounds are tested.
    """

    def on_round(report: Report) -> dict[str, float]:
        tested = curve or int(report.round.index) >= rounds - LAST_ROUNDS
        accuracy = federation.test_accuracy(report.state.params) if tested else np.nan
        return {"test_accuracy": round(accuracy, 6), **(note(report) if note else {})}

    start = federation.params, federation.clients, federation.key
    run = simulate(fed, *start, rounds=rounds, on_round=on_round, **hooks)
    notes = pd.DataFrame(entry.notes for entry in run.history)
    results = {
        "test_accuracy": round(float(notes["test_accuracy"].tail(LAST_ROUNDS).mean()), 6),
        "seconds": round(sum(entry.seconds for entry in run.history), 2),
    }
    return results | ({"by_round": notes.to_dict("list")} if curve else {})


def finish(
    shelf: Shelf, summary: pd.DataFrame, rows: Any, columns: str, value: str = "test_accuracy"
) -> None:
    """Print the study's main table, and where its files are."""
    show_means(summary, rows, columns, f"Mean {value.replace('_', ' ')}, %", value)
    console.say(f"Results: {shelf.path}")


def show_means(summary: pd.DataFrame, rows: Any, columns: str, title: str, value: str) -> None:
    """Print the means of a column over the seeds, in percent."""
    table = (100 * summary.pivot_table(value, rows, columns)).map("{:.1f}".format, "ignore")
    console.show_table(table.fillna("").reset_index(), title)
