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


def test_thousands_of_clients_take_four_gradients():
    game = round_game(*round_parts(3000))
    estimate = fv.path_values(game)
    assert estimate.evaluations == 4
    close(estimate.values.sum(), np.diff(game(np.arange(2)[:, None] > np.zeros(3000))))


def test_it_needs_the_model():
    with pytest.raises(fv.InputError, match="pass a RoundGame"):
        fv.path_values(fv.Game(np.sum, 2))
