"""What an estimator may ask of a game, and the game that has only values, with its cache.

JAX compiles a function anew for each length of batch, so every batch is padded here.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from fedjax_value.core import trees
from fedjax_value.core.batching import power_of_two
from fedjax_value.core.checks import InputError, check_count, is_concrete
from fedjax_value.core.records import STATIC, assign, pytree
from fedjax_value.core.trees import PyTree

# What a game may give besides its values, and how to get one that does.
_LACKS = {
    "outputs": "the clients' updates, which a plain Game lacks: pass a RoundGame or an OutputGame",
    "gram": "the updates' dot products: pass gram= to OutputGame, or use a RoundGame",
    "gradients": "the model's gradients: pass a RoundGame",
    "linear": "a server that adds the mean update, not one with an optimiser: use the surrogate",
}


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


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Extremes:
    """Results at the ends of the coalition lattice: nobody, everybody, each alone, all but each.

    Each is a value v(S), or a pair of that and the model's outputs. A part not asked for is None.
    """

    empty: Any
    full: Any
    solo: Any
    rest: Any


@functools.partial(jax.jit, static_argnums=(1, 2))
def split_extremes(results: PyTree, solo: bool, rest: bool) -> Extremes:
    """Name the parts of a stack that is in the order of `extreme_masks`."""
    middle = solo * trees.length(results) // (solo + rest)
    return Extremes(
        trees.take(results, 0) if solo else None,
        trees.take(results, middle) if rest else None,
        trees.take(results, slice(1, middle)) if solo else None,
        trees.take(results, slice(middle + 1, None)) if rest else None,
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def extreme_masks(active: Array, solo: bool, rest: bool) -> tuple[Array, Array]:
    """Nobody and each alone, then everybody and all but each; and which of those are needed."""
    alone = jnp.eye(len(active) + 1, len(active), -1, dtype=bool)
    masks = [alone] * solo + [~alone] * rest
    return jnp.concatenate(masks) & active, jnp.tile(jnp.append(True, active), len(masks))


class BaseGame(abc.ABC):
    """What an estimator may ask of any game."""

    @property
    def gives(self) -> frozenset[str]:
        """Which of "outputs", "gram" and "gradients" it has besides its values.

        With "linear", a coalition's model is the global one plus a weighted sum of the updates.
        """
        return frozenset()

    @property
    def fuses(self) -> bool:
        """Whether an estimator should compile all its work on this game as one program."""
        return False

    @property
    @abc.abstractmethod
    def active(self) -> Bool[Array, " n"]:
        """The players who count. The others are excluded, and join no coalition."""

    @abc.abstractmethod
    def evaluate(self, masks: Array, needed: Array | None = None) -> Float[Array, " c"]:
        """v of each coalition. Those that are not `needed` may be skipped, and give anything."""

    def __call__(self, masks: Any) -> Float[Array, " c"]:
        """v of each row of `masks`, bool[c, n], in one batched pass."""
        masks = jnp.asarray(masks, bool)
        if masks.ndim != 2 or masks.shape[1] != len(self.active):
            raise InputError(
                f"masks must have shape (coalitions, {len(self.active)}), not {masks.shape}"
            )
        return self.evaluate(masks)

    def centred(self) -> "BaseGame":
        """The same game less a constant, where that keeps digits that float32 would lose."""
        return self

    def ends(self) -> tuple[float, float]:
        """v(∅) and v(N), whose difference the Shapley values share out. Not under `jit`."""
        empty, full = self(np.arange(2)[:, None] > np.zeros(len(self.active))).tolist()
        return empty, full

    def extremes(self, *, solo: bool = True, rest: bool = True) -> Extremes:
        """v(∅) and each v({i}) if `solo`; v(N) and each v(N∖i) if `rest`."""
        values = self.evaluate(*extreme_masks(self.active, solo, rest))
        return split_extremes(values, solo, rest)


def require(gives: Collection[str], method: str, *needs: str) -> None:
    """Refuse a game that `gives` less than the method needs."""
    for need in needs:
        if need not in gives:
            raise InputError(f"{method} needs {_LACKS[need]}")


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Game(BaseGame):
    """Any cooperative game.

    Attributes:
        fn: Maps coalitions, bool[c, n], to their values, float[c].
        num_players: n.
        host: True if `fn` is not JAX code. It is then given NumPy arrays, also under `jit`.
    """

    fn: Callable[[Any], Any] = dataclasses.field(metadata=STATIC)
    num_players: int = dataclasses.field(metadata=STATIC)
    host: bool = dataclasses.field(default=False, metadata=STATIC, kw_only=True)

    def __post_init__(self) -> None:
        assign(self, num_players=check_count("num_players", self.num_players))

    @property
    def active(self) -> Bool[Array, " n"]:
        return jnp.ones(self.num_players, bool)

    def evaluate(self, masks: Array, needed: Array | None = None) -> Float[Array, " c"]:
        if self.host:
            return on_host(self._checked, masks, needed, lambda: jnp.zeros(1))
        if needed is None or not is_concrete(masks, needed):
            return trees.widen(self._checked(masks))
        wanted, slots = wanted_rows(len(masks), needed)
        return trees.widen(self._checked(masks[padded(wanted, len(masks))]))[slots]

    def centred(self) -> BaseGame:
        if not self.host:
            return self
        first: list[float] = []

        def value(masks: np.ndarray) -> np.ndarray:
            values = np.asarray(self.fn(masks), float)
            if not first and values.size:
                first.append(np.round(np.nan_to_num(values.flat[0], posinf=0, neginf=0), -2))
            return values - sum(first)

        return Game(value, self.num_players, host=True)

    def _checked(self, masks: Any) -> Any:
        values = self.fn(masks)
        if np.shape(values) != (len(masks),):
            raise InputError(
                f"a game's fn must give one value a coalition, shape {(len(masks),)}, "
                f"not shape {np.shape(values)}"
            )
        return np.asarray(values, jnp.result_type(float)) if self.host else values
