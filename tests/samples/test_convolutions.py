"""The sample methods on a convolutional model, whose CPU form is differentiated twice."""

import jax
import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value.reports.scores import relative_error
from tests.toys import KEY

pytestmark = pytest.mark.slow


NET = fv.models.CNN(3, channels=(2,), kernel=3, hidden=4)
X, Y = np.random.default_rng(0).normal(size=(16, 6, 6, 1)).astype("f4"), np.arange(16) % 3


@pytest.mark.parametrize("variant", ["exact", "corrected", "sweep"])
def test_against_grad_through_two_full_batch_rounds_on_native_convolutions(variant):
    params, validation = jax.jit(NET.init)(KEY, X), (X[8:], Y[8:])

    def summed_loss(weights):
        model, total = params, 0
        for _ in range(2):
            slope = jax.grad(lambda p: weights @ fv.cross_entropy(NET.apply(p, X[:8]), Y[:8]) / 8)
            model = jax.tree.map(lambda p, g: p - 0.05 * g, model, slope(model))
            total -= fv.negative_loss(NET.apply(model, X[8:]), Y[8:])
        return total

    expected = -jax.jit(jax.grad(summed_loss))(np.ones(8, "f4"))
    fed = fv.fedavg(NET.apply, learning_rate=0.05, batch_size=8, local_epochs=1)
    start = fed, params, fv.Clients.from_arrays([(X[:3], Y[:3]), (X[3:8], Y[3:8])]), validation, KEY
    if variant == "exact":
        found = fv.exact_influence(*start, rounds=2, target="trajectory")
    else:
        found = fv.ripple_shapley(*start, rounds=2, variant=variant)
    assert relative_error(found.values, expected) < (1e-4 if variant == "exact" else 0.1)
