"""Optax optimisers in a federation: started afresh on each client, or stepping on the server."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from fedjax_value.core import trees
from fedjax_value.core.records import STATIC, pytree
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
