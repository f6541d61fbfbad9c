"""Score a model that is near a known one, on just the rows whose verdict it might change.

A leave-one-out model differs little from the full coalition's. So the rows are taken in order of
their margin there, and the rest are skipped once their margin is well above every change seen.
That is a rule of thumb, not a proof. It suits convolutional networks, in which a change of the
weights moves every row; a change to one row of an embedding would go unnoticed.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fedjax_value.core import labels, metrics, trees
from fedjax_value.core.records import pytree
from fedjax_value.core.trees import PyTree

METRICS = (metrics.accuracy, metrics.balanced_accuracy)
"""The metrics that depend only on which labels are met."""

_BLOCK = 40
FEWEST_ROWS = 5 * _BLOCK
# A row is skipped if its margin is this many times the largest change of a margin so far.
_SAFETY = 2.0


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """A model's outputs, and the rows in blocks of rising margin, with those margins."""

    outputs: Float[Array, "rows classes"]
    blocks: Int[Array, "blocks size"]
    margins: Float[Array, "blocks size"]

    @staticmethod
    def of(outputs: Array, y: Array) -> "Known":
        """From the outputs on the whole validation set."""
        margins, count = _margins(outputs, y), math.ceil(len(y) / _BLOCK)
        order = jnp.argsort(jnp.nan_to_num(abs(margins), nan=0))
        blocks = jnp.pad(order, (0, count * _BLOCK - len(y)), mode="edge").reshape(count, -1)
        return Known(outputs, blocks, margins[blocks])

    def near(self, forward: Callable[[PyTree], Any], x: PyTree, y: Array) -> Array:
        """Outputs with the verdicts of `forward(x)`. Skipped rows keep the known ones."""

        def in_reach(carry: tuple[Array, Array, Array]) -> Array:
            block, largest, _ = carry
            safe = abs(self.margins[block, 0]) > _SAFETY * largest  # Never, after a NaN.
            return (block < len(self.blocks)) & ((block == 0) | ~safe)

        def evaluate(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            block, largest, outputs = carry
            rows = self.blocks[block]
            found = forward(trees.take(x, rows))
            changes = jnp.where(
                y[rows] >= 0, abs(_margins(found, y[rows]) - self.margins[block]), 0
            )
            return block + 1, jnp.maximum(largest, changes.max()), outputs.at[rows].set(found)

        start = jnp.zeros((), int), jnp.zeros((), self.margins.dtype), self.outputs
        return jax.lax.while_loop(in_reach, evaluate, start)[2]


def _margins(outputs: Array, y: Array) -> Array:
    """How far the label's logit is above the best other. An ignored label's is infinite."""
    logits, y = labels.labelled(outputs, y)
    logits, own = trees.widen(logits), y[:, None] == jnp.arange(logits.shape[-1])
    margins = jnp.where(own, logits, 0).sum(1) - jnp.where(own, -jnp.inf, logits).max(1)
    return jnp.where(y >= 0, margins, jnp.inf)
