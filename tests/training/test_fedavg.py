import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_value as fv
from fedjax_value.core.trees import take
from tests.toys import KEY, VALIDATION, close, federation, flat, linear, model, samples


def numpy_step(params, x, y, weights, rate):
    z = x @ params["w"] + params["b"]
    error = np.exp(z - np.logaddexp.reduce(z, axis=1, keepdims=True)) - np.eye(3)[y]
    error *= weights[:, None] / len(y)
    return {"w": params["w"] - rate * x.T @ error, "b": params["b"] - rate * error.sum(0)}


@pytest.mark.parametrize("execution", [fv.Execution("cpu"), fv.Execution("vmap", chunk=2)])
def test_a_round_equals_unpadded_sgd_in_numpy(execution):
    clients, params = federation([1, 3, 33]), model()
    weights = np.random.default_rng(0).uniform(0, 2, 37)
    fed = fv.fedavg(linear, learning_rate=0.3, batch_size=32, local_epochs=2, execution=execution)
    state = fed.init(params, KEY)
    after, round = fed.step(state, clients, sample_weights=weights)

    x, y, models = np.asarray(clients.x), np.asarray(clients.y), []
    tasks, batch_of = fed.tasks(state, clients, jnp.arange(3)), jax.jit(fed.local.batch)
    for client, own in enumerate(np.split(np.arange(37), [1, 4])):
        local, seen = params, []
        for step in range(2 * -(-len(own) // 32)):
            batch = batch_of(clients, take(tasks, client), step, None)
            rows = np.asarray(batch.rows)[np.asarray(batch.mask)]
            local, seen = numpy_step(local, x[rows], y[rows], weights[rows], 0.3), [*seen, *rows]
        assert sorted(seen[: len(own)]) == sorted(seen[len(own) :]) == list(own)
        models.append(flat(local))
        close(take(round.updates, client), flat(local) - flat(params))
    assert seen[:33] != seen[33:]
    close(after.params, np.average(models, axis=0, weights=[1, 3, 33]))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.adamw(0.05), optax.polyak_sgd(0.5)])
def test_any_optimiser_starts_afresh_each_round(optimizer):
    (x, y), expected = samples(6), model()
    fed = fv.fedavg(linear, batch_size=8, local_epochs=3, optimizer=optimizer)
    run = fv.simulate(fed, expected, federation([6]), KEY, rounds=2)

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(lambda p: -fv.negative_loss(linear(p, x), y))(params)
        change, state = optimizer.update(grad, state, params, value=value)
        return optax.apply_updates(params, change), state

    for _ in range(2):
        state = optimizer.init(expected)
        for _ in range(3):
            expected, state = step(expected, state)
    close(run.params, expected)


@pytest.mark.slow
def test_a_client_s_update_depends_on_its_id_and_not_on_its_company():
    clients, fed = federation([9, 14, 12], [7, 42, "a"]), fv.fedavg(linear, batch_size=4)
    state = fed.init(model(), KEY)
    whole = fed.train(state, clients).updates
    close(fed.train(state, clients.subset(["a", 7])).updates, take(whole, np.array([2, 0])), 1e-7)
    close(fed.train(state, clients, clients.positions([42])).updates, take(whole, 1), 1e-7)
    renamed = fed.train(state, federation([9, 14, 12])).updates
    assert np.abs(flat(renamed) - flat(whole)).max() > 1e-5


def test_cohorts_are_uniform_and_keyed_on_ids():
    clients, fed = federation([1] * 10), fv.fedavg(linear, participation=0.3)
    state = fed.init(model(), KEY)

    def cohorts(clients):
        draw = jax.vmap(lambda t: fed.select(dataclasses.replace(state, round=t), clients))
        return np.sort(np.array(clients.ids)[draw(jnp.arange(2000))])

    drawn = cohorts(clients)
    assert (np.diff(drawn) > 0).all() and drawn.shape == (2000, 3)
    close(np.bincount(drawn.ravel()) / 2000, np.full(10, 0.3), 0.035)
    assert (cohorts(clients.subset(range(9, -1, -1))) == drawn).all()


def test_aggregation_ignores_excluded_clients_and_takes_relative_weights():
    fed = fv.fedavg(linear)
    state = fed.init(model(), KEY)
    round = fed.train(state, federation([0, 5, 50, 4]))
    broken = round.updates | {"b": round.updates["b"].at[3, 0].set(jnp.inf)}
    round, (first, second) = (
        dataclasses.replace(round, updates=broken),
        (flat(take(round.updates, i)) for i in (1, 2)),
    )
    close(fed.aggregate(state, round).params, flat(model()) + (first + 10 * second) / 11)
    weighted = fed.aggregate(state, round, [9, 3, 1, 9], scale=0.5)
    close(weighted.params, flat(model()) + (3 * first + second) / 8)
    close(fed.aggregate(state, round, [1, 0, 0, 1]).params, model(), 0)


@pytest.mark.slow
def test_leaves_of_other_types_keep_their_type_and_meaning():
    def apply(p, x):
        x = jnp.where(p["use"], x[:, p["order"]], 0) * p["gain"]
        return x @ p["w"] + p["b"]

    params = {
        "w": jnp.asarray(model()["w"], jnp.bfloat16),
        "b": model()["b"].astype("f2"),
        "gain": 1.0,
        "order": np.array([3, 2, 1, 0]),
        "use": np.array([True, True, False, True]),
        "key": KEY,
    }

    def value(round, key):
        parts = round.params, round.updates, round.sizes
        return fv.duo_shapley(fv.RoundGame(apply, *parts, VALIDATION, metric=fv.negative_loss))

    fed = fv.fedavg(apply, learning_rate=0.1)
    run = fv.simulate(fed, params, federation([20, 9]), KEY, rounds=2, value=value)
    assert (run.params["w"].dtype, run.params["b"].dtype) == (jnp.bfloat16, jnp.float16)
    assert run.params["order"].tolist() == [3, 2, 1, 0] and run.params["key"] == KEY
    assert run.params["use"].tolist() == [True, True, False, True]
    assert (run.ledger.total > 0).all()


@pytest.mark.slow
def test_steps_run_under_scan_and_vmap_over_rates():
    clients = federation([5, 8, 6])

    def final(rate):
        fed = fv.fedavg(linear, learning_rate=rate, participation=0.7)
        state = fed.init(model(), KEY)
        return jax.lax.scan(lambda s, _: (fed.step(s, clients)[0], None), state, length=3)[0].params

    fed = fv.fedavg(linear, learning_rate=0.2, participation=0.7)
    expected = fv.simulate(fed, model(), clients, KEY, rounds=3).params
    close(take(jax.jit(jax.vmap(final))(jnp.array([0.1, 0.2])), 1), expected)


@pytest.mark.parametrize(
    "options, labels, call, message",
    [
        ({}, [0, 3], {}, "label 3 is out of range"),
        ({}, np.eye(3)[:2], {}, "one-hot"),
        ({}, [0, 1], {"cohort": [1]}, "outside 0 to 0"),
        ({}, [0, 1], {"cohort": [0, 0]}, "twice"),
        ({}, [0, 1], {"cohort": ["a"]}, r"positions\(ids\)"),
        ({}, [0, 1], {"sample_weights": [1]}, "hold 2 samples"),
        ({"batch_size": 0}, [0, 1], {}, "batch_size"),
        ({"participation": 1.5}, [0, 1], {}, "participation"),
        ({"loss": fv.negative_loss}, [0, 1], {}, "one number a sample"),
        ({"execution": fv.Execution(memory=10)}, [0, 1], {}, "over the memory budget"),
    ],
)
def test_bad_input(options, labels, call, message):
    with pytest.raises(fv.InputError, match=message):
        fed = fv.fedavg(linear, **options)
        clients = fv.Clients.from_arrays([(samples(2)[0], labels)])
        fed.train(fed.init(model(), KEY), clients, **call)
