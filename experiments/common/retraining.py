"""Real retraining without some samples: the truth that sample values are judged by."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
import optax

import fedjax_value as fv
from fedjax_value.commands.federation import Federation
from fedjax_value.results import scores
from fedjax_value.training.checkpoint import fingerprint

OPTIMIZERS = {
    "sgd": None,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "adam": functools.partial(optax.adam, eps_root=1e-8),
}
SERVERS = {
    "mean": None,
    "momentum": optax.sgd(1, momentum=0.9),
    "adam": optax.adam(0.01, b2=0.99, eps=1e-3, eps_root=1e-12),
}


def with_optimizers(fed: fv.FedAvg, optimizer: str, server: str) -> fv.FedAvg:
    """`fed`, with one of `OPTIMIZERS` on the clients and one of `SERVERS`."""
    local = dataclasses.replace(fed.local, optimizer=OPTIMIZERS[optimizer])
    return dataclasses.replace(fed, local=local, server_optimizer=SERVERS[server])


@dataclasses.dataclass(frozen=True)
class Retrainer:
    """Trains one federation again, on the same batches, with some samples' weights at 0.

    Attributes:
        rule: Names the optimisers, which `fed` cannot tell apart.
        folder: Where each result is kept, under a hash of all that it depends on.
    """

    fed: fv.FedAvg
    f: Federation
    rounds: int
    rule: str
    folder: Path | None

    def without(self, rows: Any) -> np.ndarray:
        """The validation loss after each round, and then the test loss and the test accuracy."""
        weights = ~np.isin(np.arange(self.f.clients.num_samples), rows)
        if self.folder is None:
            return self._train(weights)
        path = self.folder / f"{self._name}-{fingerprint(weights)}.npy"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            np.save(part := path.with_suffix(".part.npy"), self._train(weights))
            part.replace(path)
        return np.load(path)

    @functools.cached_property
    def _name(self) -> str:
        f, words = self.f, f"{self.fed.settings()} {self.rounds} {self.rule}".encode()
        data = f.params, f.clients, f.key, f.validation, f.test
        return fingerprint((np.frombuffer(words, np.uint8), data))

    def _train(self, weights: np.ndarray) -> np.ndarray:
        f, loss = self.f, self.fed.local.objective.value
        run = fv.simulate(
            self.fed,
            f.params,
            f.clients,
            f.key,
            rounds=self.rounds,
            sample_weights=weights,
            on_round=lambda report: loss(report.state.params, f.validation),
        )
        tested = loss(run.params, f.test), f.test_accuracy(run.params)
        return np.array([*(entry.notes for entry in run.history), *tested], float)


def subsets(seed: int, samples: int, count: int, share: float) -> np.ndarray:
    """`count` random subsets, as rows of positions. Asking for more keeps the first ones."""
    rng, size = np.random.default_rng([seed, 1]), max(round(share * samples), 1)
    return np.array([rng.permutation(samples)[:size] for _ in range(count)], int).reshape(-1, size)


def datamodeling_score(values: Any, removed: np.ndarray, losses: np.ndarray) -> float:
    """Spearman's correlation of the subsets' summed values with the losses without them."""
    return scores.spearman(np.asarray(values, float)[removed].sum(1), losses)
