"""What every estimator does last."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.client_value.games import BaseGame, MixtureGame
from fedjax_value.core.checks import InputError, ValuationWarning, is_concrete
from fedjax_value.core.round import Estimate

FLAT = (
    "no coalition that was tried changed the metric: the updates may be zero, or the validation "
    "set too small for accuracy to move; try more validation rows or metric=fv.negative_loss"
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
    """Zero the excluded players, and outside `jit` warn if every value is 0."""
    estimate = _assembled(game.active, values, stderr, evaluations, info or {})
    if is_concrete(estimate) and not np.asarray(estimate.values).any():
        cause = "every client is excluded" if np.all(estimate.excluded) else if_zero
        warnings.warn(f"every value is 0; {cause}", ValuationWarning, stacklevel=3)
    return estimate


def require_mixture(game: BaseGame, method: str, otherwise: str) -> MixtureGame:
    """Refuse a plain `Game`, which has neither outputs nor updates."""
    if not isinstance(game, MixtureGame):
        raise InputError(
            f"{method} needs the clients' updates, which a plain Game lacks: "
            f"pass a RoundGame or an OutputGame, or {otherwise}"
        )
    return game


@jax.jit
def _assembled(active: Array, values: Any, stderr: Any, evaluations: Any, info: Any) -> Estimate:
    values, stderr = (jnp.where(active, array, 0.0).astype(float) for array in (values, stderr))
    return Estimate(values, stderr, ~active, jnp.asarray(evaluations, int), info)
