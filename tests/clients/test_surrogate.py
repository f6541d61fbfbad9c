import functools
import itertools

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import fedjax_value as fv
from fedjax_value.core.trees import take
from fedjax_value.reports.scores import relative_error
from tests.toys import (
    KEY,
    VALIDATION,
    close,
    flat,
    linear,
    numpy_outputs,
    round_game,
    round_parts,
)


def gain(game):
    return np.diff(game.ends())


def dense_interpolant(params, updates, sizes, masks):
    """The cubic spline's saddle-point system, in float64."""
    count = len(sizes)
    vectors = np.stack([flat(take(updates, i)) for i in range(count)])
    measured = np.vstack([np.eye(count), 1 - np.eye(count), np.ones(count)])
    known, asked = (m * sizes / (m @ sizes)[:, None] for m in (measured, masks))

    def cubic(a, b):
        return np.linalg.norm((a[:, None] - b) @ vectors, axis=-1) ** 3

    system = np.block([[cubic(known, known), known], [known.T, np.zeros((count, count))]])
    outputs = np.stack([numpy_outputs(params, updates, row).ravel() for row in known])
    solution = np.linalg.solve(system, np.vstack([outputs, np.zeros_like(outputs[:count])]))
    return (np.hstack([cubic(asked, known), asked]) @ solution).reshape(len(masks), -1, 3)


@pytest.mark.parametrize("count", [6, 150])
@pytest.mark.slow
def test_the_surrogate_is_the_cubic_spline_even_where_the_points_crowd(count):
    parts = round_parts(count)
    masks = np.array([np.isin(np.arange(count), s) for s in itertools.combinations(range(6), 3)])
    game = round_game(*parts)
    surrogate = fv.surrogate_game(game)
    expected = log_softmax(dense_interpolant(*parts, masks), 2)[:, range(37), VALIDATION[1]].mean(1)
    close(surrogate(masks), expected, 5e-3)


@pytest.mark.slow
def test_it_is_exact_where_outputs_are_linear_in_the_weights_whatever_the_metric():
    params, updates, sizes = round_parts(6)
    game = fv.RoundGame(linear, params, updates, sizes, VALIDATION)
    estimate = fv.surrogate_shapley(game, KEY)
    close(estimate.values, fv.exact_shapley(game).values)
    assert estimate.evaluations == 14 and not estimate.stderr.any()


@pytest.mark.slow
def test_refining_helps_until_every_coalition_is_known():
    game = round_game(*round_parts(6))
    exact = fv.exact_shapley(game).values
    found = [fv.surrogate_shapley(game, KEY, refine=k) for k in (0, 12, 80)]
    errors = [relative_error(estimate.values, exact) for estimate in found]
    assert errors[0] > errors[1] > 1e-4 > errors[2]
    assert [estimate.evaluations for estimate in found] == [14, 26, 64]
    close([estimate.values.sum() for estimate in found], [gain(game)] * 3)


@pytest.mark.slow
def test_above_14_clients_it_samples_within_its_errors_and_ignores_the_excluded():
    params, updates, sizes = round_parts(17)
    sizes[[2, 9]] = 0
    game = fv.RoundGame(linear, params, updates, sizes, VALIDATION, metric=fv.negative_loss)
    kept = np.flatnonzero(sizes)
    small = fv.RoundGame(
        linear, params, take(updates, kept), sizes[kept], VALIDATION, metric=fv.negative_loss
    )
    exact = fv.exact_shapley(small).values
    draws = [fv.surrogate_shapley(small, jax.random.key(s), sweeps=6) for s in range(20)]
    assert 0.88 < np.mean([np.abs(e.values - exact) <= 1.96 * e.stderr for e in draws]) < 0.995
    padded = jax.device_get(jax.jit(lambda g: fv.surrogate_shapley(g, KEY, sweeps=6))(game))
    close([padded.values[kept], padded.stderr[kept]], [draws[0].values, draws[0].stderr])
    close(padded.values.sum(), gain(game))


@pytest.mark.slow
def test_debiased_values_are_unbiased_and_their_intervals_cover():
    game = round_game(*round_parts(7, scale=0.8))
    exact = fv.exact_shapley(game).values
    draw = functools.partial(fv.surrogate_shapley, game, debias=70)
    found = jax.device_get(jax.lax.map(draw, jax.random.split(KEY, 200)))
    assert (np.abs(found.values.mean(0) - exact) < 4 * found.values.std(0) / np.sqrt(200)).all()
    assert 0.90 <= (np.abs(found.values - exact) <= 1.96 * found.stderr).mean() <= 0.99
    assert found.evaluations.max() <= 16 + 70
    close(found.values.sum(1), np.full(200, gain(game)))


def test_twins_and_a_tiny_client():
    params, updates, _ = round_parts(6, scale=0.1)
    updates = {name: update[[0, 0, 2, 3, 4, 5]] for name, update in updates.items()}
    game = round_game(params, updates, np.array([1e5, 1e5, 1, 3e5, 2e4, 1e5]))
    values = fv.surrogate_shapley(game, KEY).values
    close(values[0], values[1])
    assert relative_error(values, fv.exact_shapley(game).values) < 0.05


@pytest.mark.slow
def test_the_self_check_passes_small_steps_and_warns_of_wild_ones():
    calm = fv.surrogate_shapley(round_game(*round_parts(8, scale=0.05)), KEY, check=8)
    assert calm.info["trusted"] and 18 < calm.evaluations <= 26
    with pytest.warns(fv.ValuationWarning, match="failed its self-check"):
        wild = fv.surrogate_shapley(
            round_game(*round_parts(8, scale=5), metric=fv.accuracy), KEY, check=8
        )
    assert not wild.info["trusted"]


@pytest.mark.slow
def test_masked_logits_change_nothing_and_other_infinities_warn():
    params, updates, sizes = round_parts(6)
    gram = round_game(params, updates, sizes).gram

    def with_extra_class(logit):
        def outputs(weights):
            found = [numpy_outputs(params, updates, row) for row in weights]
            return np.dstack([found, np.tile(logit(weights)[:, None], 37)])

        return fv.OutputGame(outputs, sizes, VALIDATION[1], gram=gram, host=True)

    masked, low = (with_extra_class(lambda w, z=z: np.full(len(w), z)) for z in (-np.inf, -99))
    close(fv.surrogate_shapley(masked, KEY).values, fv.surrogate_shapley(low, KEY).values)
    overflowing = with_extra_class(lambda weights: np.where(weights[:, 0] < 1, -9, -np.inf))
    with pytest.warns(fv.ValuationWarning, match="outputs are not finite"):
        assert not fv.surrogate_shapley(overflowing, KEY).info["trusted"]


def test_refusals_say_what_to_pass():
    with pytest.raises(fv.InputError, match="pass debias=10 or more"):
        fv.surrogate_shapley(round_game(*round_parts(6)), KEY, debias=9)
    with pytest.raises(fv.InputError, match="pass a RoundGame or an OutputGame"):
        fv.surrogate_shapley(fv.Game(np.sum, 3), KEY)


@pytest.mark.slow
def test_one_client_that_dwarfs_the_others():
    params, updates, sizes = round_parts(8, 1, scale=0.03)
    game = round_game(params, updates, sizes * np.append(1e5, np.ones(7)))
    truth, found = fv.exact_shapley(game).values, fv.surrogate_shapley(game, KEY).values
    assert np.linalg.norm(found - truth) < 0.05 * np.linalg.norm(truth)
    with pytest.raises(fv.InputError, match="of the samples"):
        fv.surrogate_shapley(round_game(params, updates, sizes * np.append(1e7, np.ones(7))), KEY)
