import itertools

import numpy as np
import pytest

import fedjax_value as fv
from tests.toys import VALIDATION, close, numpy_outputs, round_game, round_parts


def test_against_a_numerical_integral_of_finite_differences():
    params, updates, sizes = parts = round_parts(4)
    shares = sizes / sizes.sum()

    def loss(weights):
        z = numpy_outputs(params, updates, weights)
        return (np.logaddexp.reduce(z, axis=1) - z[np.arange(37), VALIDATION[1]]).mean()

    times, steps = (np.arange(200) + 0.5) / 200, 1e-5 * np.diag(shares)
    slopes = [[loss(t * shares - h) - loss(t * shares + h) for h in steps] for t in times]
    values = fv.path_values(round_game(*parts, execution=fv.Execution(rows=10))).values
    close(values, np.mean(slopes, 0) / 2e-5)
    close(values.sum(), loss(0 * shares) - loss(shares))
    at_the_end = [(loss(shares - h) - loss(shares + h)) / 2e-5 for h in steps]
    close(fv.first_order_values(round_game(*parts)).values, at_the_end)


@pytest.mark.slow
def test_thousands_of_clients_take_four_gradients():
    game = round_game(*round_parts(3000))
    estimate = fv.path_values(game)
    assert estimate.evaluations == 4
    close(estimate.values.sum(), np.diff(game.ends()))


def test_it_needs_the_model():
    with pytest.raises(fv.InputError, match="pass a RoundGame"):
        fv.path_values(fv.Game(np.sum, 2))


def test_the_fit_is_as_good_as_a_search_of_the_whole_simplex():
    params, updates, sizes = round_parts(3, scale=1.0)
    outputs = np.stack([numpy_outputs(params, updates, row) for row in np.eye(3)])

    def loss(weights):
        z = np.tensordot(np.asarray(weights, float), outputs, 1)
        return (np.logaddexp.reduce(z, 1) - z[np.arange(len(z)), VALIDATION[1]]).mean()

    grid = [(a, b, 50 - a - b) for a, b in itertools.product(range(51), repeat=2) if a + b <= 50]
    best, first = min(loss(np.array(point) / 50) for point in grid), loss(sizes / sizes.sum())
    found = fv.fitted_weights(round_game(params, updates, sizes))
    close(found.values.sum(), 1)
    assert found.evaluations == 4 and loss(found.values) - best < 0.1 * (first - best)


@pytest.mark.slow
def test_masked_logits_and_a_model_that_overflows_leave_the_others_weights_alone():
    table = np.random.default_rng(0).normal(size=(3, 37, 3)).astype("f4")

    def weights(outputs, sizes):
        def lookup(mixtures):
            return np.where(mixtures.any(1)[:, None, None], outputs[mixtures.argmax(1)], outputs[0])

        return fv.fitted_weights(fv.OutputGame(lookup, sizes, VALIDATION[1], host=True)).values

    masked = np.concatenate([table, np.full((3, 37, 1), -np.inf, "f4")], -1)
    masked[2, 5, 0] = np.inf
    close(weights(masked, [4, 6, 9]), np.append(weights(table[:2], [4, 6]), 0), 1e-4)
