"""A round's stack of updates, checked against its model."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.core import round, trees
from fedjax_value.core.checks import InputError, ValuationWarning, is_concrete
from fedjax_value.core.execution import Execution
from fedjax_value.core.model import Model
from fedjax_value.core.round import included
from fedjax_value.core.trees import PyTree
from fedjax_value.games.mixture import checked_sizes


def checked_round(
    model: Model, params: PyTree, updates: PyTree, sizes: Any, execution: Execution
) -> tuple[PyTree, Array, Array]:
    """The updates, with zeros for excluded clients; the sizes as floats; and who counts."""
    if not (isinstance(sizes, jax.Array) and sizes.ndim == 1 and sizes.size):
        sizes = checked_sizes(sizes)
    updates, count = _sent(model, params, updates, len(sizes)), len(sizes)
    require = functools.partial(
        execution.require,
        trees.num_bytes(updates),
        f"a stack of {count} updates",
        "value fewer clients at a time",
    )
    require(beside=trees.num_bytes(params))
    found = sizes, active, blank = _admitted(updates, sizes)
    if is_concrete(found):
        blank = jax.device_get(found)[2]  # One wait for the device. Each array keeps its copy.
        checked_sizes(sizes)
        if blank:
            return updates, sizes, active
    require(beside=trees.num_bytes((params, updates)))
    return jax.jit(trees.keep_rows)(active, updates), sizes, active


def widened(params: PyTree, updates: PyTree, run: Callable[[PyTree], Any]) -> PyTree:
    """Half-precision leaves with wider updates, in float32: a mixture is not rounded back."""

    def cast(leaf: Any, update: Any) -> Any:
        narrow = update is not None and leaf.dtype.itemsize < min(update.dtype.itemsize, 4)
        return leaf.astype(np.float32) if narrow else leaf

    wide = jax.tree.map(cast, params, updates)
    same = trees.num_bytes(wide) == trees.num_bytes(params)
    return params if same or not runs_wide(lambda: run(wide)) else wide


def runs_wide(run: Callable[[], Any]) -> bool:
    """Whether a model runs in float32. If not, its server too must round every mixture."""
    try:
        run()
    except (TypeError, RuntimeError):  # What JAX and PyTorch raise for operands of two types.
        text = "the model takes only half-precision parameters, so each coalition's are rounded"
        warnings.warn(f"{text}, and small updates are lost", ValuationWarning, stacklevel=5)
        return False
    return True


def _sent(model: Model, params: PyTree, updates: PyTree, count: int) -> PyTree:
    """`updates`, checked, with None for the leaves that are frozen or are not floats."""
    given = dict(jax.tree.leaves_with_path(round.without_zeros(updates), trees.is_none))
    expected = dict(jax.tree.leaves_with_path(params))
    if not any(map(trees.is_float, expected.values())):
        raise InputError("params has no float leaf")
    for path, update in given.items():
        if update is not None and path not in expected:
            raise InputError(f"updates{jax.tree_util.keystr(path)} is not a leaf of params")

    def checked(path: tuple[Any, ...], leaf: Any) -> Any:
        held = (given.get(path[:depth], 0) for depth in range(len(path) + 1))
        if not trees.is_float(leaf) or any(update is None for update in held):
            return None
        name, shape = f"updates{jax.tree_util.keystr(path)}", (count, *np.shape(leaf))
        if path not in given or np.shape(given[path]) != shape:
            found = f"has shape {np.shape(given[path])}" if path in given else "is missing"
            raise InputError(f"{name} {found}, but {count} clients need shape {shape}")
        return given[path]

    sent = jax.tree.map_with_path(checked, params)
    if not jax.tree.leaves(model.trainable_part(params, sent)):  # A stack needs some leaf.
        least = min(jax.tree.leaves(model.trainable_part(params)) or [0], key=np.size)
        zeros = jnp.zeros((count, *np.shape(least)))
        sent = jax.tree.map(lambda leaf, own: zeros if leaf is least else own, params, sent)
    return trees.as_arrays(sent)


@jax.jit
def _admitted(updates: PyTree, sizes: Array) -> tuple[Array, Array, Array]:
    """Float sizes, who counts, and whether the others' updates are zeros, as empty slots' are."""
    active = included(updates, sizes)

    def blank() -> Array:
        return (active | (trees.finite_rows(updates) & (trees.row_maxima(updates) == 0))).all()

    return sizes.astype(float), active, jax.lax.cond(active.all(), active.all, blank)
