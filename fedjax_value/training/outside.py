"""Rounds that were trained elsewhere, from the models that the clients sent back."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.core import round, trees
from fedjax_value.core.batching import cohort_slots
from fedjax_value.core.checks import InputError
from fedjax_value.core.execution import AUTO, Execution
from fedjax_value.core.records import Roster
from fedjax_value.core.round import Estimate, Round
from fedjax_value.core.trees import PyTree
from fedjax_value.models.saved import check_copies

# A leaf of up to so many numbers is stacked even if nobody changed it. Then a bias that happens to
# stand still for a round does not change the stack's form, which would be compiled for anew.
_SMALL_LEAF = 4096
# Cohorts are padded to at least so many slots, by up to so many bytes. A larger model takes longer
# to evaluate than to compile for.
_FEWEST_SLOTS, _MOST_PADDING = 8, 2**27


def stack_updates(
    params: PyTree,
    models: Sequence[Any],
    *,
    load: Callable[[Any], PyTree] = lambda model: model,
    are_updates: bool = False,
    execution: Execution = AUTO,
) -> PyTree:
    """The stack of updates that a `RoundGame` takes, from a list of local models.

    The stack is filled in place, so memory holds it and a single model. A leaf that no client
    changed is frozen: its zeros take no memory.

    Args:
        params: The global model.
        models: Each client's model, or whatever `load` reads it from.
        load: Gives a pytree like `params`, which may have None for a leaf that is unchanged.
        are_updates: Whether those are differences from `params` already.
        execution: Its memory budget is checked first.
    """
    check_copies(params, {f"model {row}": model for row, model in enumerate(models)})
    stack = _Stack(trees.without_tensors(params), are_updates, execution)
    for row, model in enumerate(models):
        stack.put(row, stack.change(load(model)), lambda size: len(models))
    like = jax.eval_shape(lambda base: jax.tree.map(trees.widen, base), stack.base)
    return round.with_zeros(like, stack.sent(len(models)), (len(models),))


def gather_round(
    params: PyTree,
    models: Sequence[Any],
    sizes: Any,
    cohort: Any,
    roster: Roster,
    number: int = 0,
    *,
    load: Callable[[Any], PyTree] = lambda model: model,
    are_updates: bool = False,
    execution: Execution = AUTO,
    pad: bool = True,
) -> Round:
    """A `Round`, with empty slots after the clients so that few lengths are compiled for.

    `cohort` has the clients' positions in `roster`. One whose update is not finite gets the size 0.
    The other arguments are those of `stack_updates`.
    """
    count, sizes = len(models), np.array(sizes, float)
    stack = _Stack(params, are_updates, execution)

    def slots(size: int) -> int:
        wanted = max(cohort_slots(count), _FEWEST_SLOTS)
        room = min(_MOST_PADDING, execution.budget - count * size)
        return wanted if pad and (wanted - count) * size <= room else count

    for row in np.flatnonzero(sizes).tolist():
        update = stack.change(load(models[row]))
        if all(np.isfinite(leaf).all() for leaf in update.values()):
            stack.put(row, update, slots)
        else:
            sizes[row] = 0
    sent, spare = stack.sent(count), (0, (stack.length or count) - count)
    cohort = np.pad(np.asarray(cohort, np.int32), spare, constant_values=-1)
    parts = cohort, np.pad(sizes, spare), np.int32(number), np.asarray(roster.codes)[cohort]
    cohort, sizes, index, codes = jax.device_put(parts)
    return Round(params, cohort, sent, sizes, index, codes)


def trimmed(estimate: Estimate, count: int) -> Estimate:
    """A padded round's estimate, for its `count` clients alone."""
    slots = estimate.excluded.shape
    return _on_host(lambda leaf: leaf[:count] if leaf.shape[:1] == slots else leaf, estimate)


def trimmed_round(round: Round, count: int) -> Round:
    """A padded round without its empty slots."""
    if count == len(round.cohort):
        return round
    stacks = {name: vars(round)[name] for name in ("cohort", "updates", "sizes", "codes")}
    return dataclasses.replace(round, **_on_host(lambda leaf: leaf[:count], stacks))


def _on_host(fn: Callable[[np.ndarray], np.ndarray], tree: PyTree) -> PyTree:
    """JAX would compile a slice for each length."""
    return jax.tree.map(lambda leaf: jax.device_put(fn(np.asarray(leaf))), tree)


class _Stack:
    """A stack of updates that gains a leaf when some client has changed it."""

    def __init__(self, params: PyTree, are_updates: bool, execution: Execution) -> None:
        self.base, self.are_updates = trees.floats(params, params), are_updates
        self.leaves, self.structure = jax.tree.flatten(self.base)
        if not self.leaves:
            raise InputError("params has no float leaf")
        self.params, self.execution = params, execution
        self.stack: dict[int, Array] = {}
        self.length = 0

    def change(self, model: PyTree) -> dict[int, np.ndarray]:
        """A client's update on the leaves that are small or that it changed, by their places."""
        model = trees.without_tensors(model)
        jax.tree.map_with_path(self._check_unquantised, self.params, model)
        update, given = {}, self.structure.flatten_up_to(trees.floats(self.params, model))
        for place, (new, old) in enumerate(zip(given, self.leaves, strict=True)):
            if new is None or (new is old and not self.are_updates):
                continue
            new, old = np.asarray(new), np.asarray(old)
            start = 0 if self.are_updates else old
            if old.size <= _SMALL_LEAF or place in self.stack or (new != start).any():
                # In the wider type: a float64 model's small steps survive float32 so.
                wide = np.float64 if np.float64 in (new.dtype, old.dtype) else np.float32
                with np.errstate(over="ignore", invalid="ignore"):
                    step = new.astype(wide, copy=False) - np.asarray(start, wide)
                    # A constant mask may hold −inf, whose difference from itself is NaN.
                    update[place] = np.asarray(np.where(new == start, 0, step), _stack_type(old))
        return update

    def _check_unquantised(self, path: tuple[Any, ...], old: Any, new: Any) -> None:
        """Whole numbers are carried over, which suits counters. Weights are narrow, or packed."""
        if new is None or np.size(old) < 2 or not jnp.issubdtype(old.dtype, jnp.integer):
            return
        weights = old.dtype.itemsize < 4 or (old.dtype == np.int32 and old.ndim > 1)
        if weights and np.any(new != (0 if self.are_updates else old)):
            raise InputError(
                f"a client has changed {jax.tree_util.keystr(path)}, which is stored as {old.dtype}"
                ": quantised weights cannot be averaged, so turn them into floats first"
            )

    def put(self, row: int, update: dict[int, np.ndarray], slots: Callable[[int], int]) -> None:
        """Enter an update. The first fixes the stack's length, as `slots(its bytes)`."""
        self.length = self.length or slots(trees.num_bytes(update))
        if new := {place: update[place] for place in update.keys() - self.stack.keys()}:
            self.execution.require(
                trees.num_bytes(self.stack) + self.length * trees.num_bytes(new),
                f"a stack of {self.length} updates",
                "value fewer clients at a time",
            )
            self.stack |= {place: self._zeros(place, self.length) for place in new}
        part = {place: self.stack[place] for place in update}
        self.stack |= jax.block_until_ready(_put(part, row, update))

    def sent(self, count: int) -> PyTree:
        """The stack, with None for the other leaves. It always has some leaf."""
        least = int(np.argmin([np.size(leaf) for leaf in self.leaves]))
        stack = self.stack or {least: self._zeros(least, self.length or count)}
        return self.structure.unflatten([stack.get(place) for place in range(len(self.leaves))])

    def _zeros(self, place: int, length: int) -> Array:
        leaf = self.leaves[place]
        return jnp.zeros((length, *np.shape(leaf)), _stack_type(leaf))


def _stack_type(leaf: Any) -> Any:
    return jnp.promote_types(jnp.result_type(leaf), jnp.float32)


@functools.partial(jax.jit, donate_argnums=0)
def _put(stack: PyTree, row: Array, update: PyTree) -> PyTree:
    return jax.tree.map(lambda s, u: s.at[row].set(u), stack, update)
