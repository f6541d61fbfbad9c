"""The benchmarks' baseline must compute what we compute."""

import jax
import numpy as np
import pytest

import fedjax_value as fv
from tests.toys import KEY, close

torch = pytest.importorskip("torch", reason="needs the bench extra")

from experiments.benchmarks import torch_loop  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data():
    return fv.load_dataset()


def test_the_same_accuracy_with_no_convolution(data):
    net, x = fv.models.MLP(), data.scale(data.x_test[:100])
    params = jax.jit(net.init)(KEY, x[:1])
    loop, ours = torch_loop.Loop(params), np.argmax(jax.jit(net.apply)(params, x), 1)
    assert loop.accuracy(torch_loop.vector(params), loop.tensors(x, ours)) == 1


def test_the_same_updates_and_the_same_values(data):
    net = fv.models.ripple_cnn()
    parts = [(data.scale(data.x_train[a:b]), data.y_train[a:b]) for a, b in [(0, 9), (9, 30)]]
    validation = data.scale(data.x_test[:100]), data.y_test[:100]
    params = jax.jit(net.init)(KEY, validation[0][:1])
    fed = fv.fedavg(net.apply, learning_rate=0.05, batch_size=32, local_epochs=3)
    round = fed.train(fed.init(params, KEY), fv.Clients.from_arrays(parts))
    game = fv.RoundGame(net.apply, params, round.updates, round.sizes, validation)

    loop, start = torch_loop.Loop(params, channels_last=True), torch_loop.vector(params)
    updates = loop.train(start, [loop.tensors(*part) for part in parts], 0.05, 32, epochs=3)
    close(updates.numpy(), torch_loop.matrix(jax.device_get(round.updates)).numpy(), 1e-4)
    values = loop.duo(start, updates, torch.tensor([9.0, 21]), loop.tensors(*validation), 1.0)
    close(values, fv.duo_shapley(game).values, 1e-4)
