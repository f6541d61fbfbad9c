import jax
import numpy as np
import pytest

import fedjax_value as fv
from tests.toys import KEY


@pytest.mark.parametrize(
    "net, image, count",
    [
        (fv.models.duo_cnn(), (28, 28, 1), 582_026),
        (fv.models.duo_cnn(), (32, 32, 3), 878_538),
        (fv.models.MLP(), (28, 28, 1), 785 * 64 + 65 * 10),
        (fv.models.ripple_cnn(), (32, 32, 3), 28 * 16 + 145 * 32 + 1153 * 512 + 513 * 10),
    ],
)
def test_parameter_counts(net, image, count):
    params = jax.eval_shape(net.init, KEY, np.zeros((1, *image), "f4"))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


@pytest.mark.parametrize("shape", [(1, 15, 15, 1), (1, 784)])
def test_inputs_that_a_cnn_cannot_take(shape):
    with pytest.raises(fv.InputError, match="at least 16×16"):
        fv.models.duo_cnn().init(KEY, np.zeros(shape, "f4"))
