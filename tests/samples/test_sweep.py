"""`sweep` under optimisers, against exact influence and against their formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_value as fv
from fedjax_value.reports.scores import relative_error
from fedjax_value.samples import optimizers
from fedjax_value.samples.client import ClientSide
from tests.samples.problems import regression, squared
from tests.toys import KEY, close, samples

pytestmark = pytest.mark.slow


# The last feature is always 0, like an image's corner: there Adam takes the root of 0.
DATA = [
    (x * np.float32([1, 3, 0.3, 0]), y.astype("f4"))
    for x, y in map(samples, (20, 30, 25), range(3))
]
CLIENTS, START, BOTH = fv.Clients.from_arrays(DATA[:2]), jnp.zeros(4), jnp.arange(2)


def problem(**options):
    options = {"batch_size": 30, "local_epochs": 1, "loss": squared} | options
    return fv.fedavg(regression, **options), START, CLIENTS, DATA[2], KEY


def test_with_one_full_step_on_a_quadratic_it_is_exact_through_fedadam_and_resumes(tmp_path):
    arguments = problem(learning_rate=0.02, server_optimizer=optax.adam(0.1, eps=0.01))
    for _ in range(2):
        saved = {"rounds": 4, "checkpoint": tmp_path / "exact"}
        exact = fv.exact_influence(*arguments, target="trajectory", **saved)
        found = fv.ripple_shapley(*arguments, rounds=4, variant="sweep", checkpoint=tmp_path)
        assert relative_error(found.values, exact.values) < 1e-4


@pytest.mark.parametrize(
    "options, error",
    [
        ({"optimizer": optax.sgd(0.001, momentum=0.8), "proximal": 5.0}, 0.3),
        ({"optimizer": optax.adam(0.005, eps_root=1e-8)}, 0.5),  # A sample's part in v is left out.
    ],
)
def test_it_follows_exact_influence_under_a_local_optimiser(options, error):
    arguments = problem(batch_size=5, local_epochs=6, **options)
    exact = fv.exact_influence(*arguments, rounds=6, target="trajectory")
    found = fv.ripple_shapley(*arguments, rounds=6, variant="sweep")
    assert relative_error(found.values, exact.values) < error


def test_the_rates_of_adam_and_of_momentum_are_those_of_their_formulas():
    def probed(optimizer):
        fed = problem(optimizer=optimizer, local_epochs=32)[0]
        task = jax.tree.map(lambda leaf: leaf[1], fed.tasks(fed.init(START, KEY), CLIENTS, BOTH))
        return optimizers.client_rates(ClientSide(fed.local, CLIENTS, START, 32), (task, START))

    (x, y), steps = DATA[1], np.arange(1, 33)
    built_up = np.average((1 - 0.9**steps) / 0.1, weights=steps)
    close(probed(optax.sgd(0.1, momentum=0.9)), [0.1 * built_up] * 3 + [0])
    # A steady gradient g moves Adam by ηg/(|g| + ε), whose slope is ηε/(|g| + ε)².
    slopes = 0.1 * 2 / (np.abs(y @ x / len(y)) + 2) ** 2
    close(probed(optax.adam(0.1, eps=2)), slopes * [1, 1, 1, 0], 1e-4)


@pytest.mark.parametrize(
    "optimizer", [optax.polyak_sgd(), optax.chain(optax.centralize(), optax.sgd(0.1))]
)
def test_an_optimiser_without_such_rates_is_refused_with_the_alternative(optimizer):
    fed = fv.fedavg(lambda w, x: (x @ w).sum(1), optimizer=optimizer, loss=squared)
    with pytest.raises(fv.InputError, match=r"each parameter by itself.*exact_influence"):
        fv.ripple_shapley(fed, jnp.ones((4, 2)), CLIENTS, DATA[2], KEY, variant="sweep")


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
