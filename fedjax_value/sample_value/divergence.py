"""Sample values are slopes, which mean nothing once training has become unstable."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.checks import ValuationWarning, is_concrete
from fedjax_value.core.objective import Objective
from fedjax_value.core.records import pytree
from fedjax_value.core.trees import PyTree
from fedjax_value.sample_value.accounts import SampleValues

DIVERGED = "training diverged, so the samples' values mean nothing: lower the learning rate"

# A change of over so many times the first loss is not what learning does.
_MOST_CHANGE = 10
_VALUES = ("values", "client_values", "drop", "ripple", "by_round", "trajectories")


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Stability:
    """What the rounds so far say of a run's stability.

    Attributes:
        first: The validation loss before training.
        highest: The highest since. It is NaN if any was.
        surplus: The updates that were not finite, less those that were.
    """

    first: Array
    highest: Array
    surplus: Array

    @classmethod
    def start(cls, loss: Array) -> "Stability":
        """From the first model's validation loss."""
        return cls(loss, loss, jnp.zeros((), jnp.int32))

    @jax.jit
    def after(self, loss: Array, sizes: Array, shares: Array) -> "Stability":
        """With one more round: the loss that it led to, and its clients' sizes and shares."""
        surplus = self.surplus + (sizes > 0).sum() - 2 * (shares > 0).sum()
        return Stability(self.first, jnp.maximum(self.highest, loss), surplus.astype(jnp.int32))

    @jax.jit
    def holds(self, client_values: Array, rounds: Any) -> Array:
        """False if the loss blew up, a client is said to do that, or most updates overflowed."""
        most = _MOST_CHANGE * jnp.maximum(jnp.abs(self.first), 1)
        modest = (jnp.abs(client_values) <= most * rounds).all()
        return (self.highest - self.first <= most) & (self.surplus <= 0) & modest

    def judged(self, found: SampleValues, rounds: Any) -> SampleValues:
        """`found`, or for an unstable run a warning and NaN values. `jit` loses the warning."""
        stable = self.holds(found.client_values, rounds)
        if is_concrete(stable) and stable:
            return found
        parts = {name: getattr(found, name) for name in _VALUES}
        parts = jax.tree.map(lambda leaf: jnp.where(stable, leaf, jnp.nan), parts)
        if is_concrete(stable):
            warnings.warn(DIVERGED, ValuationWarning, stacklevel=3)
        return dataclasses.replace(found, diverged=is_concrete(stable), **parts)


def checked(
    found: SampleValues, objective: Objective, first: PyTree, data: Any, rounds: int
) -> SampleValues:
    """`Stability.judged` for a run of which only the first and the last model are known."""
    start, end = (objective.value(trees.as_arrays(p), data) for p in (first, found.params))
    return dataclasses.replace(Stability.start(start), highest=end).judged(found, rounds)
