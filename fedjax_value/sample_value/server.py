"""The way back through a server's optimiser, whose state carries a change into later rounds."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.round import Round
from fedjax_value.core.trees import PyTree
from fedjax_value.training.fedavg import FedAvg, State
from fedjax_value.training.server import ServerStep

Taken = tuple[PyTree, PyTree]
"""What a server's step was taken from: the optimiser's state, and the mean update."""


def blank(fed: FedAvg, server: State, part: PyTree) -> Taken | None:
    """Room for `taken`. A server that just adds the mean update needs none."""
    if fed.server_optimizer is None:
        return None
    return server.server_state, jax.tree.map(lambda leaf: jnp.zeros_like(trees.widen(leaf)), part)


@jax.jit
def taken(round: Round, part: PyTree) -> Taken:
    """This round's, for the leaves that `part` has."""
    updates = trees.keep_rows(round.included, trees.part_like(part, round.sent))
    return round.server_state, trees.mix(round.shares, updates)


def unfelt(state: PyTree) -> PyTree:
    """The adjoint of a state that no later round reads."""
    return jax.tree.map(jnp.zeros_like, trees.floats(state, state))


@jax.jit
def pulled_back(
    step: ServerStep, mean: PyTree, shares: Array, adjoint: PyTree, of_state: PyTree
) -> tuple[PyTree, PyTree, PyTree]:
    """From the adjoints of the model and of the optimiser's state after a step, those before it.

    Returns:
        The adjoint of the mean of the clients' models; what the earlier global model has besides
        what reaches it through them; and the adjoint of the earlier state.
    """

    def take(mean: PyTree, trained: PyTree, part: PyTree) -> tuple[PyTree, PyTree]:
        before = ServerStep(trained, trees.overlay(step.state, part), step.optimizer)
        change, state = before.taken(mean)
        return change, trees.floats(step.state, state)

    trained = jax.tree.map(trees.widen, step.trained)
    after, pull = jax.vjp(take, mean, trained, trees.floats(step.state, step.state))
    of_mean, of_trained, earlier = pull(trees.cast_like(after, (adjoint, of_state)))

    def finite(slope: Array, update: Array) -> Array:
        """Adam's root has no slope at 0. But a parameter that no client moved has no effect."""
        return jnp.where(jnp.isfinite(slope) | (update**2 > 0), slope, 0)

    def either(new: Any, old: Any) -> Array:  # The server takes no step if nobody counted.
        return jnp.where(shares.any(), new, old)

    of_mean = jax.tree.map(finite, of_mean, mean)
    rest = trees.shift(jax.tree.map(jnp.subtract, adjoint, of_mean), of_trained)
    idle = adjoint, jax.tree.map(jnp.zeros_like, rest), of_state
    return jax.tree.map(either, (of_mean, rest, earlier), idle)
