"""A valuation under way. Everything that drives one does it through this."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from fedjax_value.core.checks import InputError
from fedjax_value.core.ids import Id
from fedjax_value.core.round import Estimate, Round
from fedjax_value.core.trees import PyTree
from fedjax_value.valuation.ledger import Ledger
from fedjax_value.valuation.protocol import Valuation


@dataclasses.dataclass(frozen=True)
class Tracker:
    """A valuation, its state, and each of its methods' accounts, which begin as `blank`."""

    valuation: Valuation
    state: Any
    blank: Ledger
    ledgers: dict[str, Ledger]
    sole: str = "value"
    """The name under which a single estimate is filed."""

    @classmethod
    def start(
        cls, valuation: Valuation, params: PyTree, blank: Ledger, sole: str = "value"
    ) -> "Tracker":
        """Before the first round."""
        return cls(valuation, valuation.init(params, blank.ids), blank, {}, sole)

    @property
    def ledger(self) -> Ledger:
        """The first method's accounts."""
        return next(iter(self.ledgers.values()), self.blank)

    def update(self, round: Round, key: Array) -> tuple["Tracker", dict[str, Estimate]]:
        """Value a round, and enter its estimates, which come back by method."""
        result = self.valuation.update(self.state, round, key)
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError("a valuation's update must return a pair: its state and its values")
        state, found = result
        if not isinstance(found, Mapping):
            found = {} if found is None else {self.sole: found}
        if not all(isinstance(estimate, Estimate) for estimate in found.values()):
            raise InputError("value(round, key) must return an Estimate, a dict of them, or None")
        return dataclasses.replace(self, state=state).entered(found, round.cohort), dict(found)

    def entered(self, estimates: Mapping[str, Estimate], cohort: Any) -> "Tracker":
        """With one more round in the accounts."""
        new = {
            name: self.ledgers.get(name, self.blank).record(estimate, cohort)
            for name, estimate in estimates.items()
        }
        return dataclasses.replace(self, ledgers=self.ledgers | new)

    def resumed(self, state: Any, history: Sequence[Any]) -> "Tracker":
        """With a saved state, and the accounts of the saved rounds."""
        tracker = dataclasses.replace(self, state=state)
        for entry in history:
            tracker = tracker.entered(entry.estimates, entry.cohort)
        return tracker

    def enrolled(self, new: Sequence[Id], params: PyTree) -> "Tracker":
        """With room for more clients, after the others. `params` is any global model."""
        blank, state = self.blank.enrolled(new), self.state
        if self.valuation.enrol:
            state = self.valuation.enrol(state, blank.ids)
        elif _shapes(self.valuation.init(params, blank.ids)) != _shapes(state):
            raise InputError("clients have joined, but the valuation has no enrol to make room")
        ledgers = {name: ledger.enrolled(new) for name, ledger in self.ledgers.items()}
        return dataclasses.replace(self, state=state, blank=blank, ledgers=ledgers)

    def finalize(self) -> Any:
        """The valuation's result, if the run ended now."""
        return self.valuation.finalize(self.state)


def _shapes(state: Any) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(state)]
