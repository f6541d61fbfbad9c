"""The server's step: the mean of the updates, and what its optimiser makes of that."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.round import Round
from fedjax_value.core.trees import PyTree


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class ServerStep:
    """One round's step, as a function of the mean update. Statistics are only averaged.

    Attributes:
        trained: The global model's trained leaves.
        state: The optimiser's, before the step.
    """

    trained: PyTree
    state: optax.OptState
    optimizer: optax.GradientTransformation = dataclasses.field(metadata=STATIC)

    def __call__(self, mean: PyTree) -> PyTree:
        """What is added to the global model."""
        return self.taken(mean)[0]

    def taken(self, mean: PyTree) -> tuple[PyTree, optax.OptState]:
        """The same, and the optimiser's next state."""
        gradient = jax.tree.map(jnp.negative, trees.part_like(self.trained, mean))
        trained = jax.tree.map(trees.widen, self.trained)
        change, state = self.optimizer.update(gradient, self.state, trained)
        return trees.overlay(mean, change), state


@functools.partial(jax.jit, static_argnums=6)
def aggregated(
    moving: PyTree,
    number: Array,
    server: ServerStep | None,
    round: Round,
    weights: Array,
    scale: Any,
    relative: bool,
) -> tuple[PyTree, Array, PyTree]:
    """The next state's parts. `moving` has no frozen leaves, since `jit` copies what it returns."""
    updates, keep = round.sent, round.included
    weights = trees.shares(weights, keep) if relative else jnp.where(keep, trees.widen(weights), 0)
    finite = trees.finite_rows(updates).all()
    mean = jax.lax.cond(finite, trees.mix, _mix_weighted, scale * weights, updates)
    if server is None:
        return trees.shift(moving, mean), number + 1, None
    either = functools.partial(jnp.where, weights.any())
    change, server_state = jax.tree.map(either, server.taken(mean), (mean, server.state))
    return trees.shift(moving, change), number + 1, server_state


def _mix_weighted(weights: Array, updates: PyTree) -> PyTree:
    """`trees.mix`, without spreading a NaN of weight 0. Blanking rows would copy the stack."""

    def add(total: PyTree, row: tuple[Array, PyTree]) -> tuple[PyTree, None]:
        weight, update = row
        terms = jax.tree.map(lambda u: jnp.where(weight == 0, 0, weight * trees.widen(u)), update)
        return jax.tree.map(jnp.add, total, terms), None

    zeros = trees.zeros(jax.eval_shape(trees.mix, weights, updates))
    return jax.lax.scan(add, zeros, (weights, updates))[0]
