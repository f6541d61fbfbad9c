"""Loops of unequal lengths on an accelerator, packed into a few vmapped lanes.

A plain `vmap` steps every loop until the longest has ended, and under label skew the largest
client is several times the mean. Here a lane that ends its loop takes the longest one waiting.
"""

import bisect
import dataclasses
import functools
import heapq
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from fedjax_value.core import trees
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.trees import PyTree

# Lanes are given up until the whole takes this many times the steps of its longest loop.
_SLACK = 1.05


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A function of one item that is a loop. Its parts are `jax.tree_util.Partial`s.

    Attributes:
        length: `length(item)` is its number of steps.
        start: `start()` is the first state, which all the items share.
        step: `step(item, number, state)` is the next state.
        finish: `finish(state)` is the result.
        lanes_each: The lanes for each item of a stack, up to 1.
    """

    length: Callable[[Any], Array]
    start: Callable[[], PyTree]
    step: Callable[[Any, Array, PyTree], PyTree]
    finish: Callable[[PyTree], PyTree]
    lanes_each: float = dataclasses.field(default=1.0, metadata=STATIC)

    def __call__(self, item: PyTree) -> PyTree:
        step = functools.partial(self.step, item)
        return self.finish(jax.lax.fori_loop(0, self.length(item), step, self.start()))


def packed(loop: Loop, items: PyTree, wanted: Array, lanes: int) -> PyTree:
    """Stack `loop` of each item. One that has no steps or is not `wanted` gives zeros."""
    count, first = trees.length(items), loop.start()
    lengths = jnp.where(wanted, jax.vmap(loop.length)(items), 0).astype(jnp.int32)
    order = jnp.argsort(-lengths)
    # An idle lane holds the number `count`. It steps like the others, and writes nothing.
    queue = jnp.append(jnp.where(lengths[order] > 0, order, count), count)

    def until_one_ends(carry: Any) -> Any:
        held, taken, turn, states, results = carry
        source = jnp.minimum(held, count - 1)
        busy, left, current = held < count, lengths[source] - taken, trees.take(items, source)
        # Under an outer `vmap` this goes on until every stack has ended, so all may be idle.
        span = left.min(where=busy, initial=left.max(where=busy, initial=0))
        states = jax.lax.fori_loop(
            0, span, lambda i, states: jax.vmap(loop.step)(current, taken + i, states), states
        )
        ended = busy & (left == span)
        places, found = jnp.where(ended, held, count), jax.vmap(loop.finish)(states)
        results = jax.tree.map(lambda r, f: r.at[places].set(f, mode="drop"), results, found)
        waiting = jnp.minimum(turn + ended.cumsum() - 1, count)
        states = jax.tree.map(
            lambda new, old: jnp.where(trees.along_rows(ended, old), new, old), first, states
        )
        held, taken = jnp.where(ended, queue[waiting], held), jnp.where(ended, 0, taken + span)
        return held, taken, turn + ended.sum(), states, results

    held = queue[:lanes]
    results = trees.zeros(jax.eval_shape(loop.finish, first), count)
    carry = held, jnp.zeros(lanes, jnp.int32), lanes, jax.vmap(lambda _: first)(held), results
    return jax.lax.while_loop(lambda carry: (carry[0] < count).any(), until_one_ends, carry)[-1]


def lanes_for(lengths: Int[np.ndarray, " n"], cohort: int) -> int:
    """The fewest lanes in which a typical cohort of these loops ends about as soon as it can."""
    # The middles of equal slices of the sorted lengths: all of them, if the cohort is everybody.
    typical = np.sort(lengths)[((np.arange(cohort) + 0.5) * len(lengths) / cohort).astype(int)]
    return _fewest(tuple(typical[::-1].tolist()))


@functools.lru_cache(64)
def _fewest(lengths: tuple[int, ...]) -> int:
    def enough(lanes: int) -> bool:
        return span(lengths, lanes) <= _SLACK * lengths[0]

    return bisect.bisect_left(range(1, len(lengths)), True, key=enough) + 1


def span(lengths: Any, lanes: int) -> int:
    """How many steps each lane of `packed` takes over loops of these lengths."""
    ends = [0] * lanes
    for length in sorted(lengths, reverse=True):
        heapq.heapreplace(ends, ends[0] + length)
    return max(ends)
