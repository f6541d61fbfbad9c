import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_value as fv
from fedjax_value.core.trees import take
from fedjax_value.reports.scores import relative_error
from fedjax_value.samples.influence import _Reverse
from tests.toys import KEY, VALIDATION, close, federation, model, network

pytestmark = pytest.mark.slow


CLIENTS = federation([3, 6, 5])


def centred(params, x):
    return network(params, x - params["mean"] * params["gain"])


def train_centred(params, x, key, mask):
    """A running statistic that depends on a trained leaf, and dropout."""
    mean = (x * mask[:, None]).sum(0) / mask.sum() * params["gain"]
    dropped = x * jax.random.bernoulli(key, 0.8, x.shape)
    return network(params, dropped - mean), params | {"mean": (params["mean"] + mean) / 2}


STATEFUL = fv.Model(centred, train_centred, lambda params: {k: k != "mean" for k in params})
SERVER = optax.adamw(0.1, eps=0.1, eps_root=1e-6, weight_decay=1)
PARAMS = model(hidden=True) | {"mean": np.zeros(4, "f4"), "gain": np.float32(1)}


def loss(fed, params):
    return -fv.negative_loss(fed.local.model.apply(params, VALIDATION[0]), VALIDATION[1])


def unrolled(fed, weights, rounds):
    """The validation loss after each round, by static loops that `jax.grad` can reverse."""
    params, losses = jax.tree.map(jnp.asarray, PARAMS), []
    server = fed.server_optimizer
    memory = server and server.init(params)
    for t in range(rounds):
        with jax.ensure_compile_time_eval():
            state = fv.State(None, KEY, jnp.int32(t))
            tasks = fed.tasks(state, CLIENTS, fed.select(state, CLIENTS))
        sizes, models = np.asarray(tasks.size), []
        for slot, size in enumerate(sizes):

            def step(progress, number, task=take(tasks, slot)):  # noqa: B008
                return fed.local.step(progress, fed.local.batch(CLIENTS, task, number, weights)), 0

            steps = jnp.arange(fed.local.steps(size))
            models.append(jax.lax.scan(step, fed.local.start(params), steps)[0][0])
        shares = sizes / sizes.sum()
        mean = jax.tree.map(lambda *p, s=shares: jnp.tensordot(s, jnp.stack(p), 1), *models)
        if server:
            change, memory = server.update(optax.tree.sub(params, mean), memory, params)
        params = optax.apply_updates(params, change) if server else mean
        losses.append(loss(fed, params))
    return jnp.stack(losses)


@pytest.mark.parametrize(
    "apply, target, options",
    [
        (network, "final", {}),
        (network, "final", {"proximal": 1.5, "server_optimizer": SERVER}),
        (network, "final", {"optimizer": optax.adam(0.05, eps_root=1e-6)}),
        (STATEFUL, "trajectory", {"optimizer": optax.sgd(0.1, momentum=0.9)}),
        (network, "trajectory", {"execution": fv.Execution("vmap", memory=5000)}),  # In stretches.
    ],
)
def test_against_grad_through_an_unrolled_run(apply, target, options):
    fed = fv.fedavg(
        apply, learning_rate=0.3, batch_size=4, local_epochs=3, participation=0.7, **options
    )
    counted = jnp.array([target == "trajectory", 1])
    expected = -jax.jit(jax.grad(lambda w: counted @ unrolled(fed, w, 2)))(jnp.ones(14))
    found = fv.exact_influence(fed, PARAMS, CLIENTS, VALIDATION, KEY, rounds=2, target=target)
    assert relative_error(found.values, expected) < 1e-4
    close(found.params, fv.simulate(fed, PARAMS, CLIENTS, KEY, rounds=2).params, 0)


def test_against_real_retraining_with_a_nudged_weight():
    fed = fv.fedavg(network, learning_rate=0.3, batch_size=4, local_epochs=3)

    def final(weights):
        return loss(
            fed, fv.simulate(fed, PARAMS, CLIENTS, KEY, rounds=3, sample_weights=weights).params
        )

    rises = [(final(1 - nudge) - final(1 + nudge)) / 0.04 for nudge in 0.02 * np.eye(14)]
    found = fv.exact_influence(fed, PARAMS, CLIENTS, VALIDATION, KEY, rounds=3)
    assert relative_error(found.values, rises) < 2e-3


def test_adam_without_eps_root_is_explained():
    """A feature that is always 0, like an image's corner, has a gradient of exactly 0."""
    fed, (x, y) = fv.fedavg(network, optimizer=optax.adam(0.01)), VALIDATION
    clients = fv.Clients.from_arrays([(x * [0, 1, 1, 1], y)])
    with pytest.raises(fv.InputError, match="eps_root > 0"):
        fv.exact_influence(fed, PARAMS, clients, VALIDATION, KEY, rounds=1)


def test_clients_of_unequal_sizes_under_vmap_do_not_select_over_their_tapes():
    fed = fv.fedavg(network, batch_size=1, local_epochs=7, execution=fv.Execution("vmap"))
    state = fed.init(model(hidden=True), KEY)
    reverse = _Reverse.of(fed.local, CLIENTS, state.params, 8)
    pull = jax.vmap(lambda task: reverse.client(state.params, state.params, task))
    text = jax.jit(pull).lower(fed.tasks(state, CLIENTS, jnp.arange(3))).as_text()
    on_tapes = [line for line in text.splitlines() if re.search(r"<(3x42|42x3)x4x4xf32>", line)]
    assert on_tapes and not any("select" in line for line in on_tapes)
