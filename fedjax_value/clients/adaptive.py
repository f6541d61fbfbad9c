"""Shapley values of a game that has only values: an adaptive sample, and a regression on it.

The formula is that of `regression.py`. The slopes of the gap v(S) − v(N∖S) are β_s + β_{n−s}, so a
stratum here is the pairs whose smaller side has size s.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.clients.estimates import finish
from fedjax_value.clients.exact import all_coalitions, from_table
from fedjax_value.clients.regression import Regression, centred, hats
from fedjax_value.core.checks import InputError, check_count, is_concrete
from fedjax_value.core.round import Estimate
from fedjax_value.games.base import BaseGame
from fedjax_value.training.methods import Option, declare

# A stratum needs a pair for its mean, one for its slopes and one for their error.
_FEWEST_PAIRS = 3
# The share of the budget that is spent before anything is known of the game.
_PILOT = 0.4
# The slopes are fitted at this many sizes, and interpolated between them.
_KNOTS = 4
# How often the fit and the variances that weight it are estimated from each other.
_PASSES = 3
# A stratum that looked quiet may hide rare jumps, so each gets this share of the mean variance.
_FLOOR = 0.01
# The correlation of a player's slopes at two sizes, until the sample says otherwise.
_CORRELATION = 0.85

_BUDGET = Option("evaluations", int, 1000, "the most coalitions to evaluate a round.", check_count)


def _check_budget(num_players: int, evaluations: int = 1000) -> None:
    fewest = min(2**num_players, 2 + 2 * _FEWEST_PAIRS * (num_players // 2))
    if check_count("evaluations", evaluations) < fewest:
        raise InputError(
            f"sampled_shapley needs at least {fewest} evaluations for {num_players} players, "
            f"not {evaluations}: raise evaluations="
        )


@declare("sampled", options=(_BUDGET,), limit=_check_budget)
def sampled_shapley(game: BaseGame, key: Array, evaluations: int = 1000) -> Estimate:
    """The estimator for a game that has only values, from at most `evaluations` coalitions.

    It evaluates coalitions S with their complements, by size and without replacement. A pilot
    finds the sizes at which the gap v(S) − v(N∖S) is noisy, and the rest of the budget goes there.
    A ridge regression of the gaps on membership, with slopes b_s that change smoothly with the
    size, takes out what is additive. The sample's estimate of what it leaves is added back:

        φ = (v(N) − v(∅))/n + Σ_{s ≤ n/2} (b_s + the residuals' slopes at size s)/(n − 1),

    where size n/2 counts half. The values sum to v(N) − v(∅), and are exact if `evaluations` is
    at least 2ⁿ. Otherwise it needs about 3n, and with so few `permutation_shapley` may do better.
    It is not quite unbiased: `stderr` allows for the ridge's shrinkage, but not for a rare jump in
    v that no sampled coalition showed. If some v is not finite, neither are the values. It adapts
    to the game, so it does not run under `jit`.

    The pairs are from Covert and Lee (2021), the strata from Maleki et al. (2013), their shares of
    the budget from Neyman (1934), and the correction of a regression by its residuals from
    Cassel et al. (1976) and, for Shapley values, Witter et al. (2025).

    Planes share a runway. The one that alone needs its last stretch pays 1 + 1/6 + 1/12:

    >>> import jax, numpy as np, fedjax_value as fv
    >>> needs = np.array([3, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1])
    >>> game = fv.Game(lambda masks: (masks * needs).max(1), 12, host=True)
    >>> estimate = fv.sampled_shapley(game, jax.random.key(0), evaluations=500)
    >>> print(f"{estimate.values[0]:.2f} from {estimate.evaluations} of 4096 coalitions")
    1.25 from 500 of 4096 coalitions
    """
    evaluations = check_count("evaluations", evaluations)
    _refuse_tracers(game, jax.random.fold_in(key, 0))
    game, active = game.centred(), np.asarray(game.active)
    count = int(active.sum())
    _check_budget(count, evaluations)

    def value(coalitions: np.ndarray) -> np.ndarray:
        masks = np.zeros((len(coalitions), len(active)), bool)
        masks[:, active] = coalitions
        found = game.evaluate(jnp.asarray(masks), None)
        _refuse_tracers(found)
        return np.asarray(found, float)

    values, stderr = np.zeros((2, len(active)))
    if evaluations < 2**count:
        pairs = evaluations // 2
        rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))
        values[active], stderr[active] = _estimate(value, count, pairs - 1, rng)
        return finish(game, values, 2 * pairs, stderr=stderr)
    if count == 0:
        return finish(game, values, 0)
    everybody = jnp.ones(count, bool)
    values[active] = from_table(value(np.asarray(all_coalitions(everybody)[0])), everybody)
    return finish(game, values, 2**count)


def _refuse_tracers(*trees: object) -> None:
    if not is_concrete(*trees):
        raise InputError(
            "sampled_shapley chooses coalitions by the values of earlier ones, so it cannot run "
            "under jit, vmap or scan; use complementary_shapley there"
        )


class _Strata:
    """For each size s from 1 to n/2, the pairs of a coalition of that size and its complement.

    Attributes:
        halved: True where both sides are of one size, so that there are half as many pairs.
        totals: How many pairs there are, up to a number that no sample comes near.
        shares: The weight of a stratum's slopes in the Shapley value.
        spreads: The variance of membership, by which a covariance is divided to give a slope.
        hats: Its weights on the knots, which are even in √s.
    """

    def __init__(self, count: int) -> None:
        self.count, sizes = count, np.arange(1, count // 2 + 1)
        self.sizes, self.halved = sizes, 2 * sizes == count
        coalitions = np.array([min(math.comb(count, size), 2**62) for size in sizes])
        self.totals = coalitions // (1 + self.halved)
        self.shares = np.where(self.halved, 0.5, 1) / (count - 1)
        self.spreads = sizes * (count - sizes) / (count * (count - 1))
        self.hats = hats((sizes**0.5 - 1) / (sizes[-1] ** 0.5 - 1), _KNOTS)


def _estimate(
    value: Callable[[np.ndarray], np.ndarray], count: int, pairs: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The values and their standard errors, from v(∅), v(N) and so many pairs."""
    strata = _Strata(count)
    streams = [_distinct(count, size, rng) for size in strata.sizes.tolist()]
    # Everybody and nobody are the first pair, and belong to no stratum.
    masks, gaps = np.ones((1, count), bool), np.zeros(0)
    drawn, noise = np.zeros(len(streams), int), np.ones(len(streams))
    values = stderr = unknown = np.full(count, np.nan)
    for total in sorted({max(int(_PILOT * pairs), _FEWEST_PAIRS * len(streams)), pairs}):
        wanted = _allocate(strata, noise, drawn, total)
        new = itertools.chain(*map(itertools.islice, streams, wanted - drawn))
        masks, drawn = np.vstack([masks, *new]), wanted
        fresh = masks[len(gaps) :]
        sides = value(np.concatenate([fresh, ~fresh])).reshape(2, -1)
        if not np.isfinite(sides).all():
            return unknown, unknown
        gaps = np.append(gaps, sides[0] - sides[1])
        values, stderr, noise = _regress(strata, masks[1:], gaps[1:])
    return gaps[0] / count + values, stderr


def _distinct(count: int, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """One side of each pair of a stratum, in uniform order. Ask for no more than there are."""
    seen = set()
    while True:
        for mask in rng.permuted(np.tile(np.arange(count) < size, (32, 1)), axis=1):
            side = (mask == mask[0]).tobytes()  # The same for a coalition and its complement.
            if side not in seen:
                seen.add(side)
                yield mask


def _allocate(strata: _Strata, noise: np.ndarray, drawn: np.ndarray, total: int) -> np.ndarray:
    """Add to the pairs `drawn` up to `total`, each where it takes most variance off the values."""
    stakes, totals = noise * strata.shares**2 / strata.spreads, strata.totals
    counts = np.maximum(drawn, _FEWEST_PAIRS)

    def entry(stratum: int) -> tuple[float, int]:
        has = counts[stratum]
        return -stakes[stratum] / (has * (has - 1)) if has < totals[stratum] else np.inf, stratum

    queue = sorted(map(entry, range(len(counts))))
    for _ in range(total - counts.sum()):
        counts[best := queue[0][1]] += 1
        heapq.heapreplace(queue, entry(best))
    return counts


def _regress(
    strata: _Strata, masks: np.ndarray, gaps: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values less their mean, their standard errors, and each stratum's relative noise."""
    count, labels = strata.count, masks.sum(1) - 1
    drawn, halved = np.bincount(labels), strata.halved[labels]
    # At size n/2 the means are known by symmetry, and take no degree of freedom.
    gaps, freedom = np.where(halved, gaps, centred(gaps, labels)), drawn - 1 + strata.halved
    members = np.where(halved[:, None], masks - 0.5, centred(masks, labels))
    regression, scale = Regression(members, strata.hats[labels]), np.abs(gaps).max()
    if scale == 0:
        return np.zeros(count), np.zeros(count), np.ones(len(drawn))
    scaled = gaps / scale

    # The first guess is that the slopes explain half of the gaps' variance.
    noise = _smoothed(np.bincount(labels, scaled**2), freedom)
    near = strata.hats + 1e-9  # With few players, a knot may have no stratum beside it.
    scales = np.sqrt(noise / (2 * count * strata.spreads) @ near / near.sum(0))
    prior = np.outer(scales, scales) * (_CORRELATION + (1 - _CORRELATION) * np.eye(_KNOTS))
    # Expectation-maximisation: the slopes' posterior, and from that the noise and the prior.
    passes = 0
    while True:
        precisions = 1 / noise[labels]
        posterior = _posterior(regression, precisions, prior)
        slopes = np.tensordot(posterior, regression.moments(precisions * scaled).T)
        squares = (scaled - regression.predict(slopes.T)) ** 2
        leverages = precisions * regression.variances(posterior)
        left = np.maximum((freedom / drawn)[labels] - leverages, 1e-3)
        noise = _smoothed(np.bincount(labels, squares), np.bincount(labels, left))
        if (passes := passes + 1) == _PASSES:
            break
        prior = (slopes @ slopes.T + np.einsum("kiji->kj", posterior)) / count

    # The plain stratified estimate is `weights @ gaps`. On a game that is additive at each size
    # it errs only because the sample is uneven, and the fit's slopes tell by how much.
    finite = np.where(strata.halved, 1, 1 - 1 / strata.totals)
    weights = members.T * (strata.shares * finite / (strata.spreads * freedom))[labels]
    even = np.multiply.outer(strata.shares @ strata.hats, np.eye(count) - 1 / count)
    uneven = even - np.array([members.T * hat @ weights.T for hat in regression.hats.T])
    corrections = np.tensordot(posterior, uneven)
    weights += regression.weights(precisions, corrections)

    # A player's residuals may be too few to show the noise, and its strata's may be too calm.
    unseen = weights**2 * (1 - drawn / strata.totals)[labels]
    sampling = np.maximum(unseen @ (squares / left), unseen @ noise[labels])
    shrinkage = np.einsum("kj,kai,jai->i", np.linalg.inv(prior), corrections, corrections)
    return weights @ gaps, scale * np.sqrt(sampling + shrinkage), noise


def _posterior(regression: Regression, precisions: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """The covariance of all slopes, float[knots, n, knots, n]. `prior` is one player's."""
    count = regression.members.shape[1]
    matrix = np.kron(np.linalg.inv(prior), np.eye(count))
    blocks = matrix.reshape(_KNOTS, count, _KNOTS, count)
    for k, j, block in regression.gram(precisions):
        blocks[k, :, j] += block
    return np.linalg.inv(matrix).reshape(blocks.shape)


def _smoothed(squares: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Each stratum's variance, as if it had four more pairs from strata of about its size."""
    sizes = np.arange(1, len(squares) + 1)
    nearness = (np.minimum.outer(sizes, sizes) / np.maximum.outer(sizes, sizes)) ** 8
    variances = (squares + 4 * (nearness @ squares) / (nearness @ freedom)) / (freedom + 4)
    return variances + _FLOOR * variances.mean() + 1e-10
