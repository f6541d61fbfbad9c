"""Forms of a convolution that XLA runs well on a CPU, in a loop and under `grad`.

Patches and spectra are built from slices and products alone, so JAX differentiates them in every
mode. In them, arrays are laid out as (*space, batch, channels), which keeps long rows contiguous.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fedjax_value.accel import spectral

# Patches take a slice for each tap along an axis, which is slow to compile and to copy. Beyond so
# many taps the native form wins, and sooner if there are few pairs of channels to share a copy.
_LONGEST, _LONGEST_THIN, _MANY_CHANNELS = 128, 32, 64
_COLOURS = 3


def choose(
    x: Any, kernel: Any, params: dict[str, Any], *, patches: bool, fourier: bool, rows: bool = False
) -> Callable | None:
    """The fastest of the allowed forms for these shapes, or None to keep the native one."""
    if params["batch_group_count"] != 1 or not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    if 0 in x.shape + kernel.shape or x.dtype != kernel.dtype:
        return None
    x_order, kernel_order, _ = params["dimension_numbers"]
    batch, _, *space = (x.shape[axis] for axis in x_order)
    outputs, inputs, *window = (kernel.shape[axis] for axis in kernel_order)
    space = [
        (size - 1) * spread + 1 + low + high
        for size, spread, (low, high) in zip(
            space, params["lhs_dilation"], params["padding"], strict=True
        )
    ]
    if any(
        s < (w - 1) * d + 1 for s, w, d in zip(space, window, params["rhs_dilation"], strict=True)
    ):
        return None
    gaps = {*params["window_strides"], *params["rhs_dilation"], params["feature_group_count"]}
    fourier = fourier and gaps == {1} and x.dtype == jnp.float32
    if fourier and spectral.pays(space, window, batch, inputs, outputs):
        return by_spectrum
    dense = {*params["lhs_dilation"], *params["rhs_dilation"], params["feature_group_count"]} == {1}
    if rows and dense and inputs == _COLOURS and len(window) == 2:
        return by_rows
    longest = _LONGEST if inputs * outputs >= _MANY_CHANNELS else _LONGEST_THIN
    return by_patches if patches and max(window, default=0) <= longest else None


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
        y = jnp.einsum(
            "ngk,kgo->ngo", x.reshape(-1, groups, width), kernel.reshape(width, groups, -1)
        )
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
    """Multiply in the Fourier domain, where a large window costs no more than a small one."""
    return _restored(spectral.correlate(*_arranged(x, kernel, params)), params)


def _arranged(
    x: Array, kernel: Array, params: dict[str, Any]
) -> tuple[Float[Array, "*space batch inputs"], Float[Array, "*window inputs outputs"]]:
    x_order, kernel_order, _ = params["dimension_numbers"]
    x = x.transpose(_space_first(x_order))
    padding = [
        (low, high, spread - 1)
        for (low, high), spread in zip(params["padding"], params["lhs_dilation"], strict=True)
    ]
    if any(map(any, padding)):
        x = jax.lax.pad(x, jnp.zeros((), x.dtype), [*padding, (0, 0, 0), (0, 0, 0)])
    x_type = params["preferred_element_type"] or x.dtype
    kernel = kernel.transpose(*kernel_order[2:], kernel_order[1], kernel_order[0])
    return x.astype(x_type), kernel.astype(x_type)


def _restored(y: Float[Array, "*space batch outputs"], params: dict[str, Any]) -> Array:
    return y.transpose(np.argsort(_space_first(params["dimension_numbers"].out_spec)).tolist())


def _space_first(order: Sequence[int]) -> tuple[int, ...]:
    return *order[2:], *order[:2]
