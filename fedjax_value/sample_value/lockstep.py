"""Loops and branches that the clients of a `vmap` take together.

If a loop's length differs between them, JAX selects between the old and the new state at every
step, which copies all of it. If a branch's condition differs, JAX runs both sides for everybody.
"""

import jax
from jaxtyping import Array


@jax.custom_batching.custom_vmap
def largest(number: Array) -> Array:
    """`number` itself, or under `vmap` the largest of the batch, which is then not batched."""
    return number


@largest.def_vmap
def _over_the_batch(size: int, batched: list[bool], number: Array) -> tuple[Array, bool]:
    return largest(number.max(0) if batched[0] else number), False
