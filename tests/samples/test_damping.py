"""A client's damping against dense algebra, and what it gains `corrected`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value.reports.scores import relative_error
from fedjax_value.samples.curvature import short_lanczos
from tests.samples.test_optimizers import regression, squared
from tests.toys import KEY, close


@pytest.mark.parametrize("spectrum", [np.geomspace(0.01, 3, 40), np.arange(40) % 3, np.zeros(40)])
def test_a_short_run_applies_a_function_of_the_operator_also_past_a_breakdown(spectrum):
    start, diagonal = np.linspace(1, 2, 40, dtype="f4"), jnp.float32(spectrum)
    values, rotation, basis = jax.jit(lambda u: short_lanczos(lambda v: diagonal * v, u, 10))(start)
    found = np.linalg.norm(start) * (np.exp(-values) * rotation[:, 0]) @ rotation @ basis
    close(found, np.exp(-spectrum) * start, 1e-4)


@pytest.mark.slow
def test_sweep_tells_a_round_s_last_samples_from_its_first():
    """Each step leaves 0.7 of a change, so a sample's effect depends on when it was used."""
    y = np.random.default_rng(0).normal(size=12).astype("f4")
    fed = fv.fedavg(regression, learning_rate=0.3, batch_size=1, local_epochs=1, loss=squared)
    ones = np.ones((12, 1), "f4")
    arguments = fed, jnp.zeros(1), fv.Clients.from_arrays([(ones, 9 * y)]), (ones, y + 30), KEY
    exact = fv.exact_influence(*arguments, rounds=1).values
    found = fv.ripple_shapley(*arguments, rounds=1, variant="sweep").values
    unordered = fv.ripple_shapley(*arguments, rounds=1).values
    assert relative_error(found, exact) < relative_error(unordered, exact) / 2


@pytest.mark.slow
def test_corrected_damps_a_sample_by_its_own_client_s_curvature():
    """Each client is curved only where the other is flat, so their mean suits neither."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(3, 20, 4)).astype("f4"), rng.normal(size=(3, 20)).astype("f4")
    clients = fv.Clients.from_arrays([(x[0] * [2, 2, 0, 0], y[0]), (x[1] * [0, 0, 2, 2], y[1])])
    fed = fv.fedavg(regression, learning_rate=0.05, batch_size=20, local_epochs=40, loss=squared)
    arguments = fed, jnp.zeros(4), clients, (x[2], y[2]), KEY
    exact = fv.exact_influence(*arguments, rounds=1)
    assert relative_error(fv.ripple_shapley(*arguments, rounds=1).values, exact.values) < 0.02
