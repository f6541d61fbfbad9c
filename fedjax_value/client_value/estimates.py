"""What all the estimators share: how they are launched, and what they do last."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.core.checks import ValuationWarning, is_concrete
from fedjax_value.core.round import Estimate
from fedjax_value.games.base import BaseGame, require
from fedjax_value.games.mixture import MixtureGame

T = TypeVar("T")

FLAT = (
    "no coalition that was tried changed the metric: the updates may be zero, or the validation "
    "set too small for accuracy to move; try more validation rows or metric=fv.negative_loss"
)
NOT_FINITE = (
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
    if_zero: str = FLAT,
) -> Estimate:
    """Zero the excluded players, and outside `jit` warn if every value is 0, or one is NaN."""
    return warned(assembled(game.active, values, stderr, evaluations, info or {}), if_zero, 4)


def warned(estimate: Estimate, if_zero: str = FLAT, stacklevel: int = 3) -> Estimate:
    """The second half of `finish`, for an estimate that was `assembled` under `jit`."""
    if not is_concrete(estimate):
        return estimate
    if not np.isfinite(np.asarray(estimate.values)).all():
        warnings.warn(NOT_FINITE, ValuationWarning, stacklevel=stacklevel)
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


@jax.jit
def assembled(active: Array, values: Any, stderr: Any, evaluations: Any, info: Any) -> Estimate:
    """The first half of `finish`."""
    values, stderr = (jnp.where(active, array, 0.0).astype(float) for array in (values, stderr))
    return Estimate(values, stderr, ~active, jnp.asarray(evaluations, int), info)
