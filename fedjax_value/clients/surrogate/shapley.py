"""The Shapley values of the surrogate, and the real evaluations that check and correct them."""

import dataclasses
import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.clients import estimates, regression
from fedjax_value.clients.estimates import assembled, fused, warned
from fedjax_value.clients.exact import MOST_PLAYERS, all_coalitions, exact_shapley, from_table
from fedjax_value.clients.sampling import marginals, prefixes
from fedjax_value.clients.surrogate.model import (
    SurrogateGame,
    check_not_dwarfed,
    check_refine,
    fitted,
)
from fedjax_value.core import trees
from fedjax_value.core.batching import power_of_two
from fedjax_value.core.checks import InputError, ValuationWarning, check_count, is_concrete
from fedjax_value.core.round import Estimate
from fedjax_value.games.base import BaseGame
from fedjax_value.training.methods import ESTIMATES_SHAPLEY, Option, declare

# Up to here, `auto` evaluates every coalition: 64 against the checked surrogate's 22.
_MOST_EXACT = 6
_MOST_ENUMERATED = 14
_DRAWS_EACH = 400
# The self-check's error, above which the values are not trusted. BENCHMARKS.md shows how it fares.
_TRUSTED_BELOW = 0.15
# In `debias`, the clients' pooled variance counts as this many extra draws for each client. Under
# accuracy most residuals are exactly 0, so a client's own few draws often show no spread at all.
_POOLED_DRAWS = 4


def check_budgets(
    count: int, *, refine: int = 0, debias: int = 0, check: int = 0, sweeps: int | None = None
) -> None:
    """Refuse budgets that the method cannot use on `count` clients."""
    check_count("check", check, 0)
    check_count("sweeps", 1 if sweeps is None else sweeps)
    check_refine(refine)
    if 0 < check_count("debias", debias, 0) < 2 * (count - 1):
        raise InputError(
            f"debias={debias} is too small for two permutations of {count} clients: "
            f"pass debias={2 * (count - 1)} or more, or 0"
        )


_COUNT = functools.partial(check_count, minimum=0)
_OPTIONS = (
    Option("refine", int, 0, "further real coalitions to fit.", _COUNT),
    Option("debias", int, 0, "further real evaluations, which remove its bias.", _COUNT),
    Option("check", int, 8, "held-out real coalitions for a self-check. 0 turns it off.", _COUNT),
    Option(
        "sweeps",
        int | None,
        None,
        "sweeps of the surrogate's coalitions above 14 users. The default is 400 ÷ users, or 2.",
        check_count,
    ),
)
_PREDICTS = "predicts most coalitions from a surrogate, whose error is not shown."
_FACTS: dict[str, Any] = {
    "needs": ("outputs", "gram"),
    "options": _OPTIONS,
    "cheap": True,
    "limit": check_budgets,
}


@declare("surrogate", caveat=f"This method {_PREDICTS}", **_FACTS)
def surrogate_shapley(
    game: BaseGame,
    key: Array,
    *,
    refine: int = 0,
    debias: int = 0,
    check: int = 0,
    sweeps: int | None = None,
) -> Estimate:
    """Near-exact Shapley values from the 2n + 2 evaluations that DuoShapley makes.

    The outputs of the Solo and leave-one-out models are interpolated to every other coalition, and
    the metric is taken on those. That surrogate runs no model. It is enumerated up to 14 clients,
    and sampled above that. The values always sum to v(N) − v(∅).

    Args:
        game: A `RoundGame` or an `OutputGame` with `gram`. Outputs should be smooth in the
            weights, as logits and regression outputs are. The metric need not be.
        key: The source of every draw.
        refine: Further real coalitions to fit, chosen where the surrogate is least sure.
        debias: Further real evaluations, for an unbiased estimate of what the surrogate misses.
            At least 2(n − 1). Only with it does `stderr` cover the surrogate's bias.
        check: Further real coalitions, held out to test the surrogate. `info` then has
            `check_error`, a guess at the values' relative error, and `trusted` follows it.
            Outside `jit`, an untrusted result warns.
        sweeps: Above 14 clients, the size of the sample of the surrogate's coalitions. A sweep is
            n × min(n, 50) of them. None makes 400/n sweeps, and at least two.

    >>> import jax, numpy as np, fedjax_value as fv
    >>> rng = np.random.default_rng(0)
    >>> x, updates = rng.normal(size=(500, 3)), np.eye(3) + rng.normal(size=(10, 3, 3))
    >>> apply, start = lambda w, x: x @ w, np.zeros((3, 3))
    >>> game = fv.RoundGame(apply, start, updates, [1] * 10, (x, x.argmax(1)))
    >>> found, truth = fv.surrogate_shapley(game, jax.random.key(0)), fv.exact_shapley(game)
    >>> print(found.evaluations, truth.evaluations, abs(found.values - truth.values).max() < 1e-3)
    22 1024 True
    """
    count, players = len(game.active), _players(game)
    check_budgets(players, refine=refine, debias=debias, check=check, sweeps=sweeps)
    check_not_dwarfed(game)
    sweeps = max(2, math.ceil(_DRAWS_EACH / players)) if sweeps is None else sweeps
    wanted = int(regression.sample_size(players, sweeps, np))
    # Cohorts that are padded to one length differ in their samples, so those are padded too.
    room = power_of_two(wanted) if players < count else wanted
    room = 0 if players <= _MOST_ENUMERATED and count <= MOST_PLAYERS else room
    budgets = {"refine": refine, "check": check, "orders": debias // max(players - 3, 1)}
    estimate, sound = fused(_estimate, game, key, sweeps, room=room, **budgets)
    if is_concrete(estimate):
        _warn_if_untrusted(*jax.device_get((estimate.info, sound, estimate.values))[:2])
    return warned(estimate)


def _estimate(
    game: BaseGame, key: Array, sweeps: int, *, room: int, refine: int, check: int, orders: int
) -> tuple[Estimate, Array]:
    """The estimate, and whether the surrogate is sound. With no `room` to sample, it enumerates."""
    refine_key, sample_key, debias_key, check_key = jax.random.split(key, 4)
    surrogate, active = fitted(game, refine_key, refine), game.active
    evaluations, count = surrogate.evaluations, len(active)
    if room:
        masks, used = regression.sample(sample_key, active, room, sweeps)
        values, stderr = regression.shapley(surrogate.evaluate(masks, used), masks, used, active)
    else:
        values, stderr = from_table(surrogate.evaluate(*all_coalitions(active)), active), 0.0

    info = {"trusted": surrogate.sound}
    if check:
        masks = estimates.kernel_coalitions(check_key, active, check)
        residuals, fresh = _residuals(game, surrogate, masks)
        info, evaluations = _self_check(residuals, fresh, values, surrogate.sound, evaluations)
    if orders:
        places = estimates.arrivals(debias_key, active, orders)
        residuals, fresh = _residuals(game, surrogate, prefixes(places, active).reshape(-1, count))
        bias, error = _pooled_mean(marginals(residuals.reshape(-1, count + 1), places), active)
        values, stderr = values + bias, jnp.hypot(stderr, error)
        evaluations += fresh.sum()
    return assembled(active, values, stderr, evaluations, info), surrogate.sound


@declare(
    "auto",
    about=f"{ESTIMATES_SHAPLEY} In a round of up to {_MOST_EXACT} clients it is exact.",
    caveat=f"In larger rounds this method {_PREDICTS}",
    **_FACTS,
)
def auto_shapley(
    game: BaseGame,
    key: Array,
    *,
    refine: int = 0,
    debias: int = 0,
    check: int = 8,
    sweeps: int | None = None,
) -> Estimate:
    """The exact values for up to 6 clients, where they cost about as little; else the surrogate's.

    The options are those of `fv.surrogate_shapley`.
    """
    options: Any = {"refine": refine, "debias": debias, "check": check, "sweeps": sweeps}
    if _players(game) > _MOST_EXACT or len(game.active) > MOST_PLAYERS:
        return surrogate_shapley(game, key, **options)
    verdict = {"check_error": np.float32(0)} if check else {}
    return dataclasses.replace(exact_shapley(game), info=verdict | {"trusted": np.True_})


def _players(game: BaseGame) -> int:
    """Excluded clients and empty slots must not sway a choice. Under `jit` they have to count."""
    active = game.active
    return max(int(np.asarray(active).sum()), 1) if is_concrete(active) else len(active)


def _residuals(game: BaseGame, surrogate: SurrogateGame, masks: Array) -> tuple[Array, Array]:
    """v − ṽ on each coalition, and which of them took a real evaluation."""
    first, fresh = _fresh(surrogate, masks)
    return _gaps(game.evaluate(masks, fresh), surrogate.evaluate(masks, fresh), first, fresh), fresh


@jax.jit
def _fresh(surrogate: SurrogateGame, masks: Array) -> tuple[Array, Array]:
    first = estimates.first_occurrences(masks)
    return first, (first == jnp.arange(len(masks))) & ~surrogate.knows(masks)


@jax.jit
def _gaps(real: Array, predicted: Array, first: Array, fresh: Array) -> Array:
    return jnp.where(fresh, real - predicted, 0)[first]


@jax.jit
def _pooled_mean(samples: Array, active: Array) -> tuple[Array, Array]:
    freedom = len(samples) - 1
    variances = jnp.where(active, samples.var(0) * len(samples) / max(freedom, 1), 0)
    pooled = trees.ratio(variances.sum(), active.sum())
    variances = (freedom * variances + _POOLED_DRAWS * pooled) / (freedom + _POOLED_DRAWS)
    return samples.mean(0), estimates.widened(variances / len(samples), freedom + _POOLED_DRAWS)


@jax.jit
def _self_check(
    residuals: Array, fresh: Array, values: Array, sound: Array, evaluations: Array
) -> tuple[dict[str, Array], Array]:
    """The held-out error in v, as a share of the length of the values; and the new count."""
    error = jnp.sqrt(trees.ratio(jnp.where(fresh, residuals**2, 0).sum(), fresh.sum()))
    relative = jnp.where(error == 0, 0, error / jnp.linalg.norm(values))
    info = {"check_error": relative, "trusted": sound & (relative < _TRUSTED_BELOW)}
    return info, evaluations + fresh.sum()


def _warn_if_untrusted(info: dict[str, Array], sound: Array) -> None:
    if info["trusted"]:
        return
    message = "some model's outputs are not finite, so the surrogate's values mean nothing"
    if sound:
        message = (
            f"the surrogate failed its self-check: the values may be off by "
            f"{info['check_error']:.0%} or so; add refine or debias, or sample permutations"
        )
    warnings.warn(message, ValuationWarning, stacklevel=3)
