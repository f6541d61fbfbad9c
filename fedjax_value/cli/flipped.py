"""The sample experiments' federation, with some labels flipped."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_value.cli.federation import Federation, Training, federate
from fedjax_value.cli.options import Options
from fedjax_value.core.checks import InputError, check_choice
from fedjax_value.core.flags import check_flags
from fedjax_value.data.partitions import dirichlet_partition, shard_partition
from fedjax_value.data.scenarios import flip_labels
from fedjax_value.data.sources import Dataset
from fedjax_value.models import MODELS
from fedjax_value.reports import folder
from fedjax_value.training.fedavg import FedAvg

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flipped(Training, Options):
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
    check_flags(options)
    check_choice("--model", options.model, MODELS)
    check_choice("--partition", options.partition, ("dirichlet", "shards", "natural"))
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
    fed = options.fedavg(clean, options.participation)
    return fed, dataclasses.replace(clean, clients=clients), flipped
