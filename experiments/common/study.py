"""A study: a grid of runs over seeds. Each is kept as soon as it ends, so that a study resumes."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedjax_value.cli import console
from fedjax_value.cli.federation import Federation
from fedjax_value.cli.options import Options, Resuming
from fedjax_value.core.checks import InputError, check_choice
from fedjax_value.core.flags import check_flags, check_seed
from fedjax_value.data.sources import Dataset
from fedjax_value.models import MODELS
from fedjax_value.reports import files, folder, tables
from fedjax_value.training.checkpoint import Checkpoint
from fedjax_value.training.fedavg import FedAvg
from fedjax_value.training.history import Report
from fedjax_value.training.loop import simulate
from fedjax_value.training.storage import difference, read_json, write_json

Record = dict[str, Any]
"""Settings or results, as JSON. Among results, "by_round" maps columns to their lists."""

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


class RunStore:
    """The finished runs of one study. They all share its flags, apart from those in `grid`."""

    def __init__(self, command: str, options: Any, dataset: Dataset, grid: Collection[str]) -> None:
        """Open `options.out`. Its default depends on the flags, so the same command finds it."""
        record = folder.describe(command, options, dataset)
        shared = folder.identity(record, grid)
        self.path: Path = options.out or Path("runs") / f"{command}-{_digest(shared)[:8]}"
        if not self.path.is_file():  # Which is refused below.
            held = contextlib.ExitStack()
            held.enter_context(files.owning(self.path))
            weakref.finalize(self, held.close)
        earlier = files.read(self.path)
        if options.overwrite or earlier is None or earlier["command"] != command:
            folder.check_free(self.path, options.overwrite)
            files.clear(self.path)
            files.discard(self.path / files.UNFINISHED)
            earlier = {}
        elif found := difference(folder.identity(earlier, grid), shared):
            raise InputError(
                f"{self.path} holds a study with {found}; choose another --out or pass --overwrite"
            )
        self.checkpoint = Checkpoint(
            self.path, every=options.save_every, at_end=False, same_start=False
        )
        (self.path / files.FINISHED).mkdir(parents=True, exist_ok=True)
        self.record = record | {"files": earlier.get("files", [])}
        write_json(self.path / "run.json", self.record)

    def complete(
        self,
        jobs: Sequence[Record],
        work: Callable[..., Record],
        together: Sequence[str],
        kind: str = "run",
        rows: str = "rounds.csv",
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Run the jobs that have not finished, and return the tables of all that have.

        Jobs that agree in the settings `together` run in a row, so that `work` can reuse its data.
        The results' "by_round" is written to the file `rows`.
        """
        jobs = list({tuple(job.values()): job for job in jobs}.values())
        left = [job for job in jobs if not self._file(job, kind).exists()]
        if not jobs:
            raise InputError("these flags leave nothing to run")
        if len(left) < len(jobs):
            console.say(
                f"Skipping {len(jobs) - len(left)} of {len(jobs)} runs, which have finished"
            )
        with console.brief_warnings(), console.progress_bar(kind, len(left)) as advance:
            for job in sorted(left, key=lambda job: [job[name] for name in together]):
                self.cached(job, work, kind)
                advance(" ".join(map(str, job.values())))
        summary, rounds = self._tables(kind)
        if kind == "run":
            tables.write(summary, self.file("summary.csv"))
        if len(rounds):
            tables.write(rounds, self.file(rows))
        return summary, rounds

    def cached(self, settings: Record, work: Callable[..., Record], kind: str = "run") -> Record:
        """The result of `work(**settings)`, which is run only if it is not kept already.

        While it runs, `checkpoint` is its own.
        """
        path, outer = self._file(settings, kind), self.checkpoint
        if not path.exists():
            store = self.path / files.UNFINISHED / path.stem
            self.checkpoint = dataclasses.replace(outer, path=store)
            write_json(path, {"settings": settings, "results": work(**settings)})
            self.checkpoint = outer
            files.discard(store)
        return read_json(path)["results"]

    def file(self, name: str) -> Path:
        """Where to write a table or a plot. It is listed in `run.json`, as the study's own."""
        if (self.path / name).exists() and name not in self.record["files"]:
            raise InputError(f"{self.path / name} is not the study's: move it, and run this again")
        self.record["files"] = sorted({*self.record["files"], name})
        write_json(self.path / "run.json", self.record)
        return self.path / name

    def finish(
        self, summary: pd.DataFrame, rows: Any, columns: str, value: str = "test_accuracy"
    ) -> None:
        """Print the study's main table, and where its files are."""
        show_means(summary, rows, columns, f"Mean {value.replace('_', ' ')}, %", value)
        console.say(f"Results: {self.path}")

    def _tables(self, kind: str) -> tuple[pd.DataFrame, pd.DataFrame]:
        """A row for each finished run, of this start or an earlier one; and one for each round."""
        records = [read_json(path) for path in (self.path / files.FINISHED).glob(f"{kind}-*.json")]
        runs, rounds, order = [], [], list(records[0]["settings"])
        for record in records:
            settings, results = record["settings"], record["results"]
            curves = pd.DataFrame(results.pop("by_round", {})).rename_axis("round").reset_index()
            rounds.append(curves.assign(**settings)[[*settings, *curves]])
            runs.append(settings | results)
        return (
            pd.DataFrame(runs).sort_values(order, ignore_index=True),
            pd.concat(rounds).sort_values([*order, "round"], ignore_index=True),
        )

    def _file(self, settings: Record, kind: str) -> Path:
        return self.path / files.FINISHED / f"{kind}-{_digest(settings)}.json"


def _digest(record: Record) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]


def begin(command: str, options: Any, *grid: str) -> tuple[Dataset, RunStore]:
    """Check the shared flags, load the data and open the folder.

    `grid` names the flags that list what to run, and so may differ from an earlier start's.
    """
    check_flags(options)
    if getattr(options, "model", None) is not None:
        check_choice("--model", options.model, MODELS)
    for name in ("seeds", *grid):
        if not getattr(options, name):
            raise InputError(f"--{name.replace('_', '-')} needs at least one value")
    for seed in options.seeds:
        check_seed(seed)
    dataset = options.dataset()
    console.say(f"Data: {dataset.name}")
    return dataset, RunStore(command, options, dataset, ("seeds", *grid))


def grid(**choices: Iterable[Any]) -> list[Record]:
    """Every combination, with the last setting changing fastest."""
    lists = (dict.fromkeys(values) for values in choices.values())
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*lists)]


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


def show_means(summary: pd.DataFrame, rows: Any, columns: str, title: str, value: str) -> None:
    """Print the means of a column over the seeds, in percent."""
    table = (100 * summary.pivot_table(value, rows, columns)).map("{:.1f}".format, "ignore")
    console.show_table(table.fillna("").reset_index(), title)
