"""The mean loss of a model on a data set, in evaluation mode."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.batching import map_rows, sum_rows
from fedjax_value.core.checks import InputError, check_samples
from fedjax_value.core.execution import Execution
from fedjax_value.core.metrics import Loss, check_labels
from fedjax_value.core.model import Model
from fedjax_value.core.trees import PyTree


def as_validation(pair: Any) -> tuple[PyTree, PyTree]:
    """A checked `(x_val, y_val)`, as JAX arrays."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError("the validation set must be a pair (x_val, y_val)")
    x, y = map(trees.as_inputs, pair)
    check_samples("the validation set", x, y)
    return x, y


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Objective:
    """L(params) = the mean of `loss(model.apply(params, x), y)`."""

    model: Model
    loss: Loss
    execution: Execution

    def check(self, params: PyTree, data: Any) -> None:
        """Raise if the labels of `data` don't suit the model."""
        check_labels(self.loss, self.model, params, *data)

    def losses(self, trainable: PyTree, params: PyTree, data: Any) -> Array:
        """Each sample's loss, as a function to differentiate in `trainable`."""
        forward = self.execution.tuned(self.model.apply, differentiated=True)
        return self.loss(forward(trees.overlay(params, trainable), data[0]), data[1])

    @jax.jit
    def value(self, params: PyTree, data: Any) -> Array:
        """L on `data`, a pair (x, y)."""
        forward = self.execution.tuned(self.model.apply, differentiated=False)
        outputs = map_rows(functools.partial(forward, params), data[0], self.execution)
        return self.loss(outputs, data[1]).mean()

    @jax.jit
    def gradient(self, params: PyTree, data: Any) -> PyTree:
        """∇L in the trainable leaves, taken a slice of rows at a time."""

        def part(rows: Any, real: Array) -> PyTree:
            def total(trainable: PyTree) -> Array:
                return jnp.where(real, self.losses(trainable, params, rows), 0).sum()

            return jax.tree.map(trees.widen, jax.grad(total)(self.model.trainable_part(params)))

        count = trees.length(data)
        return jax.tree.map(lambda leaf: leaf / count, sum_rows(part, data, self.execution))
