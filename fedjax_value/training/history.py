"""What a run reports and keeps."""

import dataclasses
from typing import Any

import jax
import numpy as np

from fedjax_value.core.records import pytree
from fedjax_value.core.round import Estimate, Round
from fedjax_value.core.trees import PyTree
from fedjax_value.training.checkpoint import from_log, to_log
from fedjax_value.training.fedavg import State
from fedjax_value.training.valuation import Ledger


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """What `on_round` is shown when a round ends.

    Attributes:
        round: The cohort and its updates. `round.params` is the model before the round.
        state: The server after it. `state.params` is the new global model.
        estimate: The round's values, if any were taken.
        ledger: The accounts so far.
        seconds: The wall time of the round, without `on_round`.
        weights: What the policy weighed the cohort by. None means the sizes.
    """

    round: Round
    state: State
    estimate: Estimate | None
    ledger: Ledger
    seconds: float
    weights: Any = None


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """What is kept of a round, on the host: no model and no updates.

    Attributes:
        cohort: The participants' positions, with -1 for an empty slot.
        estimates: The round's values, by method.
        seconds: As in `Report`.
        notes: What `on_round` returned.
    """

    cohort: np.ndarray
    estimates: dict[str, Estimate]
    seconds: float
    notes: Any

    def to_log(self) -> Any:
        """The entry as a checkpoint keeps it."""
        estimates = {name: vars(estimate) for name, estimate in self.estimates.items()}
        return to_log(vars(self) | {"estimates": estimates})

    @classmethod
    def from_log(cls, stored: Any) -> "Entry":
        """The inverse of `to_log`."""
        fields = from_log(stored)
        if isinstance(fields, list):  # The first release's `score` encoded its entries twice.
            fields = from_log(fields)
        estimates = {name: Estimate(**parts) for name, parts in fields["estimates"].items()}
        return cls(**fields | {"estimates": estimates})


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """What `simulate` returns.

    Attributes:
        state: The server after the last round.
        ledger: The accounts. If `value` gave several estimates, those of the first.
        ledgers: The accounts of every method, by name.
        history: An entry for each round.
        result: What a `Valuation`'s `finalize` gave.
    """

    state: State
    ledger: Ledger
    ledgers: dict[str, Ledger]
    history: list[Entry]
    result: Any = None

    @property
    def params(self) -> PyTree:
        """The trained model."""
        return self.state.params


def with_final_estimates(run: Run, estimates: dict[str, Estimate]) -> Run:
    """With estimates for everybody that came at the end, filed as those of the last round."""
    last, blank = run.history[-1], Ledger.start(run.ledger.roster, beta=run.ledger.beta)
    last = dataclasses.replace(last, estimates=last.estimates | jax.device_get(estimates))
    ledgers = {name: blank.record(estimate) for name, estimate in estimates.items()}
    history = [*run.history[:-1], last]
    return dataclasses.replace(run, ledgers=run.ledgers | ledgers, history=history)
