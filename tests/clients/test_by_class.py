import jax
import numpy as np
import pytest

import fedjax_value as fv
from tests.toys import (
    KEY,
    VALIDATION,
    brute_shapley,
    close,
    flat,
    network,
    numpy_outputs,
    round_game,
    round_parts,
)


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


@pytest.mark.slow
def test_a_linear_method_s_columns_add_up_to_its_values():
    game = round_game(*round_parts(4, scale=1.0), metric=fv.accuracy)
    for method in (fv.duo_shapley, lambda game: fv.surrogate_shapley(game, KEY)):
        close(fv.values_by_class(method, game).values.sum(1), method(game).values)


@pytest.mark.parametrize("rows", [None, 4])
def test_cosines_agree_with_each_class_own_gradient_at_any_scale(rows):
    params, updates, sizes = round_parts(4)
    x, y = (part[VALIDATION[1] != 1] for part in VALIDATION)  # Class 1 has no row.
    vectors = np.stack([flat({k: u[i] for k, u in updates.items()}) for i in range(4)])
    expected = np.zeros((4, 3))
    gradient = jax.jit(jax.grad(lambda p, rows: fv.cross_entropy(network(p, x), y) @ rows))
    for c in (0, 2):
        descent = -flat(gradient(params, y == c))
        expected[:3, c] = (vectors @ descent / np.linalg.norm(vectors, axis=1))[:3]
        expected[:, c] /= np.linalg.norm(descent)
    scales = np.array([1, 1e30, 1e-30, 0], "f4")
    updates = {k: (u.T * scales).T for k, u in updates.items()}
    game = fv.RoundGame(network, params, updates, sizes, (x, y), execution=fv.Execution(rows=rows))
    found = jax.jit(fv.class_alignment)(game)
    close([found.info["by_class"], found.values], [expected, expected.max(1)])


def test_the_screen_rewards_helping_the_same_class_again():
    def seen(cosines, excluded=(False, False, False)):
        cosines = np.array(cosines)
        info = {"by_class": cosines}
        return fv.Estimate(cosines.max(1), np.zeros(3), np.array(excluded), 1, info)

    screen = fv.Screen.start(4, 2).record(seen([[0.8, 0], [0.8, 0], [0.5, 0]]), np.arange(3))
    again = seen([[0, 0.8], [0.8, 0], [9, 9]], (False, False, True))
    close(screen.record(again, np.array([1, 0, 2])).scores, [0.8, 0.4, 0.5, 0])
