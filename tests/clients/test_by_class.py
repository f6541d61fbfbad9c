import numpy as np
import pytest

import fedjax_value as fv
from tests.toys import KEY, VALIDATION, brute_shapley, close, numpy_outputs, round_game, round_parts

pytestmark = pytest.mark.slow


def test_each_column_is_the_shapley_value_of_that_class_s_share_of_the_accuracy():
    params, updates, sizes = parts = round_parts(4, scale=1.0)

    def share(members, label):
        weights = np.isin(np.arange(4), members) * sizes
        z = numpy_outputs(params, updates, weights / max(weights.sum(), 1))
        return np.mean((z.argmax(1) == label) & (VALIDATION[1] == label))

    game = round_game(*parts, metric=fv.accuracy)
    found = fv.values_by_class(fv.exact_shapley, game)
    close(
        found.values.T, np.array([brute_shapley(lambda s, c=c: share(s, c), 4) for c in range(3)])
    )
    assert found.evaluations == 16
    for method in (fv.duo_shapley, lambda game: fv.surrogate_shapley(game, KEY)):
        close(fv.values_by_class(method, game).values.sum(1), method(game).values)


def test_a_numpy_model_gets_the_same_values_and_a_broken_client_none():
    params, updates, sizes = round_parts(4)
    updates["b"][2, 0] = np.nan

    def apply(p, x):
        return np.tanh(x @ p["u"]) @ p["w"] + p["b"]

    game = fv.host_game(apply, params, updates, sizes, VALIDATION, metric=fv.negative_loss)
    found, expected = fv.duo_shapley(game), fv.duo_shapley(round_game(params, updates, sizes))
    close(found, expected)
    assert found.excluded.tolist() == [False, False, True, False]
