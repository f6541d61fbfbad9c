"""Calls from the host to a game's function: on the needed rows only, and in a few lengths.

JAX compiles a function anew for each length of batch, so every batch is padded here.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.batching import power_of_two
from fedjax_value.core.checks import is_concrete


class Cache:
    """Remembers `fn(rows, needed)` by row, in up to `room` bytes, and counts `evaluations`."""

    def __init__(self, fn: Callable[[Array, Array], Any], room: float = math.inf) -> None:
        self.fn, self.room, self.evaluations = fn, room, 0
        self._known: dict[bytes, np.ndarray] = {}
        self._offered: dict[bytes, np.ndarray] = {}

    def offer(self, rows: np.ndarray, results: np.ndarray) -> None:
        """Results that were found in advance. Each is counted if and when it is asked for."""
        self._offered = {row.tobytes(): found for row, found in zip(rows, results, strict=True)}

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        names = [row.tobytes() for row in rows]
        for name in names:
            if name in self._offered and name not in self._known:
                self._known[name], self.evaluations = self._offered[name], self.evaluations + 1
        fresh = {name: row for row, name in enumerate(names) if name not in self._known}
        new = {}
        if fresh:
            # Padding that is not `needed` is skipped, so the lengths may be powers of 8.
            length = 8 ** max(math.ceil((len(rows) - 1).bit_length() / 3), 1)
            batch = rows[np.resize([*fresh.values()], length)], np.arange(length) < len(fresh)
            found = np.asarray(self.fn(*jax.device_put(batch)))[: len(fresh)].copy()
            new = dict(zip(fresh, found, strict=True))
            self.evaluations, self.room = self.evaluations + len(new), self.room - found.nbytes
            self._known |= new if self.room > 0 else {}
        return np.array([new[name] if name in new else self._known[name] for name in names])


def wanted_rows(count: int, needed: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rows to evaluate, which are never none, and where each of all rows stands among them."""
    wanted = np.arange(count) if needed is None else np.flatnonzero(np.asarray(needed))
    wanted = wanted if len(wanted) else np.zeros(1, int)
    return wanted, np.minimum(np.searchsorted(wanted, np.arange(count)), len(wanted) - 1)


def padded(rows: np.ndarray, most: int) -> np.ndarray:
    """Row numbers, repeated up to a power of two or to `most`."""
    return np.resize(rows, min(power_of_two(len(rows)), most))


def on_host(fn: Callable, rows: Array, needed: Array | None, example: Callable[[], Any]) -> Any:
    """Call NumPy code on the needed rows: directly, or under `jit` by a callback."""

    def call(rows: Any, needed: Any) -> Any:
        wanted, slots = wanted_rows(len(rows), needed)
        results = trees.to_numpy(fn(np.asarray(rows)[wanted]))
        return jax.tree.map(lambda leaf: leaf[slots].astype(jnp.result_type(leaf)), results)

    if is_concrete(rows, needed):
        return trees.as_arrays(call(rows, needed))
    with jax.ensure_compile_time_eval():
        sample = trees.to_numpy(example())
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((len(rows), *leaf.shape[1:]), jnp.result_type(leaf)),
        sample,
    )
    return jax.pure_callback(call, shapes, rows, needed, vmap_method="sequential")
