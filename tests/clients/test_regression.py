import jax
import numpy as np
import pytest
from scipy import stats

from fedjax_value.clients import regression
from fedjax_value.clients.regression import design
from tests.toys import KEY, brute_shapley, close


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_every_coalition_gives_the_exact_value(count):
    table = np.append(0, np.random.default_rng(count).normal(size=2**count - 1))
    found = design(count, 2**count, np.random.default_rng(0))
    values = table[found.masks @ (1 << np.arange(count))]
    assert len(values) == 2**count - 1 and not found.sampling_covariance(values).any()
    close(found.weights @ values, brute_shapley(lambda s: table[sum(1 << i for i in s)], count))


def test_a_semivalue_s_coefficients_give_that_semivalue():
    def banzhaf(count, most):
        coefficients = stats.binom(count - 1, 0.5).pmf(np.arange(count))
        return design(count, most, np.random.default_rng(0), coefficients)

    table, every = np.append(0, np.random.default_rng(0).normal(size=63)), banzhaf(6, 64)
    rows, bits = np.arange(64), 1 << np.arange(6)
    truth = [(table[rows | bit] - table[rows & ~bit]).mean() for bit in bits]
    close(every.weights @ table[every.masks @ bits], truth)
    worths, some = table[1:31], banzhaf(30, 3000)
    close(some.weights @ some.masks @ worths, worths)


@pytest.mark.parametrize("count", [13, 40, 200])
@pytest.mark.slow
def test_a_sample_is_exact_for_worths_that_add_up_beside_any_effect_of_size(count):
    rng = np.random.default_rng(0)
    found, worths = design(count, max(4096, 80 * count), rng), rng.normal(size=count)
    assert len(np.unique(found.masks, axis=0)) == len(found.masks) <= max(4096, 80 * count) + 1
    table = found.masks @ worths + np.sqrt(found.masks.sum(1))
    close(found.weights @ table, worths + count**-0.5)


def test_the_sampling_error_covers_the_airport_game():
    needs = np.sort(np.random.default_rng(0).random(30))
    truth = np.cumsum(np.diff(needs, prepend=0) / np.arange(30, 0, -1))
    scores = []
    for seed in range(10):
        found = design(30, 3000, np.random.default_rng(seed))
        table = (found.masks * needs).max(1)
        errors = np.diag(found.sampling_covariance(table)) ** 0.5
        scores.append((found.weights @ table - truth) / errors)
    assert np.mean(np.abs(scores) < 1.96) >= 0.9 and np.std(scores) > 0.6


def estimate(value, active, key, sweeps, room):
    masks, used = regression.sample(key, active, room, sweeps)
    table = np.where(used, value(np.asarray(masks)), np.nan).astype("f4")
    return np.array(regression.shapley(table, masks, used, active))


@pytest.mark.parametrize("players", range(5))
def test_up_to_four_players_it_is_exact(players):
    table, active = np.random.default_rng(0).normal(size=32), np.arange(5) < players
    found = estimate(lambda masks: table[masks @ (1 << np.arange(5))], active, KEY, 9, 200)
    close(found[0, :players], brute_shapley(lambda s: table[sum(1 << i for i in s)], players))
    assert not found[1].any()


@pytest.mark.slow
def test_on_the_airport_game_it_is_near_the_closed_form_and_knows_its_error():
    needs, active = np.linspace(1 / 30, 1, 30), np.ones(30, bool)
    truth = np.cumsum(1 / 30 / np.arange(30, 0, -1))
    keys = jax.random.split(KEY, 30)
    found = [estimate(lambda m: (m * needs).max(1), active, key, 6, 5400) for key in keys]
    values, stderr = np.swapaxes(found, 0, 1)
    close(values.sum(1), np.ones(30))
    assert np.linalg.norm(values.mean(0) - truth) < 0.01 * np.linalg.norm(truth)
    assert 0.9 < (abs(values - truth) <= 1.96 * stderr).mean() < 0.99
