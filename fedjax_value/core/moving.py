"""Join large arrays for JAX without holding them twice."""

import ctypes
import math
import platform

import jax
import numpy as np

_ALIGNMENT = 64  # XLA's, in bytes.
_RELEASED_AT_ONCE = 2**27


def moved(parts: list[np.ndarray]) -> np.ndarray:
    """Their concatenation, which JAX on a CPU takes over without a copy. `parts` is emptied."""
    dtype = np.result_type(*{part.dtype for part in parts})
    if dtype.kind in "OSU":  # JAX takes none of these, and the caller says so.
        return np.concatenate(parts)
    dtype, end = np.dtype(jax.dtypes.canonicalize_dtype(dtype)), sum(map(len, parts))
    shape = end, *parts[0].shape[1:]
    raw = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    whole, kept = np.ndarray(shape, dtype, raw, -raw.ctypes.data % _ALIGNMENT), end
    while parts:
        end -= len(part := parts.pop())
        whole[end : end + len(part)] = part
        if whole[end:kept].nbytes > _RELEASED_AT_ONCE and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # It would keep the parts' memory to itself.
            kept = end
    return whole
