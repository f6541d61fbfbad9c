"""`ripple`'s search for wrong labels, on the run that it trains anyway."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedjax_value.commands import console
from fedjax_value.core.objective import Objective
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.data.sources import Dataset
from fedjax_value.data.sources.npz import read_arrays
from fedjax_value.results import sample_plots, scores, tables
from fedjax_value.sample_value.label_watch import Watch, looks
from fedjax_value.sample_value.labels import LabelScores, scored

_SHOWN = 5


class Watcher:
    """A `Watch` that is kept in a file beside the run's checkpoints.

    The file may be ahead of them. A resumed run trains the same models, which are then passed over.
    """

    def __init__(
        self, objective: Objective, params: PyTree, clients: Clients, rounds: int, store: Path
    ) -> None:
        self.objective, self.clients, self.rounds = objective, clients, rounds
        self.path, self.watch = store / "labels.npz", Watch.start(objective, params, clients)
        if self.path.is_file():
            saved: dict[str, Any] = read_arrays(self.path)
            self.watch = Watch(**{name: a if a.ndim else a.item() for name, a in saved.items()})

    def see(self, done: int, params: PyTree) -> None:
        """Take in the global model after `done` rounds."""
        if done in looks(self.rounds):
            self.watch = self.watch.after(done, self.objective, params, self.clients)
            np.savez(
                partial := self.path.with_name(".labels.npz"), **dataclasses.asdict(self.watch)
            )
            partial.replace(self.path)

    def scores(self, params: PyTree) -> LabelScores:
        """Given the last model."""
        self.see(self.rounds, params)
        return scored(self.watch, self.clients, params)


def write(found: LabelScores, samples: pd.DataFrame, data: Dataset, out: Path) -> dict[str, float]:
    """Write `labels.csv` and its plots, say the worst, and return the headline figures."""
    columns = found.table().rename(columns={"value": "score"}).astype({"check": int})
    table = samples.assign(
        **{name: columns[name] for name in ("suggested", "score", "loss", "check")}
    )
    tables.write(table.drop(columns=["corrupted", "drop", "ripple", "value"]), out / "labels.csv")
    console.say(f"{found.worth_checking:,} of {len(table):,} labels are worth checking")
    if found.worth_checking:
        where = [name for name in data.origins or () if table[name].any()] or ["sample"]
        shown = table.iloc[found.suspects[:_SHOWN]]
        named = {c: [data.class_names[label] for label in shown[c]] for c in ("label", "suggested")}
        shown = shown.assign(**named)[[*where, "client", *named, "score", "loss"]]
        console.show_table(shown, "The labels most in doubt")
        if data.x_train.ndim == 4:
            sample_plots.suspects(table, data, out / "suspects.png", data.name)
    figures = {"labels_worth_checking": found.worth_checking}
    if not (aucs := scores.of_detectors(table, table["corrupted"])):
        return {**figures}
    sample_plots.detection(table, out / "detection.png", data.name)
    each = ", ".join(f"{auc:.3f} by {name}" for name, auc in aucs.items())
    console.say(f"AUC of clean against flipped labels: {each}")
    return figures | dict(zip(("auc_label_score", "auc_loss", "auc"), aucs.values(), strict=True))
