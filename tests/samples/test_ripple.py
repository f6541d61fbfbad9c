import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_value as fv
from fedjax_value.core import trees
from fedjax_value.reports.scores import relative_error
from tests.toys import KEY, VALIDATION, close, federation, model, network, samples

pytestmark = pytest.mark.slow


VARIANTS = ["corrected", "sweep", "published"]
FED = fv.fedavg(network, learning_rate=0.1, batch_size=4, local_epochs=2, participation=0.7)
PARAMS, CLIENTS = model(hidden=True), federation([5, 11, 8])
SMALL = {"depth": 3, "rank": 4, "subspace": 8}


def run(variant, fed=FED, clients=CLIENTS, **options):
    options = SMALL | {"rounds": 5, "variant": variant} | options
    return fv.ripple_shapley(fed, PARAMS, clients, VALIDATION, KEY, **options)


def regression(w, x):
    return x @ w


def squared(outputs, y):
    return (outputs - y) ** 2 / 2


@pytest.mark.parametrize("options", [{}, {"replay": True}, {"variant": "sweep"}])
def test_on_a_quadratic_with_one_full_batch_step_they_equal_exact_influence(options):
    data = [(x, y.astype("f4")) for x, y in (samples(n, n) for n in (5, 11, 8, 30))]
    fed = fv.fedavg(
        regression,
        learning_rate=0.1,
        batch_size=16,
        local_epochs=1,
        loss=squared,
        participation=0.7,
    )
    arguments = fed, jnp.zeros(4), fv.Clients.from_arrays(data[:3]), data[3], KEY
    exact = fv.exact_influence(*arguments, rounds=6, target="trajectory")
    found = fv.ripple_shapley(*arguments, rounds=6, rank=4, subspace=4, **options)
    assert relative_error(found.values, exact.values) < 1e-4


def test_many_local_steps_are_what_corrected_corrects():
    fed = fv.fedavg(network, learning_rate=0.05, batch_size=4, local_epochs=6)
    exact = fv.exact_influence(fed, PARAMS, CLIENTS, VALIDATION, KEY, rounds=5, target="trajectory")
    errors = {
        variant: relative_error(
            run(variant, fed, depth=5, rank=31, subspace=31).values, exact.values
        )
        for variant in VARIANTS
    }
    assert 2 * max(errors["corrected"], errors["sweep"]) < errors["published"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_parts_add_up_and_the_model_is_plain_training_s(variant, compilations):
    found = run(variant)
    close(found.params, fv.simulate(FED, PARAMS, CLIENTS, KEY, rounds=5).params, 0)
    close(found.values, found.drop + found.ripple)
    close(found.client_values, [part.sum() for part in np.split(found.values, [5, 16])])
    close(found.client_values, found.by_round.sum(0))
    with compilations() as names:
        run(
            variant,
            fv.fedavg(network, learning_rate=0.2, batch_size=4, local_epochs=2, participation=0.7),
        )
    assert names == []


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_pure_functions_under_scan_in_the_vmap_mode_give_the_same(variant):
    execution = fv.Execution("vmap", chunk=1, rows=20)
    fed = dataclasses.replace(FED, local=dataclasses.replace(FED.local, execution=execution))
    method = fv.ripple(fed, VALIDATION, variant=variant, **SMALL)

    def step(state, _):
        server, round = fed.step(state.server, CLIENTS)
        return method.step(state, CLIENTS, round, server), None

    @jax.jit
    def whole(params):
        state = method.init(fed.init(params, KEY), CLIENTS)
        return method.finalize(jax.lax.scan(step, state, length=5)[0], CLIENTS)

    close(whole(PARAMS).values, run(variant).values, 1e-4)
    with jax.enable_x64():
        assert jax.eval_shape(whole, PARAMS).values.shape == (24,)


@pytest.mark.parametrize("variant", VARIANTS)
def test_values_can_be_read_midway_and_the_state_does_not_grow(variant):
    method, server = fv.ripple(FED, VALIDATION, variant=variant, **SMALL), FED.init(PARAMS, KEY)
    state = method.init(server, CLIENTS)
    size = trees.size(state)
    for number in range(5):
        server, round = FED.step(server, CLIENTS)
        state = method.step(state, CLIENTS, round, server)
        if number in (2, 4):
            close(method.finalize(state, CLIENTS).values, run(variant, rounds=number + 1).values)
    assert trees.size(state) == size


@pytest.mark.parametrize("variant", VARIANTS)
def test_symmetry_and_linearity(variant):
    """Equal samples earn equally; two of them together earn what one of twice the loss does."""

    def scaled(outputs, y):
        return y[:, 1] * squared(outputs, y[:, 0])

    x, y = samples(9)
    y = np.stack([y, np.ones(9)], 1).astype("f4")
    x[1], y[1] = x[0], y[0]
    merged = y * np.stack([np.ones(9), [2, 0] + [1] * 7], 1).astype("f4")
    fed = fv.fedavg(regression, learning_rate=0.05, local_epochs=2, loss=scaled)
    twins, single = (
        fv.ripple_shapley(
            fed,
            jnp.zeros(4),
            fv.Clients.from_arrays([(x, labels)]),
            (x[4:], y[4:]),
            KEY,
            rounds=3,
            variant=variant,
        ).values
        for labels in (y, merged)
    )
    close([twins[0], twins[0] + twins[1], 0], [twins[1], single[0], single[1]])


@pytest.mark.parametrize("variant", VARIANTS)
def test_broken_and_empty_clients_earn_nothing_and_spread_nothing(variant):
    fed, bad = dataclasses.replace(FED, participation=1.0), samples(3)
    bad[0][0, 0] = np.nan
    good = [samples(5), samples(110, 1)]  # The second has more than its part of the curvature draw.
    with pytest.warns(fv.ValuationWarning, match="excluded"):
        found = run(variant, fed, fv.Clients.from_arrays([*good, samples(0), bad]), rounds=3)
    without = run(variant, fed, fv.Clients.from_arrays(good), rounds=3)
    close(found.values, np.pad(without.values, (0, 3)), 1e-4)


def test_sweep_recomputes_the_updates_that_it_has_no_room_for():
    local = dataclasses.replace(FED.local, execution=fv.Execution(memory=2000))
    tight = dataclasses.replace(FED, local=local)
    method = fv.ripple(tight, VALIDATION, variant="sweep", depth=3)
    assert method.init(tight.init(PARAMS, KEY), CLIENTS).blank.updates is None
    close(run("sweep", tight).values, run("sweep").values)
    with pytest.raises(fv.InputError, match="a ripple window of depth 3 would take"):
        run("corrected", tight)


def test_corrected_does_too():
    tight = dataclasses.replace(FED.local, execution=fv.Execution(memory=10_000))
    tight = dataclasses.replace(FED, local=tight)
    assert (
        fv.ripple(tight, VALIDATION, **SMALL).init(FED.init(PARAMS, KEY), CLIENTS).blank.updates
        is None
    )
    close(run("corrected", tight).values, run("corrected").values)


@pytest.mark.parametrize("variant", ["corrected", "published"])
def test_trajectories_from_explicit_gradients_sum_to_the_values(variant):
    found = run(variant, track=[0, 7, 23])
    rows = np.array([0, 7, 23])
    close(found.trajectories[:, 0], found.drop[rows])
    close(found.trajectories[:, 1:].sum(1), found.ripple[rows])


def test_live_prices_go_on_after_a_client_leaves_and_add_up_to_its_samples_values(compilations):
    fed = fv.fedavg(network, learning_rate=0.1, batch_size=16, local_epochs=1)
    method = fv.ripple(fed, VALIDATION, depth=3, rank=31, subspace=31, prices=True)
    server, prices = fed.init(PARAMS, KEY), []
    state = method.init(server, CLIENTS)
    with compilations() as compiled:
        for cohort in ([0, 1, 2], [1, 2], [2], [1, 2]):
            server, round = fed.step(server, CLIENTS, cohort)
            state = method.step(state, CLIENTS, round, server)
            prices.append(state.prices)
    assert compiled.count("jit(live_prices)") == 1
    assert (np.array(prices)[:, 0] != 0).tolist() == [[1, 0], [0, 1], [0, 1], [0, 0]]
    close(np.sum(prices, (0, 2)), method.finalize(state, CLIENTS).client_values, 1e-4)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.sgd(0.1, momentum=0.9)])
def test_other_optimisers_are_refused_with_the_alternative(optimizer):
    with pytest.raises(fv.InputError, match=r'"sweep" or fv\.exact_influence'):
        run("corrected", fv.fedavg(network, optimizer=optimizer))


@pytest.mark.parametrize(
    "variant, options, message",
    [
        ("paper", {}, "variant must be one of"),
        ("sweep", {"prices": True}, "gives no prices"),
        ("corrected", {"validation": "local"}, "are for variant"),
        ("sweep", {"replay": True}, "never replays"),
        ("published", {"replay": False}, "always do"),
        ("corrected", {"depth": 0}, "depth must be"),
        ("corrected", {"track": [24]}, "track must be"),
    ],
)
def test_bad_options(variant, options, message):
    with pytest.raises(fv.InputError, match=message):
        run(variant, **options)


@pytest.mark.parametrize("variant", ["corrected", "sweep"])
def test_a_counter_and_a_bfloat16_leaf_among_the_parameters_change_little(variant):
    def values(**extra):
        fed = fv.fedavg(lambda p, x: network(p, x) + p["shift"], learning_rate=0.1, batch_size=4)
        options = SMALL | {"rounds": 3, "variant": variant}
        return fv.ripple_shapley(fed, PARAMS | extra, CLIENTS, VALIDATION, KEY, **options).values

    mixed = values(shift=jnp.zeros((), jnp.bfloat16), tally=jnp.int32(7))
    assert relative_error(mixed, values(shift=jnp.zeros(()))) < 1e-2


def test_a_round_that_was_weighed_otherwise_is_refused():
    method, server = fv.ripple(FED, VALIDATION, **SMALL), FED.init(PARAMS, KEY)
    round = FED.step(server, CLIENTS)[1]
    equal = FED.aggregate(server, round, jnp.ones(len(round.cohort)))
    with pytest.raises(fv.InputError, match="averaged by size"):
        method.step(method.init(server, CLIENTS), CLIENTS, round, equal)
