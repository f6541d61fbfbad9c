import itertools

import jax
import numpy as np
import pytest
from scipy import integrate, stats

import fedjax_value as fv
from tests.toys import KEY, brute_shapley, close, round_game, round_parts

pytestmark = pytest.mark.slow


TABLE = np.random.default_rng(0).normal(size=32)
GAME = fv.Game(lambda masks: TABLE[masks @ 2 ** np.arange(5)], 5, host=True)


def at_chance(p):
    """Each player's expected marginal contribution when the others each join with the chance p."""
    totals = np.zeros(5)
    for player, bits in itertools.product(range(5), range(32)):
        if not bits >> player & 1:
            size = bits.bit_count()
            totals[player] += (
                p**size * (1 - p) ** (4 - size) * (TABLE[bits | 1 << player] - TABLE[bits])
            )
    return totals


def test_against_the_definitions():
    close(fv.banzhaf(GAME).values, at_chance(0.5))
    for alpha, beta in [(16, 1), (2, 5)]:
        chance = stats.beta(beta, alpha)
        truth = integrate.quad_vec(lambda p, c=chance: c.pdf(p) * at_chance(p), 0, 1)[0]
        close(fv.beta_shapley(GAME, alpha=alpha, beta=beta).values, truth, 1e-4)
    shapley = brute_shapley(lambda members: TABLE[sum(1 << i for i in members)], 5)
    close(fv.beta_shapley(GAME, 1, 1).values, shapley, 1e-4)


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
def test_through_the_round_s_stand_in(method):
    game = round_game(*round_parts(8))
    stand_in, truth = fv.surrogate_game(game), method(game).values
    assert stand_in.evaluations == 18
    assert np.linalg.norm(method(stand_in).values - truth) < 0.15 * np.linalg.norm(truth)


@pytest.mark.parametrize("trainings, tolerance", [(6, 0.1), (32, 1e-4)])
def test_through_the_whole_run_s_stand_in(trainings, tolerance):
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
    shapley, stand_in = study.run(train).values, fv.ClientValues.of(study).game
    close(fv.beta_shapley(stand_in, 1, 1).values, shapley, 1e-4)
    for method in (fv.banzhaf, fv.beta_shapley):
        truth = method(fv.Game(value, 6, host=True)).values
        assert np.linalg.norm(method(stand_in).values - truth) < tolerance * np.linalg.norm(truth)


def test_bad_arguments():
    for options, message in [({"alpha": 0}, "alpha must be"), ({"samples": 0}, "samples must be")]:
        with pytest.raises(fv.InputError, match=message):
            fv.beta_shapley(GAME, **options)
