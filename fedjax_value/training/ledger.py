"""Each client's values, accumulated over rounds."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fedjax_value.core.checks import InputError, check_range
from fedjax_value.core.ids import Id, Roster
from fedjax_value.core.records import pytree
from fedjax_value.core.round import Estimate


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
    def start(cls, ids: Iterable[Id] | Roster, *, beta: Any = 0.8) -> "Ledger":
        """Empty accounts for these clients."""
        check_range("beta", beta, 0, 1)
        roster = ids if isinstance(ids, Roster) else Roster.of(ids)
        zeros = jnp.zeros(len(roster.codes))
        return cls(
            zeros, zeros, zeros, zeros, zeros.astype(jnp.int32), jnp.asarray(beta, float), roster
        )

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

    @jax.jit
    def record(self, estimate: Estimate, cohort: Any = None) -> "Ledger":
        """Enter one round's values. `cohort` has their clients' positions; None means everybody.

        Excluded clients, and values that are not finite, are left out.
        """
        count = len(self.total)
        cohort = jnp.arange(count) if cohort is None else jnp.asarray(cohort)
        if cohort.shape != estimate.values.shape:
            raise InputError(
                f"the estimate has {estimate.values.size} values for {cohort.size} clients; "
                "pass the cohort that it was made for"
            )
        valued = ~estimate.excluded & jnp.isfinite(estimate.values) & (cohort >= 0)
        index = jnp.where(valued, cohort, count)

        def enter(account: Array, entries: Array) -> Array:
            return account.at[index].set(entries.astype(account.dtype), mode="drop")

        values, errors, beta = estimate.values, estimate.stderr, self.beta
        return dataclasses.replace(
            self,
            average=enter(self.average, moving_average(self.average[cohort], values, beta=beta)),
            total=enter(self.total, self.total[cohort] + values),
            stderr=enter(self.stderr, jnp.hypot(self.stderr[cohort], errors)),
            average_stderr=enter(
                self.average_stderr,
                jnp.hypot(beta * self.average_stderr[cohort], (1 - beta) * errors),
            ),
            rounds=enter(self.rounds, self.rounds[cohort] + 1),
        )
