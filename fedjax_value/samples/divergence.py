"""Whether training has diverged. If it has, no method ranks any sample."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.core.records import pytree

DIVERGED = "training diverged, so the samples' values mean nothing: lower the learning rate"


@jax.jit
def allowed_rise(first_loss: Any) -> Array:
    """How far a loss may rise. A change of over ten times the first is not what learning does."""
    return 10 * jnp.maximum(jnp.abs(first_loss), 1)


def is_dead(same: np.ndarray) -> bool:
    """Whether nearly all of some pairs of samples had the `same` outputs.

    Under too high a rate a network's units die, and its loss then falls back to a guess's.
    """
    return bool(len(same)) and bool(same.mean() > 0.9)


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
        most = allowed_rise(self.first)
        modest = (jnp.abs(client_values) <= most * rounds).all()
        return (self.highest - self.first <= most) & (self.surplus <= 0) & modest
