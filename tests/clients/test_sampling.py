import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from tests.toys import KEY, brute_shapley, close, numpy_value, round_game, round_parts

pytestmark = pytest.mark.slow


PARTS = round_parts(6)
TABLE = np.array([numpy_value(*PARTS, np.flatnonzero(s >> np.arange(6) & 1)) for s in range(64)])
EXACT = brute_shapley(functools.partial(numpy_value, *PARTS), 6)
SAMPLERS = {
    "permutation": fv.permutation_shapley,
    "complementary": fv.complementary_shapley,
    "tmc": functools.partial(fv.tmc_shapley, tolerance=0, max_permutations=64),
    "gtg": functools.partial(fv.gtg_shapley, tolerance=0, round_tolerance=0, max_permutations=64),
}


def lookup(masks):
    return TABLE[masks @ (1 << np.arange(6))]


@pytest.mark.parametrize("name", SAMPLERS)
def test_over_200_seeds_the_mean_is_right_and_the_intervals_cover(name):
    game = fv.Game(lookup, 6, host=True)
    draws = [SAMPLERS[name](game, jax.random.key(seed)) for seed in range(200)]
    values, stderr = np.array([(e.values, e.stderr) for e in draws]).transpose(1, 0, 2)
    assert (np.abs(values.mean(0) - EXACT) < 4 * values.std(0) / np.sqrt(200)).all()
    assert 0.90 <= (np.abs(values - EXACT) <= 1.96 * stderr).mean() <= 0.99


@pytest.mark.parametrize("name", SAMPLERS)
def test_each_coalition_is_evaluated_once_and_counted(name):
    seen = []

    def counting(masks):
        seen.extend(map(tuple, masks))
        return lookup(masks)

    estimate = SAMPLERS[name](fv.Game(counting, 6, host=True), KEY)
    assert estimate.evaluations == len(seen) == len(set(seen))


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_constant_game_stops_with_finite_errors_and_a_warning(name):
    with pytest.warns(fv.ValuationWarning, match="every value is 0"):
        estimate = SAMPLERS[name](fv.Game(lambda masks: jnp.ones(len(masks)), 3), KEY)
    assert not estimate.stderr.any() and estimate.info.get("converged", True)


@pytest.mark.parametrize("name", ["permutation", "tmc", "gtg"])
def test_values_of_minus_one_zero_and_one(name):
    estimate = SAMPLERS[name](fv.Game(lambda masks: masks @ jnp.array([-1.0, 0, 1]), 3), KEY)
    close([estimate.values, estimate.stderr], [[-1, 0, 1], [0, 0, 0]])
    assert estimate.info.get("converged", True)


def test_one_draw_does_not_report_zero_error():
    game = fv.Game(lookup, 6, host=True)
    assert np.isinf(fv.permutation_shapley(game, KEY, permutations=1).stderr).all()
    assert np.isinf(fv.complementary_shapley(game, KEY, sweeps=1).stderr).all()
    assert np.isinf(fv.tmc_shapley(game, KEY, max_permutations=1).stderr).all()
    assert (fv.gtg_shapley(game, KEY, max_permutations=6).stderr > 0).all()


def test_300_players():
    worth = np.linspace(0.5, 1, 300, dtype="f4")
    game = fv.Game(lambda masks: masks @ worth, 300, host=True)
    close(fv.permutation_shapley(game, KEY, permutations=3).values, worth, 1e-3)
    close(fv.tmc_shapley(game, KEY, max_permutations=3).values, worth, 1e-3)
    assert np.isfinite(fv.complementary_shapley(game, KEY, sweeps=2).values).all()


def test_a_weighted_vote():
    """Weights 2, 1, 1 and a quota of 3: the first voter is pivotal in four orders of six."""
    game = fv.Game(lambda masks: masks @ jnp.array([2, 1, 1]) >= 3, 3)
    estimate = fv.permutation_shapley(game, KEY, permutations=2000)
    assert (np.abs(estimate.values - np.array([4, 1, 1]) / 6) < 4 * estimate.stderr).all()


def test_fedsv_ignores_sizes():
    equal = fv.permutation_shapley(round_game(*PARTS[:2], np.ones(6)), KEY)
    close(fv.fedsv(round_game(*PARTS), KEY).values, equal.values)
