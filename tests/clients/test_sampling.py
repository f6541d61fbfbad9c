import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import fedjax_value as fv
from tests.toys import KEY, brute_shapley, close, numpy_value, round_game, round_parts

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
@pytest.mark.slow
def test_over_100_seeds_the_mean_is_right_and_the_intervals_cover(name):
    game = fv.Game(lookup, 6, host=True)
    draws = [SAMPLERS[name](game, jax.random.key(seed)) for seed in range(100)]
    values, stderr = np.array([(e.values, e.stderr) for e in draws]).transpose(1, 0, 2)
    assert (np.abs(values.mean(0) - EXACT) < 4 * values.std(0) / np.sqrt(100)).all()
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
        estimate = SAMPLERS[name](fv.Game(lambda masks: np.ones(len(masks)), 6, host=True), KEY)
    assert not estimate.stderr.any() and estimate.info.get("converged", True)


@pytest.mark.parametrize("name", ["permutation", "tmc", "gtg"])
def test_values_of_minus_one_zero_and_one(name):
    worth = np.array([-1, 0, 1, 1, 0, -1])
    estimate = SAMPLERS[name](fv.Game(lambda masks: masks @ worth, 6, host=True), KEY)
    close([estimate.values, estimate.stderr], [worth, 0 * worth])
    assert estimate.info.get("converged", True)


@pytest.mark.slow
def test_one_draw_does_not_report_zero_error():
    game = fv.Game(lookup, 6, host=True)
    assert np.isinf(fv.permutation_shapley(game, KEY, permutations=1).stderr).all()
    assert np.isinf(fv.complementary_shapley(game, KEY, sweeps=1).stderr).all()
    assert np.isinf(fv.tmc_shapley(game, KEY, max_permutations=1).stderr).all()
    assert (fv.gtg_shapley(game, KEY, max_permutations=6).stderr > 0).all()


@pytest.mark.slow
def test_300_players():
    worth = np.linspace(0.5, 1, 300, dtype="f4")
    game = fv.Game(lambda masks: masks @ worth, 300, host=True)
    close(fv.permutation_shapley(game, KEY, permutations=3).values, worth, 1e-3)
    close(fv.tmc_shapley(game, KEY, max_permutations=3).values, worth, 1e-3)
    assert np.isfinite(fv.complementary_shapley(game, KEY, sweeps=2).values).all()


@pytest.mark.slow
def test_a_weighted_vote():
    """Weights 2, 1, 1 and a quota of 3: the first voter is pivotal in four orders of six."""
    game = fv.Game(lambda masks: masks @ jnp.array([2, 1, 1]) >= 3, 3)
    estimate = fv.permutation_shapley(game, KEY, permutations=2000)
    assert (np.abs(estimate.values - np.array([4, 1, 1]) / 6) < 4 * estimate.stderr).all()


def test_fedsv_ignores_sizes():
    equal = fv.permutation_shapley(round_game(*PARTS[:2], np.ones(6)), KEY)
    close(fv.fedsv(round_game(*PARTS), KEY).values, equal.values)


RANDOM = np.random.default_rng(0).normal(size=32)
GAME = fv.Game(lambda masks: RANDOM[masks @ 2 ** np.arange(5)], 5, host=True)


def at_chance(p):
    """Each player's expected marginal contribution when the others each join with the chance p."""
    totals = np.zeros(5)
    for player, bits in itertools.product(range(5), range(32)):
        if not bits >> player & 1:
            size = bits.bit_count()
            totals[player] += (
                p**size * (1 - p) ** (4 - size) * (RANDOM[bits | 1 << player] - RANDOM[bits])
            )
    return totals


def test_semivalues_against_their_definitions():
    close(fv.banzhaf(GAME).values, at_chance(0.5))
    for alpha, beta in [(16, 1), (2, 5)]:
        chance = stats.beta(beta, alpha)
        truth = integrate.quad_vec(lambda p, c=chance: c.pdf(p) * at_chance(p), 0, 1)[0]
        close(fv.beta_shapley(GAME, alpha=alpha, beta=beta).values, truth, 1e-4)
    shapley = brute_shapley(lambda members: RANDOM[sum(1 << i for i in members)], 5)
    close(fv.beta_shapley(GAME, 1, 1).values, shapley, 1e-4)


@pytest.mark.slow
def test_large_games_are_sampled_without_bias_and_with_honest_errors():
    """In a unanimity game of k, a member's value is the chance that the other k − 1 have joined."""
    game = fv.Game(lambda masks: masks[:, :3].all(1) + 2.0 * masks[:, 30], 40, host=True)
    for method, chance in [
        (fv.banzhaf, 0.25),
        (lambda game, key: fv.beta_shapley(game, 3, 2, key=key), stats.beta(2, 3).moment(2)),
    ]:
        found = [method(game, key) for key in jax.random.split(KEY, 20)]
        values, errors = np.array([(each.values, each.stderr) for each in found]).swapaxes(0, 1)
        close(values[:, 3:], np.tile(2.0 * (np.arange(3, 40) == 30), 20))
        assert abs(values[:, :3].mean() - chance) < 4 * errors[:, :3].mean() / 20**0.5
        assert np.mean(abs(values[:, :3] - chance) <= 1.96 * errors[:, :3]) > 0.85


@pytest.mark.parametrize("method", [fv.banzhaf, fv.beta_shapley])
@pytest.mark.slow
def test_through_the_round_s_surrogate(method):
    game = round_game(*PARTS)
    surrogate, truth = fv.surrogate_game(game), method(game).values
    assert surrogate.evaluations == 14
    assert np.linalg.norm(method(surrogate).values - truth) < 0.15 * np.linalg.norm(truth)


@pytest.mark.parametrize("trainings, tolerance", [(6, 0.1), (32, 1e-4)])
@pytest.mark.slow
def test_through_the_whole_run_s_surrogate(trainings, tolerance):
    rng = np.random.default_rng(0)
    x, owner = rng.normal(size=(400, 4)), np.arange(400) % 10
    y = x.sum(1) + rng.normal(size=400) * (0.3 + 3 * (owner == 0))
    held = owner >= 6

    def train(members):
        rows = np.isin(owner, np.flatnonzero(members))
        return x[held] @ np.linalg.lstsq(x[rows], y[rows])[0]

    def value(masks):
        return [
            1 - np.mean((train(m) - y[held]) ** 2) / y[held].var() if m.any() else 0 for m in masks
        ]

    settings = {"trainings": trainings, "metric": fv.r_squared, "outputs": "values"}
    study = fv.WholeRunStudy([40] * 6, y[held], KEY, **settings)
    shapley, surrogate = study.run(train).values, fv.ClientValues.of(study).game
    close(fv.beta_shapley(surrogate, 1, 1).values, shapley, 1e-4)
    for method in (fv.banzhaf, fv.beta_shapley):
        truth = method(fv.Game(value, 6, host=True)).values
        assert np.linalg.norm(method(surrogate).values - truth) < tolerance * np.linalg.norm(truth)


def test_bad_arguments():
    for options, message in [({"alpha": 0}, "alpha must be"), ({"samples": 0}, "samples must be")]:
        with pytest.raises(fv.InputError, match=message):
            fv.beta_shapley(GAME, **options)


def test_random_values_differ_and_evaluate_nothing():
    values = np.asarray(fv.random_values(fv.Game(pytest.fail, 6), KEY).values)
    assert len(set(values)) == 6 and ((values >= 0) & (values < 1)).all()
