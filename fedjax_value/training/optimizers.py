"""Optax optimisers in a federation: started afresh on each client, or stepping on the server."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.trees import PyTree


def reseeded(state: optax.OptState, key: Array) -> optax.OptState:
    """Mix a step's key into those of the optimiser, or every client would add the same noise."""

    def mixed(path: tuple[Any, ...], leaf: Any) -> Any:
        if not path or getattr(path[-1], "name", None) != "rng_key":
            return leaf
        return jax.random.fold_in(leaf, jax.random.bits(jax.random.fold_in(key, 1)))

    return jax.tree.map_with_path(mixed, state)


def check(optimizer: Any, trainable: PyTree, one_step: bool) -> None:
    """Refuse one that would train wrongly, or not at all if every client takes `one_step`."""
    state = jax.eval_shape(optimizer.init, trainable)
    if _holds(state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise InputError(
            "optax.contrib.dpsgd needs each sample's gradient, but a local optimiser is given the "
            "batch's mean, which it would clip row by row"
        )
    if one_step and _holds(state, optax.ScaleByScheduleState):
        ones = jax.tree.map(jnp.ones_like, trainable)
        extra = {"value": 1.0, "grad": ones, "value_fn": lambda _: 1.0}
        change = optimizer.update(ones, optimizer.init(trainable), trainable, **extra)[0]
        if not any(map(np.any, jax.tree.leaves(change))):
            raise InputError(
                "the optimiser starts afresh in each round, and its schedule is 0 at the only step "
                "that the clients take: to warm up over the rounds, pass the schedule as "
                "learning_rate, with optimizer=optax.adam or the like"
            )


def _holds(state: optax.OptState, kind: type) -> bool:
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return any(isinstance(part, kind) for part in parts)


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
