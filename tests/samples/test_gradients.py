import jax
import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value.core import trees
from tests.toys import VALIDATION, close, linear, model, network

pytestmark = pytest.mark.slow


X, Y = VALIDATION


@pytest.mark.parametrize("execution", [fv.Execution(), fv.Execution("vmap", chunk=5)])
def test_per_sample_gradients_against_the_formula(execution):
    params = model() | {"count": 3}
    error = np.asarray(jax.nn.softmax(linear(params, X))) - np.eye(3)[Y]
    expected = {"b": error, "count": np.zeros(37), "w": X[:, :, None] * error[:, None]}
    close(fv.per_sample_gradients(linear, params, X, Y, execution=execution), expected)


def test_hvp_against_the_dense_hessian():
    params, vector = trees.as_arrays((model(hidden=True), model(1, hidden=True)))

    def loss(params):
        return fv.cross_entropy(network(params, X), Y).mean()

    dense = jax.hessian(lambda flat: loss(trees.unravel(params, flat)))(trees.ravel(params))
    close(fv.hvp(loss, params, vector), dense @ trees.ravel(vector))
