"""Each client's values, accumulated over rounds."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fedjax_value.core.checks import check_range
from fedjax_value.core.ids import Id, Roster
from fedjax_value.core.records import pytree
from fedjax_value.core.round import Estimate
from fedjax_value.data.clients import Clients


def moving_average(average: Any, values: Any, *, beta: Any = 0.8) -> Array:
    """One step of DuoShapley's cumulative score: β·average + (1 − β)·values."""
    return beta * jnp.asarray(average) + (1 - beta) * jnp.asarray(values)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Ledger:
    """The accounts of n clients. A round moves only those of the clients that it valued.

    Attributes:
        average: The moving average of each client's values, from 0.
        total: Their sum.
        stderr: The standard error of `total`, from sampling alone.
        average_stderr: The same for `average`.
        rounds: In how many rounds each client was valued.
        beta: The weight of the past in the moving average.
    """

    average: Float[Array, " n"]
    total: Float[Array, " n"]
    stderr: Float[Array, " n"]
    average_stderr: Float[Array, " n"]
    rounds: Int[Array, " n"]
    beta: Any
    roster: Roster

    @classmethod
    def start(
        cls, ids: Iterable[Id] | Roster | Clients, *, beta: Any = 0.8, average: Any = 0.0
    ) -> "Ledger":
        """Empty accounts for these clients, with moving averages that start at `average`."""
        check_range("beta", beta, 0, 1)
        roster = ids.roster if isinstance(ids, Clients) else ids
        roster = roster if isinstance(roster, Roster) else Roster.of(roster)
        zeros = np.zeros(len(roster.codes))  # JAX would compile for each number of clients.
        accounts = (
            zeros + average,
            zeros,
            zeros,
            zeros,
            zeros.astype(np.int32),
            np.float64(0) + beta,
        )
        placed: Any = jax.device_put(accounts)
        return cls(*placed, roster=roster)

    @property
    def ids(self) -> tuple[Id, ...]:
        """The clients' ids, in order. Not available under `jit`."""
        return self.roster.ids

    @property
    def ranks(self) -> Int[Array, " n"]:
        """1 for the highest moving average. Clients that were never valued come last."""
        return jnp.argsort(jnp.argsort(jnp.where(self.rounds > 0, -self.average, jnp.inf))) + 1

    def positions(self, ids: Iterable[Id]) -> np.ndarray:
        """Where `ids` stand: the form in which `record` takes a cohort."""
        return self.roster.positions(ids)

    def record_all(self, rounds: Iterable[tuple[Estimate, Any]]) -> "Ledger":
        """`record` each pair of an estimate and its cohort, in turn."""
        return functools.reduce(lambda ledger, pair: ledger.record(*pair), rounds, self)

    def enrolled(self, new: Iterable[Id]) -> "Ledger":
        """The same, with empty accounts for more clients at the end."""
        roster = Roster.of([*self.ids, *new])
        spare = 0, len(roster.codes) - len(self.total)
        accounts = self.average, self.total, self.stderr, self.average_stderr, self.rounds
        padded: Any = jax.device_put([np.pad(account, spare) for account in accounts])
        return Ledger(*padded, beta=self.beta, roster=roster)

    @jax.jit
    def record(self, estimate: Estimate, cohort: Any = None) -> "Ledger":
        """Enter one round's values. `cohort` has their clients' positions; None means everybody.

        Excluded clients, and values that are not finite, are left out.
        """
        index = estimate.places(cohort, len(self.total))

        def enter(account: Array, entries: Array) -> Array:
            return account.at[index].set(entries.astype(account.dtype), mode="drop")

        values, errors, beta = estimate.values, estimate.stderr, self.beta
        return dataclasses.replace(
            self,
            average=enter(self.average, moving_average(self.average[index], values, beta=beta)),
            total=enter(self.total, self.total[index] + values),
            stderr=enter(self.stderr, jnp.hypot(self.stderr[index], errors)),
            average_stderr=enter(
                self.average_stderr,
                jnp.hypot(beta * self.average_stderr[index], (1 - beta) * errors),
            ),
            rounds=enter(self.rounds, self.rounds[index] + 1),
        )
