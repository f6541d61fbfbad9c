"""A two-dimensional convolution through the discrete Fourier transform.

On small feature maps the transforms are small dense matrices, and each frequency needs one
(batch × inputs) by (inputs × outputs) product. DuoShapley's second convolution, 5×5 on 12×12,
takes a quarter of the direct form's arithmetic in this way, at the same float32 accuracy.

The first axis uses the frequencies (k + ½)/H. Those pair off exactly under conjugation, so H real
numbers become H/2 complex ones with no special case. They wrap around with a change of sign, but
an unpadded convolution keeps no output that wraps. A complex product takes three real ones, whose
sums are folded into the neighbouring matrices.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# The transforms are thin products, at about half the rate of the direct form's. Below this share
# of its arithmetic, the Fourier form is the faster.
_WORTHWHILE = 0.45


def pays(
    space: Sequence[int], window: Sequence[int], batch: int, inputs: int, outputs: int
) -> bool:
    """Whether `correlate` beats the direct form on these shapes."""
    if len(space) != 2:
        return False
    height, width = space[0] + space[0] % 2, space[1]
    rows, columns = space[0] - window[0] + 1, width - window[1] + 1
    taps, products = window[0] * window[1], 3 * width * height // 2
    direct = rows * columns * taps * inputs * outputs
    forward = inputs * (height * height * width + products * 2 * width)
    inverse = outputs * (products * 2 * columns + rows * height * columns)
    middle = products * inputs * outputs * (1 + taps / batch)
    return forward + middle + inverse < _WORTHWHILE * direct


def correlate(
    x: Float[Array, "h w batch inputs"], kernel: Float[Array, "kh kw inputs outputs"]
) -> Float[Array, "oh ow batch outputs"]:
    """An unpadded convolution of stride 1, in `lax.conv`'s sense: the kernel is not flipped.

    An output whose every term is 0, as on a black ground, is exactly 0. The transforms would leave
    rounding noise there, which switches a ReLU on.
    """
    return _exact_zeros(_through_spectra(x, kernel), x, kernel)


@jax.custom_jvp
def _exact_zeros(y: Array, x: Array, kernel: Array) -> Array:
    """`y`, with 0 where no term has two factors that are not, and with `y`'s own derivative."""

    def dense() -> Array:
        sums = abs(x).sum(-1, keepdims=True)
        for axis in (0, 1):
            taps, count = range(kernel.shape[axis]), y.shape[axis]
            sums = sum(jax.lax.slice_in_dim(sums, i, i + count, axis=axis) for i in taps)
        return jnp.where(sums == 0, 0, y)

    def sparse() -> Array:
        terms = _through_spectra((x != 0).astype(x.dtype), (kernel != 0).astype(x.dtype))
        return jnp.where(terms < 0.5, 0, y)

    return jax.lax.cond(kernel.all(), dense, sparse)


_exact_zeros.defjvp(lambda primals, tangents: (_exact_zeros(*primals), tangents[0]))


def _through_spectra(x: Array, kernel: Array) -> Array:
    height, width, batch, inputs = x.shape
    down, across, of_kernel, back_across, back_up = _matrices(height, width, *kernel.shape[:2])
    half, products = len(down) // 2, len(of_kernel)
    x = _each(across, (down @ x.reshape(height, -1)).reshape(half, 2 * width, -1))
    kernel = (of_kernel @ kernel.reshape(of_kernel.shape[1], -1)).reshape(products, inputs, -1)
    y = x.reshape(products, batch, inputs) @ kernel
    y = back_up @ _each(back_across, y.reshape(half, 3 * width, -1)).reshape(2 * half, -1)
    return y.reshape(len(back_up), len(back_across) // 2, batch, -1)


def _each(matrix: np.ndarray, stack: Array) -> Array:
    """`matrix @ member` for each member, as a batched product that transposes nothing."""
    matrices = jnp.broadcast_to(matrix, (len(stack), *matrix.shape))
    return jax.lax.batch_matmul(matrices, stack)


@functools.cache
def _matrices(height: int, width: int, rows: int, columns: int) -> list[Any]:
    """The transforms of the input (two), the kernel, and the output (two), as real matrices."""
    half = (height + 1) // 2
    first = np.exp(2j * np.pi * np.outer(np.arange(half) + 0.5, np.arange(height)) / (2 * half))
    second = np.exp(2j * np.pi * np.outer(np.arange(width), np.arange(width)) / width)

    def parts(z: Any) -> np.ndarray:
        return np.stack([z.real, z.imag], axis=1)

    # With x = a + ib and g = c + id, the products (a + b)c, a(d − c) and b(c + d) give
    # xg = (first − third) + i(first + second).
    of_x = np.array([[1, 1], [1, 0], [0, 1]])
    of_g = np.array([[1, 0], [-1, 1], [1, 1]])
    joined = np.array([1 + 1j, 1j, -1])

    down = parts(first).reshape(2 * half, height)
    across = (of_x @ parts(np.hstack([second, 1j * second]))).reshape(3 * width, 2 * width)
    taps = np.kron(first[:, :rows], second[:, :columns]).conj()
    of_kernel = (of_g @ parts(taps)).reshape(-1, rows * columns)
    back = np.kron(second[:, : width - columns + 1].conj().T, joined) / width
    back_across = np.vstack([back.real, back.imag])
    back_up = down[:, : height - rows + 1].T / half
    return [m.astype(np.float32) for m in (down, across, of_kernel, back_across, back_up)]
