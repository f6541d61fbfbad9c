"""Rounds that were trained elsewhere, from the models that the clients sent back."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.execution import AUTO, Execution
from fedjax_value.core.trees import PyTree


def stack_updates(
    params: PyTree,
    models: Sequence[Any],
    *,
    load: Callable[[Any], PyTree] = lambda model: model,
    are_updates: bool = False,
    execution: Execution = AUTO,
) -> PyTree:
    """The stack of updates that a `RoundGame` takes, from a list of local models.

    The stack is filled in place, so memory holds it and a single model.

    Args:
        params: The global model.
        models: Each client's model, or whatever `load` reads it from.
        load: Gives a pytree like `params`.
        are_updates: Whether those are differences from `params` already.
        execution: Its memory budget is checked first.
    """
    base = trees.floats(params, trees.as_arrays(params))
    shapes = jax.eval_shape(lambda: jax.tree.map(trees.widen, base))
    execution.require(
        len(models) * trees.num_bytes(shapes),
        f"a stack of {len(models)} updates",
        "value fewer clients at a time",
    )
    stack = jax.tree.map(lambda leaf: jnp.zeros((len(models), *leaf.shape), leaf.dtype), shapes)

    def change(new: Any, old: Any) -> Any:
        # On the host, and in the wider type: a float64 model's small steps survive float32 so.
        new, old = np.asarray(new), np.asarray(old)
        wide = np.float64 if np.float64 in (new.dtype, old.dtype) else np.float32
        with np.errstate(over="ignore", invalid="ignore"):
            return new.astype(wide, copy=False) - (
                0 if are_updates else old.astype(wide, copy=False)
            )

    old = trees.floats(params, params)
    for row, model in enumerate(models):
        update = jax.tree.map(change, trees.floats(params, load(model)), old)
        stack = jax.block_until_ready(_put(stack, row, update))
    return stack


@functools.partial(jax.jit, donate_argnums=0)
def _put(stack: PyTree, row: Array, update: PyTree) -> PyTree:
    return jax.tree.map(lambda s, u: s.at[row].set(u.astype(s.dtype)), stack, update)
