import numpy as np
import pytest

from fedjax_value.clients.design import design
from tests.toys import brute_shapley, close

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_every_coalition_gives_the_exact_value(count):
    table = np.append(0, np.random.default_rng(count).normal(size=2**count - 1))
    found = design(count, 2**count, np.random.default_rng(0))
    values = table[found.masks @ (1 << np.arange(count))]
    assert len(values) == 2**count - 1 and not found.sampling_covariance(values).any()
    close(found.weights @ values, brute_shapley(lambda s: table[sum(1 << i for i in s)], count))


@pytest.mark.parametrize("count", [13, 40, 200])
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
