"""A check for a known fault of XLA, for installs that bypass our bounds on JAX."""

import functools

import jax
import numpy as np
from jaxtyping import Array

from fedjax_value.core.checks import InputError


def check_compiler() -> None:
    """Refuse a CPU backend whose compiler gets an update in place wrong."""
    if jax.default_backend() == "cpu" and _miscompiles():
        raise InputError(
            f"JAX {jax.__version__} miscompiles updates such as x.at[1].set(x[1, ::-1]) on a CPU, "
            "which gives wrong values: run pip install . in the checkout, which picks a release "
            "without this fault"
        )


@functools.cache
def _miscompiles() -> bool:
    """JAX 0.11.1 to 0.12.1 overwrite the row while they still read it."""
    x = np.arange(8, dtype=np.int32)
    # Compiled ahead of time, so that it runs even while the caller is being traced.
    found = jax.jit(_reverse_odd_rows).lower(x).compile()(x)
    return np.asarray(found).tolist() != [[0, 1, 2, 3], [7, 6, 5, 4]]


def _reverse_odd_rows(x: Array) -> Array:
    rows = x.reshape(-1, 4)
    return rows.at[1::2].set(rows[1::2, ::-1])
