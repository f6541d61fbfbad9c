import jax
import numpy as np
import pytest

from fedjax_value.clients.surrogate import strata
from tests.toys import KEY, brute_shapley, close


def estimate(value, active, key, sweeps, room):
    masks, used = strata.sample(key, active, room, sweeps)
    table = np.where(used, value(np.asarray(masks)), np.nan).astype("f4")
    return np.array(strata.shapley(table, masks, used, active))


@pytest.mark.parametrize("players", range(5))
def test_up_to_four_players_it_is_exact(players):
    table, active = np.random.default_rng(0).normal(size=32), np.arange(5) < players
    found = estimate(lambda masks: table[masks @ (1 << np.arange(5))], active, KEY, 9, 200)
    close(found[0, :players], brute_shapley(lambda s: table[sum(1 << i for i in s)], players))
    assert not found[1].any()


def test_on_the_airport_game_it_is_near_the_closed_form_and_knows_its_error():
    needs, active = np.linspace(1 / 30, 1, 30), np.ones(30, bool)
    truth = np.cumsum(1 / 30 / np.arange(30, 0, -1))
    keys = jax.random.split(KEY, 30)
    found = [estimate(lambda m: (m * needs).max(1), active, key, 6, 5400) for key in keys]
    values, stderr = np.swapaxes(found, 0, 1)
    close(values.sum(1), np.ones(30))
    assert np.linalg.norm(values.mean(0) - truth) < 0.01 * np.linalg.norm(truth)
    assert 0.9 < (abs(values - truth) <= 1.96 * stderr).mean() < 0.99
