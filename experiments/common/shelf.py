"""A study's folder: many runs, each kept as soon as it ends, so that a study can be resumed."""

import contextlib
import dataclasses
import hashlib
import json
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pandas as pd

from fedjax_value.core.checks import InputError
from fedjax_value.core.storage import difference, read_json, write_json
from fedjax_value.data.sources import Dataset
from fedjax_value.results import files, folder
from fedjax_value.training.checkpoint import Checkpoint

Record = dict[str, Any]
"""Settings or results, as JSON. Among results, "by_round" maps columns to their lists."""


class Shelf:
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

    def has(self, settings: Record, kind: str = "run") -> bool:
        """Whether that run has finished."""
        return self._file(settings, kind).exists()

    def once(self, settings: Record, work: Callable[..., Record], kind: str = "run") -> Record:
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

    def tables(self, kind: str = "run") -> tuple[pd.DataFrame, pd.DataFrame]:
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

    def file(self, name: str) -> Path:
        """Where to write a table or a plot. It is listed in `run.json`, as the study's own."""
        if (self.path / name).exists() and name not in self.record["files"]:
            raise InputError(f"{self.path / name} is not the study's: move it, and run this again")
        self.record["files"] = sorted({*self.record["files"], name})
        write_json(self.path / "run.json", self.record)
        return self.path / name

    def _file(self, settings: Record, kind: str) -> Path:
        return self.path / files.FINISHED / f"{kind}-{_digest(settings)}.json"


def _digest(record: Record) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]
