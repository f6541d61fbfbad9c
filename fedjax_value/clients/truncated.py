"""Estimators that skip what looks negligible: TMC, GTG and TMR. They decide on the host."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fedjax_value.clients import estimates
from fedjax_value.clients.estimates import finish
from fedjax_value.clients.exact import all_coalitions, check_exact, from_table
from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, check_count, check_range, is_concrete
from fedjax_value.core.round import Estimate
from fedjax_value.games.base import BaseGame, Cache
from fedjax_value.training.methods import ESTIMATES_SHAPLEY, Option, declare

# The stopping rule of GTG's authors: after more than 30 permutations, each of the last 10 running
# means must be within a mean relative change of the latest.
_FEWEST, _WINDOW = 30, 10
# TMC walks this many permutations abreast, so that their evaluations form batches.
_ABREAST = 8

_AT_LEAST_0 = functools.partial(check_range, low=0)
_TOLERANCE = Option(
    "tolerance",
    float,
    0.001,
    "cut a permutation short this near the full coalition's score. 0 never does.",
    _AT_LEAST_0,
)
_ROUND_TOLERANCE = Option(
    "round_tolerance",
    float,
    0.01,
    "skip a round that moves the score by no more than this. 0 never does.",
    _AT_LEAST_0,
)
_SKIPS = f"{ESTIMATES_SHAPLEY} A round that barely changed the score counts as 0 for everybody."


@declare("tmc", options=(_TOLERANCE,))
def tmc_shapley(
    game: BaseGame,
    key: Array,
    *,
    tolerance: float = 0.001,
    convergence: float = 0.05,
    max_permutations: int | None = None,
) -> Estimate:
    """Truncated Monte Carlo (Ghorbani and Zou, 2019): uniform permutations, each cut short.

    Args:
        game: Any game. Real evaluations are cached.
        key: The source of the permutations.
        tolerance: Once a prefix is this near v(N), the later arrivals get 0. 0 turns that off.
            `stderr` does not cover the bias that it brings.
        convergence: The mean relative change of the values at which to stop.
        max_permutations: The cap. None is 1,000, or 8n if that is more.

    Returns:
        An estimate whose `info` has `permutations` and `converged`.
    """
    return _sample(game, key, False, tolerance, 0.0, convergence, max_permutations)


@declare("gtg", about=_SKIPS, options=(_TOLERANCE, _ROUND_TOLERANCE))
def gtg_shapley(
    game: BaseGame,
    key: Array,
    *,
    tolerance: float = 0.001,
    round_tolerance: float = 0.01,
    convergence: float = 0.05,
    max_permutations: int | None = None,
) -> Estimate:
    """GTG-Shapley (Liu et al., 2022): TMC in sweeps of n permutations, each client leading one.

    A round with |v(N) − v(∅)| ≤ `round_tolerance` scores 0; 0 turns that off. The other options
    are those of `tmc_shapley`. The cap is rounded down to whole sweeps, but is at least one.
    """
    return _sample(game, key, True, tolerance, round_tolerance, convergence, max_permutations)


@declare("tmr", about=_SKIPS, options=(_ROUND_TOLERANCE,), limit=check_exact)
def tmr_shapley(
    game: BaseGame, *, round_tolerance: float = 0.01, decay: float = 1.0, round_index: Any = 0
) -> Estimate:
    """One round of TMR (Wei et al., 2020): the exact values, times `decay ** round_index`.

    A round with |v(N) − v(∅)| ≤ `round_tolerance` scores 0, and takes only two evaluations.
    """
    check_exact(len(game.active))
    check_range("round_tolerance", round_tolerance, 0)
    check_range("decay", decay, 0, 1, open_low=True)
    game, (masks, needed) = game.centred(), all_coalitions(game.active)
    ends = game.evaluate(jnp.stack([masks[0], game.active]))
    scored = ~_near(ends[0], ends[1], round_tolerance)
    is_empty, is_full = ~masks.any(1), (masks == game.active).all(1)
    inner = needed & scored & ~is_empty & ~is_full
    table = jnp.select([is_empty, is_full], list(ends), game.evaluate(masks, inner))
    values = jnp.where(scored, decay**round_index * from_table(table, game.active), 0)
    return finish(game, values, inner.sum() + 2, if_zero=_zeroed("round_tolerance"))


def _sample(
    game: BaseGame,
    key: Array,
    guided: bool,
    tolerance: float,
    round_tolerance: float,
    convergence: float,
    most: int | None,
) -> Estimate:
    check_range("tolerance", tolerance, 0)
    check_range("round_tolerance", round_tolerance, 0)
    check_range("convergence", convergence, 0)
    if not is_concrete(game, jax.random.fold_in(key, 0)):
        raise InputError(
            "TMC and GTG stop adaptively, so they cannot run under jit, vmap or scan; "
            "use permutation_shapley or surrogate_shapley there"
        )
    active, value = np.asarray(game.active), Cache(game.centred().evaluate)
    players = int(active.sum())
    most = max(1000, 8 * players) if most is None else check_count("max_permutations", most)
    empty, full = value(np.stack([active & False, active])).tolist()
    for name, limit in {"round_tolerance": round_tolerance, "tolerance": tolerance}.items():
        if not players or _near(empty, full, limit):
            info = {"permutations": 0, "converged": True}
            return finish(game, 0.0, value.evaluations, info=info, if_zero=_zeroed(name))

    step = players if guided else _ABREAST
    most = max(most // step, 1) * step if guided else most
    gains, converged = np.zeros((0, len(active))), False
    while len(gains) < most and not converged:
        count = min(step, most - len(gains))
        places = _places(key, len(gains), game.active, len(active) if guided else step, guided)
        if game.fuses:
            places, table, found = jax.device_get(
                (places, *_walked(game, places, count, empty, full, tolerance))
            )
            lengths, walks = np.nonzero(found)
            value.offer(places[walks] <= lengths[:, None], table[found])
        places = np.asarray(places)[:count]
        gains = np.vstack([gains, _walk(value, places, players, empty, full, tolerance)])
        counts = range(len(gains) - (0 if guided else len(places) - 1), len(gains) + 1)
        means = np.cumsum(gains[:, active], 0) / np.arange(1, len(gains) + 1)[:, None]
        converged = any(_settled(means[:count], convergence) for count in counts)

    values, stderr = _summary(gains, players if guided else 1)
    info = {"permutations": len(gains), "converged": converged}
    return finish(game, values, value.evaluations, stderr=stderr, info=info)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _places(key: Array, number: int, active: Array, count: int, guided: bool) -> Array:
    return estimates.arrivals(jax.random.fold_in(key, number), active, count, guided=guided)


@jax.jit
def _walked(
    game: BaseGame, places: Array, count: int, empty: float, full: float, tolerance: float
) -> tuple[Array, Array]:
    """In one launch, the values that `_walk` will ask for, by prefix length; and which are set."""

    def step(reached: Array, place: Array) -> tuple[Array, tuple[Array, Array]]:
        going = ~_near(reached, full, tolerance) & (jnp.arange(len(places)) < count)
        going &= place < game.active.sum()
        values = jax.lax.cond(
            going.any(),
            lambda: game.evaluate(places <= place, going).astype(float),
            lambda: reached,
        )
        return jnp.where(going, values, reached), (values, going)

    return jax.lax.scan(step, jnp.full(len(places), empty, float), jnp.arange(places.shape[1]))[1]


def _walk(
    value: Cache, places: np.ndarray, players: int, empty: float, full: float, tolerance: float
) -> np.ndarray:
    """Marginal contributions along several permutations, one batch for each prefix length."""
    gains, reached = np.zeros(places.shape), np.full(len(places), empty)
    for place in range(players):
        going = np.flatnonzero(~_near(reached, full, tolerance))
        values = value(places[going] <= place).astype(float)
        gains[going, (places[going] == place).argmax(1)] = values - reached[going]
        reached[going] = values
    return gains


def _summary(gains: np.ndarray, strata: int) -> tuple[np.ndarray, Array]:
    """The mean of sweeps that draw once from each stratum, and its standard error."""
    if len(gains) == strata:  # One sweep has no spread within a stratum: take that between them.
        strata = 1
    sweeps = gains.reshape(-1, strata, gains.shape[1])
    parts = sweeps.var(0) / max(len(sweeps) - 1, 1)
    return gains.mean(0), _stratified_error(parts, strata, len(sweeps))


@jax.jit
def _stratified_error(parts: Float[Array, "strata n"], strata: Any, sweeps: Any) -> Array:
    """The standard error of a mean over strata, given the variance of each stratum's mean."""
    # Satterthwaite's degrees of freedom: few, if a few strata hold most of the variance.
    concentration = (trees.shares(parts.T) ** 2).sum(1)
    freedom = (sweeps - 1) / jnp.maximum(concentration, 1 / strata)
    return estimates.widened(parts.sum(0) / strata**2, freedom)


def _settled(means: np.ndarray, convergence: float) -> bool:
    changes = np.abs(means[-_WINDOW:] - means[-1]) / (np.abs(means[-1]) + 1e-12)
    return len(means) > _FEWEST and bool(changes.mean(1).max() <= convergence)


def _near(value: Any, target: Any, tolerance: float) -> Any:
    # The slack keeps 5 rows in 500 within 0.01, however float32 rounds the two accuracies.
    return (abs(value - target) <= tolerance * 1.0001) & (tolerance > 0)


def _zeroed(option: str) -> str:
    return f"v(N) is so near v(∅) that truncation zeroed everybody; lower {option}, or pass 0"
