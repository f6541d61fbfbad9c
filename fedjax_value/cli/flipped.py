"""The sample experiments' federation, with some labels flipped, and the search for those."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from fedjax_value.cli import console
from fedjax_value.cli.federation import Federation, federate
from fedjax_value.cli.options import Options, check_counts, check_seed
from fedjax_value.core.checks import InputError, check_choice, check_range
from fedjax_value.core.objective import Objective
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.data.partitions import dirichlet_partition, shard_partition
from fedjax_value.data.scenarios import flip_labels
from fedjax_value.data.sources import Dataset
from fedjax_value.data.sources.arrays import read_arrays
from fedjax_value.models import MODELS
from fedjax_value.reports import folder, plots, scores, tables
from fedjax_value.reports.sample_values import LabelScores
from fedjax_value.samples.labels import RunningLogits, evaluated_rounds
from fedjax_value.training.fedavg import FedAvg, fedavg

PRESETS: dict[str, dict[str, Any]] = {
    "quick": {"users": 20, "partition": "dirichlet", "participation": 1.0, "rounds": 20},
    "paper": {
        "data": "mnist",
        "users": 100,
        "partition": "shards",
        "participation": 0.1,
        "rounds": 100,
    },
}
_SHOWN = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flipped(Options):
    """The flags that the sample experiments share."""

    users: int | None = None
    """Clients: 20 (quick), 100 (paper)."""
    rounds: int | None = None
    """Rounds of federated averaging: 20 (quick), 100 (paper)."""
    participation: float | None = None
    """The share of the clients in each round: 1 (quick), 0.1 (paper)."""
    partition: str | None = None
    """dirichlet (quick); shards (paper): two label-sorted shards for each client; or natural, for
    the data set's own clients."""
    gamma: float = 0.5
    """The Dirichlet concentration. Lower is more skewed."""
    flip: float = 0.1
    """The share of the training labels that are changed to a random other class."""
    samples: int | None = None
    """Use only so many training samples."""
    validation_rows: int | None = None
    """Use at most so many validation rows."""
    signed_pixels: bool = False
    """Scale pixels to [-1, 1] instead of [0, 1]. The loss is then far more sharply curved."""
    model: str = "mlp"
    """mlp, small-cnn (the paper's for CIFAR-10), narrow-mlp or cnn."""
    learning_rate: float = 0.01
    """The rate of local SGD."""
    batch_size: int = 10
    """Samples in a local step."""
    local_epochs: int = 5
    """Passes over a client's data in each round."""
    depth: int = 20
    """For how many rounds a sample's effect is followed."""
    rank: int = 20
    """Eigenpairs in each sketch of the curvature. Past 10, corrected takes at most a fifth of
    --subspace."""
    subspace: int = 50
    """Directions in the shared basis."""
    seed: int = 0
    """Fixes the split, the flips, the first model and the batches."""


def load(options: Any) -> Dataset:
    """Check the flags of a `Flipped`, with its preset filled in, and load its data."""
    check_counts(options, "users", "rounds", "batch_size", "local_epochs", "depth", "rank")
    check_counts(options, "subspace", "samples", "validation_rows")
    check_choice("--model", options.model, MODELS)
    check_choice("--partition", options.partition, ("dirichlet", "shards", "natural"))
    check_range("--participation", options.participation, 0, 1, open_low=True)
    check_range("--gamma", options.gamma, 0, open_low=True)
    check_range("--learning-rate", options.learning_rate, 0, open_low=True)
    check_range("--flip", options.flip, 0, 1)
    check_seed(options.seed)
    folder.check_out(options)
    return options.dataset()


def build(
    options: Any, dataset: Dataset, seed: int, **scoring: Any
) -> tuple[FedAvg, Federation, np.ndarray]:
    """The training rule, the federation, and which of its samples have a flipped label.

    `scoring` is passed to `federate`.
    """
    split = functools.partial(shard_partition, num_clients=options.users)
    if options.partition == "dirichlet":
        split = functools.partial(
            dirichlet_partition, num_clients=options.users, concentration=options.gamma
        )
    elif options.partition == "natural":
        if dataset.owners is None:
            raise InputError(f"--partition natural needs client ids, and {dataset.name} has none")
        split = None
    clean = federate(
        dataset,
        options.model,
        split,
        seed,
        samples=options.samples,
        validation_rows=options.validation_rows,
        unit_pixels=not options.signed_pixels,
        **scoring,
    )
    key = jax.random.fold_in(jax.random.key(seed), 2**31)
    labels, flipped = flip_labels(
        key, clean.clients.y, options.flip, num_classes=dataset.num_classes
    )
    clients = dataclasses.replace(clean.clients, y=jnp.asarray(labels))
    fed = fedavg(
        clean.apply,
        learning_rate=options.learning_rate,
        batch_size=options.batch_size,
        local_epochs=options.local_epochs,
        participation=options.participation,
    )
    return fed, dataclasses.replace(clean, clients=clients), flipped


class Watcher:
    """A `RunningLogits` that is kept in a file beside the run's checkpoints.

    The file may be ahead of them. A resumed run trains the same models, which are then passed over.
    """

    def __init__(
        self, objective: Objective, params: PyTree, clients: Clients, rounds: int, store: Path
    ) -> None:
        self.objective, self.clients, self.rounds = objective, clients, rounds
        self.path = store / "labels.npz"
        self.watch = RunningLogits.start(objective, params, clients)
        if self.path.is_file():
            saved: dict[str, Any] = read_arrays(self.path)
            self.watch = RunningLogits(
                **{name: a if a.ndim else a.item() for name, a in saved.items()}
            )

    def see(self, done: int, params: PyTree) -> None:
        """Take in the global model after `done` rounds."""
        if done in evaluated_rounds(self.rounds):
            self.watch = self.watch.after(done, self.objective, params, self.clients)
            np.savez(
                partial := self.path.with_name(".labels.npz"), **dataclasses.asdict(self.watch)
            )
            partial.replace(self.path)

    def scores(self, params: PyTree) -> LabelScores:
        """Given the last model."""
        self.see(self.rounds, params)
        return LabelScores.of(self.watch, self.clients, params)


def write_labels(
    found: LabelScores, samples: pd.DataFrame, data: Dataset, out: Path
) -> dict[str, float]:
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
            plots.suspects(table, data, out / "suspects.png", data.name)
    figures = {"labels_worth_checking": found.worth_checking}
    if not (aucs := scores.of_detectors(table, table["corrupted"])):
        return {**figures}
    plots.detection(table, out / "detection.png", data.name)
    each = ", ".join(f"{auc:.3f} by {name}" for name, auc in aucs.items())
    console.say(f"AUC of clean against flipped labels: {each}")
    return figures | dict(zip(("auc_label_score", "auc_loss", "auc"), aucs.values(), strict=True))
