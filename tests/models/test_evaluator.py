import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from tests.toys import close

RNG = np.random.default_rng(0)
X, KERNEL = RNG.standard_normal((410, 6, 2), "f4"), RNG.standard_normal((6, 2, 3), "f4")
Y = np.where(np.arange(410) % 9, (np.einsum("nwc,wco->no", X, KERNEL) + X[:, :3, 0]).argmax(1), -1)
ROWS = []


def convolution(kernel, x):
    jax.debug.callback(lambda x: ROWS.append(len(x)), x)
    layout = "NWC", "WIO", "NWC"
    return jax.lax.conv_general_dilated(x, kernel, (1,), "VALID", dimension_numbers=layout)[:, 0]


def leave_one_out(updates, sizes, apply=convolution, metric=fv.accuracy, **switch):
    execution = fv.Execution("cpu", **switch)
    game = fv.RoundGame(apply, KERNEL, updates, sizes, (X, Y), metric=metric, execution=execution)
    ROWS.clear()
    return np.asarray(fv.leave_one_out(game).values), sum(ROWS)


@pytest.mark.parametrize("metric", [fv.accuracy, fv.balanced_accuracy])
@pytest.mark.slow
def test_skipping_rows_gives_the_values_of_evaluating_all(metric):
    for seed, wild in enumerate([1, 1, 30, 1e37]):
        updates = np.random.default_rng(seed).standard_normal((12, 6, 2, 3), "f4") / 3
        updates[3] *= wild
        sizes = np.arange(12) + 5 * (np.arange(12) > 0)
        every, all_rows = leave_one_out(updates, sizes, metric=metric)
        found, rows = leave_one_out(updates, sizes, metric=metric, skip_rows=True)
        close(found, every)
        assert every.any() and all_rows == 12 * 410
        assert wild > 1 or rows < all_rows / 2


@pytest.mark.slow
def test_a_model_that_does_not_convolve_may_change_one_far_row_and_is_evaluated_whole():
    def lookup(table, rows):
        return table[rows]

    table = np.stack([np.arange(1, 301), np.zeros(300)], 1).astype("f4")
    updates = jnp.zeros((2, 300, 2)).at[0, -1, 1].set(400)
    validation, asked = (np.arange(300), np.zeros(300, int)), fv.Execution(skip_rows=True)
    game = fv.RoundGame(lookup, table, updates, [1, 1], validation, execution=asked)
    close(fv.leave_one_out(game).values, [0, 1 / 300])


@pytest.mark.slow
def test_by_default_an_update_that_moves_only_the_surest_rows_is_seen():
    x = np.zeros((300, 6, 2), "f4")
    x[:, 0, 0], x[-30:, 0, 1] = np.arange(1, 301), 1
    kernel, updates = np.zeros((6, 2, 3), "f4"), np.zeros((2, 6, 2, 3), "f4")
    kernel[0, 0, 0], updates[1, 0, 1, 2] = 1, 1000
    game = fv.RoundGame(convolution, kernel, updates, [1, 1], (x, np.zeros(300, int)))
    close(fv.leave_one_out(game).values, [0, -0.1])
