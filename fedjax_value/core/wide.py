"""Products of matrices whose rows are as long as a model, a block of columns at a time.

Stacking, scaling or packing such a matrix whole would copy gigabytes. An operand is a list of
matrices or vectors, which stands for their `vstack`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fedjax_value.core.trees import PyTree, matmul, ratio, rows

_BLOCK = 2**22  # Numbers.


def products(left: Sequence[Array], right: Sequence[Array], scale: Any = None) -> Array:
    """Each row of `left` dotted with each row of `right`, both first divided by `scale`."""

    def add(total: Any, start: Any, width: int) -> Array:
        a, b = (_columns(operand, start, width) for operand in (left, right))
        a, b = (a, b) if scale is None else (ratio(a, scale), ratio(b, scale))
        return total + matmul(a, b.T)

    zeros = jnp.zeros_like(jax.eval_shape(lambda: add(0, 0, 0)))
    return _fold(add, zeros, max(zeros.shape), left[0].shape[-1])


def gram(stack: PyTree, scale: Any = None) -> Float[Array, "n n"]:
    """The dot product of every pair of a stack's members, each divided by `scale`."""
    return jnp.asarray(sum(products([matrix], [matrix], scale) for matrix in rows(stack)))


def combined(recipe: Array, operand: Sequence[Array]) -> Array:
    """`recipe @ operand`. If that is shaped like `operand[0]`, it can take its place in memory."""
    first, *others = operand
    length, dtype = first.shape[-1], jnp.result_type(recipe, *operand)
    in_place = first.shape == (len(recipe), length)

    def write(result: Array, start: Any, width: int) -> Array:
        block = _columns([result if in_place else first, *others], start, width)
        return jax.lax.dynamic_update_slice_in_dim(result, matmul(recipe, block), start, 1)

    result = first.astype(dtype) if in_place else jnp.zeros((len(recipe), length), dtype)
    return _fold(write, result, max(recipe.shape), length)


def _fold(
    step: Callable[[Array, Any, int], Array], carry: Array, height: int, length: int
) -> Array:
    width = max(min(length, _BLOCK // height), 1)
    count, rest = divmod(length, width)
    if count:
        carry = jax.lax.fori_loop(0, count, lambda i, c: step(c, i * width, width), carry)
    return step(carry, count * width, rest) if rest else carry


def _columns(operand: Sequence[Array], start: Any, width: int) -> Array:
    return jnp.vstack([jax.lax.dynamic_slice_in_dim(part, start, width, -1) for part in operand])
