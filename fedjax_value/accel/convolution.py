"""Forms of convolution and max pooling that XLA runs well on a CPU, in a loop and under `grad`.

Patches and spectra are built from slices and products alone, so JAX differentiates them in every
mode. In them, arrays are laid out as (*space, batch, channels), which keeps long rows contiguous.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# The transforms are thin products, at about half the rate of the direct form's. Below this share
# of its arithmetic, the Fourier form is the faster.
_WORTHWHILE = 0.45
# Patches take a slice for each tap along an axis, which is slow to compile and to copy. Beyond so
# many taps the native form wins, and sooner if there are few pairs of channels to share a copy.
_LONGEST, _LONGEST_THIN, _MANY_CHANNELS = 128, 32, 64
_COLOURS = 3
# The window is unrolled, so larger ones would cost more to compile than they save.
_LARGEST_WINDOW = 16


class Forms(NamedTuple):
    """Which of them are allowed."""

    patches: bool
    fourier: bool
    pooling: bool
    rows: bool


def convolution_form(x: Any, kernel: Any, params: dict[str, Any], forms: Forms) -> Callable | None:
    """The fastest of the allowed forms for these shapes, or None to keep the native one."""
    if params["batch_group_count"] != 1 or not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    if 0 in x.shape + kernel.shape or x.dtype != kernel.dtype:
        return None
    x_order, kernel_order, _ = params["dimension_numbers"]
    batch, _, *space = (x.shape[axis] for axis in x_order)
    outputs, inputs, *window = (kernel.shape[axis] for axis in kernel_order)
    padded = zip(space, params["lhs_dilation"], params["padding"], strict=True)
    space = [(size - 1) * spread + 1 + low + high for size, spread, (low, high) in padded]
    spans = zip(space, window, params["rhs_dilation"], strict=True)
    if any(size < (taps - 1) * gap + 1 for size, taps, gap in spans):
        return None
    gaps = {*params["window_strides"], *params["rhs_dilation"], params["feature_group_count"]}
    fourier = forms.fourier and gaps == {1} and x.dtype == jnp.float32
    if fourier and _fourier_pays(space, window, batch, inputs, outputs):
        return by_spectrum
    dense = {*params["lhs_dilation"], *params["rhs_dilation"], params["feature_group_count"]} == {1}
    if forms.rows and dense and inputs == _COLOURS and len(window) == 2:
        return by_rows
    longest = _LONGEST if inputs * outputs >= _MANY_CHANNELS else _LONGEST_THIN
    return by_patches if forms.patches and max(window, default=0) <= longest else None


def by_patches(x: Array, kernel: Array, **params: Any) -> Array:
    """Gather every window into a row, and multiply by the kernel."""
    x, kernel = _arranged(x, kernel, params)
    groups = params["feature_group_count"]
    x = x.reshape(*x.shape[:-1], groups, -1)
    # Gathering the last axis first leaves a row in the kernel's order, and copies the least.
    for axis in reversed(range(kernel.ndim - 2)):
        taps, gap = kernel.shape[axis], params["rhs_dilation"][axis]
        span, stride = x.shape[axis] - (taps - 1) * gap, params["window_strides"][axis]
        x = jnp.concatenate(
            [jax.lax.slice_in_dim(x, i * gap, i * gap + span, stride, axis) for i in range(taps)],
            axis=-1,
        )
    places, width = x.shape[:-2], x.shape[-1]
    if groups == 1:
        y = x.reshape(-1, width) @ kernel.reshape(width, -1)
    else:
        x, kernel = x.reshape(-1, groups, width), kernel.reshape(width, groups, -1)
        y = jnp.einsum("ngk,kgo->ngo", x, kernel)
    return _restored(y.reshape(*places, -1), params)


def by_rows(x: Array, kernel: Array, **params: Any) -> Array:
    """The native form, on one channel that holds each row's colours side by side.

    XLA's kernel can be several times slower on three channels than on one or four.
    """
    x_order, kernel_order, out_order = params["dimension_numbers"]
    x = x.transpose(x_order[0], *x_order[2:], x_order[1])
    kernel = kernel.transpose(*kernel_order[2:], kernel_order[1], kernel_order[0])
    (down, across), (above, beside) = params["window_strides"], params["padding"]
    y = jax.lax.conv_general_dilated(
        x.reshape(*x.shape[:2], -1, 1),
        kernel.reshape(len(kernel), -1, 1, kernel.shape[-1]),
        (down, across * _COLOURS),
        (above, (beside[0] * _COLOURS, beside[1] * _COLOURS)),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=params["precision"],
        preferred_element_type=params["preferred_element_type"],
    )
    return y.transpose(np.argsort([out_order[0], *out_order[2:], out_order[1]]).tolist())


def by_spectrum(x: Array, kernel: Array, **params: Any) -> Array:
    """Multiply in the Fourier domain, where a large window costs no more than a small one.

    On small feature maps the transforms are small dense matrices, and each frequency needs one
    (batch × inputs) by (inputs × outputs) product. DuoShapley's second convolution, 5×5 on 12×12,
    takes a quarter of the direct form's arithmetic in this way, at the same float32 accuracy.
    """
    return _restored(correlate(*_arranged(x, kernel, params)), params)


def _arranged(
    x: Array, kernel: Array, params: dict[str, Any]
) -> tuple[Float[Array, "*space batch inputs"], Float[Array, "*window inputs outputs"]]:
    x_order, kernel_order, _ = params["dimension_numbers"]
    x = x.transpose(_space_first(x_order))
    edges = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(low, high, spread - 1) for (low, high), spread in edges]
    if any(map(any, padding)):
        x = jax.lax.pad(x, jnp.zeros((), x.dtype), [*padding, (0, 0, 0), (0, 0, 0)])
    x_type = params["preferred_element_type"] or x.dtype
    kernel = kernel.transpose(*kernel_order[2:], kernel_order[1], kernel_order[0])
    return x.astype(x_type), kernel.astype(x_type)


def _restored(y: Float[Array, "*space batch outputs"], params: dict[str, Any]) -> Array:
    return y.transpose(np.argsort(_space_first(params["dimension_numbers"].out_spec)).tolist())


def _space_first(order: Sequence[int]) -> tuple[int, ...]:
    return *order[2:], *order[:2]


def _fourier_pays(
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
        sums: Any = abs(x).sum(-1, keepdims=True)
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
    """The transforms of the input (two), the kernel, and the output (two), as real matrices.

    The first axis uses the frequencies (k + ½)/H. Those pair off exactly under conjugation, so H
    real numbers become H/2 complex ones with no special case. They wrap around with a change of
    sign, but an unpadded convolution keeps no output that wraps. A complex product takes three real
    ones, whose sums are folded into the neighbouring matrices.
    """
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


def pooling_form(x: Any, params: dict[str, Any]) -> Callable | None:
    """`by_slices` for small windows that tile the input, and otherwise None."""
    window = params["window_dimensions"]
    tiles = (
        window == params["window_strides"]
        and not any(map(any, params["padding"]))
        and set(params["base_dilation"] + params["window_dilation"]) == {1}
    )
    small = 1 < math.prod(window) <= _LARGEST_WINDOW
    return by_slices if tiles and small and x.dtype.kind == "f" else None


def by_slices(x: Array, *, window_dimensions: tuple[int, ...], **_: Any) -> Array:
    """Max pooling whose stride is its window."""
    counts = [size // width for size, width in zip(x.shape, window_dimensions, strict=True)]
    pairs = list(zip(counts, window_dimensions, strict=True))
    x = x[tuple(slice(count * width) for count, width in pairs)]
    return _largest(x.reshape([size for pair in pairs for size in pair]))


def _members(tiles: Array) -> list[Array]:
    """For each place in the window, that element of every tile. Odd axes run within a tile."""
    places = itertools.product(*map(range, tiles.shape[1::2]))
    return [tiles[tuple(i for at in place for i in (slice(None), at))] for place in places]


@jax.custom_jvp
def _largest(tiles: Array) -> Array:
    return functools.reduce(jnp.maximum, _members(tiles))


@_largest.defjvp
def _largest_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Follow the first of the largest elements, as `reduce_window` does on a tie."""
    (tiles,), (tangent,) = primals, tangents
    largest, members = _largest(tiles), _members(tiles)
    winner = jnp.full(largest.shape, len(members) - 1, jnp.int8)
    for place in reversed(range(len(members) - 1)):
        winner = jnp.where(members[place] == largest, jnp.int8(place), winner)
    within = tuple(range(1, tiles.ndim, 2))
    shape = [size if axis in within else 1 for axis, size in enumerate(tiles.shape)]
    places = np.arange(len(members), dtype=np.int8).reshape(shape)
    return largest, jnp.where(jnp.expand_dims(winner, within) == places, tangent, 0).sum(within)
