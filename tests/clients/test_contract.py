"""What every estimator promises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value.core.trees import take
from tests.toys import KEY, close, round_game, round_parts

pytestmark = pytest.mark.slow


FIXED_COST = {
    "solo": fv.solo,
    "loo": fv.leave_one_out,
    "duo": fv.duo_shapley,
    "exact": fv.exact_shapley,
    "tmr": lambda game: fv.tmr_shapley(game, round_tolerance=0),
    "path": fv.path_values,
    "fitted": fv.fitted_weights,
    "alignment": fv.class_alignment,
    "permutation": lambda game: fv.permutation_shapley(game, KEY, permutations=10),
    "fedsv": lambda game: fv.fedsv(game, KEY, permutations=10),
    "complementary": lambda game: fv.complementary_shapley(game, KEY, sweeps=4),
    "random": lambda game: fv.random_values(game, KEY),
    "banzhaf": fv.banzhaf,
    "beta": lambda game: fv.beta_shapley(game, 4, 2, key=KEY, samples=6),
    "surrogate": lambda game: fv.surrogate_shapley(game, KEY, refine=3, debias=10, check=4),
}
ALL = FIXED_COST | {
    "tmc": lambda game: fv.tmc_shapley(game, KEY, max_permutations=40),
    "gtg": lambda game: fv.gtg_shapley(game, KEY, round_tolerance=0, max_permutations=40),
}


# These ask a game only for values, so under a trace a game that is quick to compile serves.
BY_VALUES = ["tmr", "permutation", "complementary", "random", "banzhaf", "beta"]
ROUNDS = jax.tree.map(lambda *x: np.stack(x), *(round_parts(5, s, scale=0.2) for s in range(2)))


@pytest.mark.parametrize("name", FIXED_COST)
def test_jit_vmap_and_the_other_mode_agree_with_a_plain_call(name):
    def estimate(parts, **options):
        if name in BY_VALUES:
            return FIXED_COST[name](fv.Game(lambda m: jnp.sin(1.0 * m @ parts[2]), 5))
        return FIXED_COST[name](round_game(*parts, **options))

    chunked = fv.Execution("vmap", chunk=3, rows=10)
    found = jax.jit(jax.vmap(lambda parts: estimate(parts, execution=chunked)))(ROUNDS)
    close(take(jax.device_get(found), 1), estimate(take(ROUNDS, 1)), 1e-4)


@pytest.mark.parametrize("name", ["duo", "exact", "path"])
def test_scan_and_vmap_in_the_default_mode(name):
    """One estimator for each way to run a round's models: the extremes, any masks, gradients."""

    def estimate(parts):
        return FIXED_COST[name](round_game(*parts))

    found = jax.lax.map(jax.vmap(estimate), take(ROUNDS, None))
    close(take(jax.device_get(found), (0, 1)), estimate(take(ROUNDS, 1)), 1e-4)


@pytest.mark.parametrize("name", ALL)
def test_excluded_clients_get_0_and_leave_the_others_as_they_were(name):
    params, updates, sizes = round_parts(8)
    updates["w"][0, 0, 0], updates["b"][3, 1], sizes[6] = np.nan, np.inf, 0
    kept = np.array([1, 2, 4, 5, 7])
    games = round_game(params, updates, sizes), round_game(params, take(updates, kept), sizes[kept])
    estimate, without = jax.device_get([*map(ALL[name], games)])
    assert np.flatnonzero(estimate.excluded).tolist() == [0, 3, 6]
    assert not estimate.values[estimate.excluded].any()
    close([estimate.values[kept], estimate.stderr[kept]], [without.values, without.stderr], 1e-4)
    assert estimate.evaluations == without.evaluations


@pytest.mark.parametrize("name", sorted(set(ALL) - {"path", "fitted", "alignment", "random"}))
def test_a_lone_client_gets_the_whole_gain(name):
    game = round_game(*round_parts(1))
    close(ALL[name](game).values, np.diff(game.ends()))
