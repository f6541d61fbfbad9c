"""The sample methods by name, and the real retraining that they are judged by."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from common import sample_peers

import fedjax_value as fv
from fedjax_value.cli.federation import Federation
from fedjax_value.reports import scores
from fedjax_value.training.checkpoint import fingerprint

EXACT, LOSS = "exact influence, trajectory", "own loss"
RIPPLES: dict[str, dict[str, str]] = {
    "corrected": {"variant": "corrected"},
    "sweep": {"variant": "sweep"},
    "published": {"variant": "published"},
    "published, local": {"variant": "published", "validation": "local"},
}
NAMES = (
    *RIPPLES,
    EXACT,
    "exact influence, final",
    "value_samples, trajectory",
    "value_samples, final",
    "label_scores",
    LOSS,
)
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


class Methods:
    """The methods for one federation. `sizes` has Ripple's depth, rank and subspace."""

    def __init__(self, fed: fv.FedAvg, f: Federation, rounds: int, sizes: dict[str, Any]) -> None:
        self.fed, self.f, self.rounds, self.sizes = fed, f, rounds, sizes
        self.arguments = fed, f.params, f.clients, f.validation, f.key

    def values(self, name: str) -> dict[str, Any]:
        """One of `NAMES`. A variant of Ripple also gives its drop term alone."""
        if name in RIPPLES:
            found = self.ripple(**RIPPLES[name])
            return {name: found.values, f"{name}: drop alone": found.drop}
        method, _, target = name.partition(", ")
        others: dict[str, Callable[[], Any]] = {
            "exact influence": lambda: self._exact(target),
            "value_samples": lambda: self._from_checkpoints(target),
            "label_scores": self._label_scores,
            LOSS: self._own_loss,
        }
        return {name: others[method]()}

    def ripple(self, **changes: Any) -> fv.SampleValues:
        """`fv.ripple_shapley`, with some options changed."""
        return fv.ripple_shapley(*self.arguments, rounds=self.rounds, **self.sizes | changes)

    def peers(self, python: Path, seed: int) -> dict[str, Any]:
        """pyDVL and kronfluence, on the pooled samples. The second is given the last global MLP."""
        data, last = (self.f.clients.x, self.f.clients.y), self._run.params
        found = sample_peers.run(python, data, self.f.validation, seed=seed, mlp=last)
        return {name: values for name, (values, _) in found.items()}

    @functools.cached_property
    def _run(self) -> fv.Run:
        start = self.fed, self.f.params, self.f.clients, self.f.key
        return fv.simulate(*start, rounds=self.rounds, on_round=lambda report: report.state.params)

    def _exact(self, target: str) -> Any:
        return fv.exact_influence(*self.arguments, rounds=self.rounds, target=target).values

    def _from_checkpoints(self, target: str) -> Any:
        f, local, history = self.f, self.fed.local, self._run.history
        return fv.value_samples(
            f.apply,
            [f.params, *(entry.notes for entry in history)],
            f.clients,
            f.validation,
            learning_rate=local.learning_rate,
            batch_size=local.batch_size,
            local_epochs=local.epochs,
            optimizer=local.optimizer,
            cohorts=[[f.clients.ids[place] for place in entry.cohort] for entry in history],
            target=target,
        ).values

    def _label_scores(self) -> Any:
        f = self.f
        return fv.label_scores(self.fed, f.params, f.clients, f.key, rounds=self.rounds).values

    def _own_loss(self) -> Any:
        """The free baseline: minus each sample's loss under the last global model."""
        last, clients = self._run.params, self.f.clients
        losses = jax.jit(self.fed.local.objective.losses)
        return -np.asarray(losses(last, last, (clients.x, clients.y)))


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
