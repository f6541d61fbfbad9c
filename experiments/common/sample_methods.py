"""Every way of valuing a federation's samples that the studies compare, by name."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from common import sample_peers

import fedjax_value as fv
from fedjax_value.commands.federation import Federation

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
