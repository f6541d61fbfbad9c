"""What the estimators share: how they are launched, their random draws, and what they do last.

A draw depends on a player's rank among the active players, and not on how many are excluded. So
under one key, the others get exactly what they would have got without an excluded player.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from fedjax_value.core import trees
from fedjax_value.core.checks import ValuationWarning, is_concrete
from fedjax_value.core.round import Estimate
from fedjax_value.games.base import BaseGame, require
from fedjax_value.games.mixture import MixtureGame

T = TypeVar("T")

_FLAT = (
    "no coalition that was tried changed the metric: the updates may be zero, or the validation "
    "set too small for accuracy to move; try more validation rows or metric=fv.negative_loss"
)
_NOT_FINITE = (
    "some values are not finite, since some coalition's score is not: the model before the round "
    "gives NaN, as with a negative variance, or a client's update makes the metric overflow"
)


def finish(
    game: BaseGame,
    values: Any,
    evaluations: Any,
    *,
    stderr: Any = 0.0,
    info: dict[str, Any] | None = None,
    if_zero: str = _FLAT,
) -> Estimate:
    """The estimate, `assembled` and `warned` of."""
    return warned(assembled(game.active, values, stderr, evaluations, info or {}), if_zero, 4)


@jax.jit
def assembled(active: Array, values: Any, stderr: Any, evaluations: Any, info: Any) -> Estimate:
    """An estimate in which the excluded players have 0."""
    values, stderr = (jnp.where(active, array, 0.0).astype(float) for array in (values, stderr))
    return Estimate(values, stderr, ~active, jnp.asarray(evaluations, int), info)


def warned(estimate: Estimate, if_zero: str = _FLAT, stacklevel: int = 3) -> Estimate:
    """Outside `jit`, warn if every value is 0, or one is not finite."""
    if not is_concrete(estimate):
        return estimate
    if not np.isfinite(np.asarray(estimate.values)).all():
        warnings.warn(_NOT_FINITE, ValuationWarning, stacklevel=stacklevel)
    elif not np.asarray(estimate.values).any():
        cause = "every client is excluded" if np.all(estimate.excluded) else if_zero
        warnings.warn(f"every value is 0; {cause}", ValuationWarning, stacklevel=stacklevel)
    return estimate


def fused(fn: Callable[..., T], game: BaseGame, *arguments: Any, **static: Any) -> T:
    """`fn(game, ...)`, in one launch if that suits the game. Keywords must be hashable."""
    return (_compiled(fn, tuple(static)) if game.fuses else fn)(game, *arguments, **static)


@functools.cache
def _compiled(fn: Callable[..., T], static: tuple[str, ...]) -> Callable[..., T]:
    return jax.jit(fn, static_argnames=static)


def require_mixture(game: BaseGame, method: str, *needs: str) -> MixtureGame:
    """Refuse a game that lacks outputs, or something else that the method needs."""
    require(game.gives, method, "outputs", *needs)
    return cast(MixtureGame, game)


@functools.partial(jax.jit, static_argnums=2)
def arrivals(
    key: Array, active: Bool[Array, " n"], count: int, *, guided: bool = False
) -> Int[Array, "count n"]:
    """Each player's place, from 0, in `count` uniform permutations. The excluded come last.

    With `guided`, the active players take turns to lead.
    """
    ranks = jnp.cumsum(active) - 1
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, ranks)
    tickets = jax.vmap(lambda key: jax.random.uniform(key, (count,)), out_axes=1)(keys)
    first = guided & (ranks == jnp.arange(count)[:, None] % jnp.maximum(active.sum(), 1))
    return jnp.argsort(jnp.argsort(jnp.where(active, tickets - first, 2), axis=1), axis=1)


@functools.partial(jax.jit, static_argnums=2)
def kernel_coalitions(key: Array, active: Bool[Array, " n"], count: int) -> Bool[Array, "count n"]:
    """Coalitions of 2 to m − 2 players, drawn by the Shapley kernel. Empty ones if m < 4."""
    size_key, order_key = jax.random.split(key)
    sizes, players = jnp.arange(len(active)), active.sum()
    mass = jnp.cumsum(trees.ratio((sizes >= 2) & (sizes <= players - 2), sizes * (players - sizes)))
    drawn = jnp.searchsorted(mass, mass[-1] * (1 - jax.random.uniform(size_key, (count,))))
    return arrivals(order_key, active, count) < drawn[:, None]


@jax.jit
def first_occurrences(masks: Bool[Array, "c n"]) -> Int[Array, " c"]:
    """For each row, the index of the first row that equals it."""
    padded = jnp.pad(masks, ((0, 0), (0, -masks.shape[1] % 32))).reshape(len(masks), -1, 32)
    words = (padded.astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32)).sum(-1)
    order = jnp.lexsort(words.T)  # Stable, so the first of equal rows stays first.
    fresh = jnp.append(True, (words[order[1:]] != words[order[:-1]]).any(1))
    starts = jax.lax.cummax(jnp.where(fresh, jnp.arange(len(masks)), 0))
    return jnp.zeros_like(order).at[order].set(order[starts])


def student(freedom: Any) -> Any:
    """The factor on a standard error that makes ±1.96 of it Student's 95% interval. In NumPy."""
    from scipy.special import stdtrit  # A dependency of JAX, which is slow to import.

    return stdtrit(freedom, 0.975) / 1.96


def widened(variance: Array, freedom: Any) -> Float[Array, " n"]:
    """The standard error times `student`, also under `jit`. Infinite for one draw."""
    grid = np.append(np.arange(1, 31), [60, 120, 1000])
    factor = jnp.interp(jnp.asarray(freedom, float), grid, student(grid))
    return jnp.where(freedom > 0, factor * jnp.sqrt(variance), jnp.inf)


@jax.jit
def plain_mean(samples: Float[Array, "draws n"]) -> tuple[Array, Array]:
    """The mean of independent draws, and its standard error."""
    freedom = len(samples) - 1
    return samples.mean(0), widened(samples.var(0) / max(freedom, 1), jnp.array(freedom))
