import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_value as fv
from fedjax_value.core import trees
from fedjax_value.reports.scores import relative_error
from tests.samples.problems import (
    CLIENTS,
    FED,
    PARAMS,
    SMALL,
    VARIANTS,
    WHOLE,
    quadratic,
    regression,
    run,
    squared,
    weighted_squared,
)
from tests.toys import KEY, VALIDATION, close, network, samples


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_parts_add_up_and_the_model_is_plain_training_s(variant, compilations):
    found = run(variant)
    close(found.params, fv.simulate(FED, PARAMS, CLIENTS, KEY, rounds=5).params, 0)
    close(found.values, found.drop + found.ripple)
    close(found.client_values, [part.sum() for part in np.split(found.values, [5])])
    close(found.client_values, found.by_round.sum(0))
    with compilations() as names:
        run(variant, fv.fedavg(network, learning_rate=0.2, batch_size=4, local_epochs=2))
    assert names == []


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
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


@pytest.mark.slow
def test_many_local_steps_are_what_corrected_corrects():
    fed = fv.fedavg(network, learning_rate=0.05, batch_size=4, local_epochs=2)
    exact = fv.exact_influence(fed, PARAMS, CLIENTS, VALIDATION, KEY, rounds=5, target="trajectory")
    errors = {
        variant: relative_error(
            run(variant, fed, depth=5, rank=31, subspace=31).values, exact.values
        )
        for variant in VARIANTS
    }
    assert 2 * max(errors["corrected"], errors["sweep"]) < errors["published"]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["corrected", "published"])
def test_trajectories_from_explicit_gradients_sum_to_the_values(variant):
    found = run(variant, track=[0, 7, 114])
    rows = np.array([0, 7, 114])
    close(found.trajectories[:, 0], found.drop[rows])
    close(found.trajectories[:, 1:].sum(1), found.ripple[rows])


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
        ("corrected", {"track": [115]}, "track must be"),
    ],
)
def test_bad_options(variant, options, message):
    with pytest.raises(fv.InputError, match=message):
        run(variant, **options)


def test_a_round_that_was_weighed_otherwise_is_refused():
    method, server = fv.ripple(FED, VALIDATION, **SMALL), FED.init(PARAMS, KEY)
    round = FED.step(server, CLIENTS)[1]
    equal = FED.aggregate(server, round, jnp.ones(len(round.cohort)))
    with pytest.raises(fv.InputError, match="averaged by size"):
        method.step(method.init(server, CLIENTS), CLIENTS, round, equal)


def test_a_window_that_would_not_fit_is_refused():
    with pytest.raises(fv.InputError, match="a ripple window of depth 3 would take"):
        run("corrected", executed(fv.Execution(memory=2000)))


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_broken_and_empty_clients_earn_nothing_and_spread_nothing(variant):
    bad = samples(3)
    bad[0][0, 0] = np.nan
    clients = fv.Clients.from_arrays([samples(5), samples(110, 1), samples(0), bad])
    with pytest.warns(fv.ValuationWarning, match="excluded"):
        found = run(variant, clients=clients)
    close(found.values, np.pad(run(variant).values, (0, 3)), 1e-4)


def shifted(params, x):
    return network(params, x) + params["shift"]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["corrected", "sweep"])
def test_a_counter_and_a_bfloat16_leaf_among_the_parameters_change_little(variant):
    fed = fv.fedavg(shifted, learning_rate=0.1, batch_size=4, local_epochs=2)
    params = PARAMS | {"shift": jnp.zeros((), jnp.bfloat16), "tally": jnp.int32(7)}
    assert relative_error(run(variant, fed, params=params).values, run(variant).values) < 1e-2


def executed(execution):
    return dataclasses.replace(FED, local=dataclasses.replace(FED.local, execution=execution))


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_pure_functions_give_the_same_under_scan_and_vmap_with_no_room_for_updates(variant):
    memory = 2000 if variant == "sweep" else 10_000
    fed = executed(fv.Execution("vmap", chunk=1, rows=20, memory=memory))
    method = fv.ripple(fed, VALIDATION, variant=variant, **SMALL)

    def step(state, _):
        server, round = fed.step(state.server, CLIENTS)
        return method.step(state, CLIENTS, round, server), None

    @jax.jit
    def whole(params):
        state = method.init(fed.init(params, KEY), CLIENTS)
        assert state.blank.updates is None
        return method.finalize(jax.lax.scan(step, state, length=5)[0], CLIENTS)

    close(whole(PARAMS).values, run(variant).values, 1e-4)
    with jax.enable_x64():
        assert jax.eval_shape(whole, PARAMS).values.shape == (115,)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"replay": True}, {"variant": "sweep"}])
def test_on_a_quadratic_with_one_full_batch_step_they_equal_exact_influence(options):
    exact = fv.exact_influence(*quadratic(), rounds=6, target="trajectory")
    found = fv.ripple_shapley(*quadratic(), **WHOLE, **options)
    assert relative_error(found.values, exact.values) < 1e-4


@pytest.mark.slow
def test_live_prices_go_on_after_a_client_leaves_and_add_up_to_its_samples_values(compilations):
    fed, start, clients, validation, _ = quadratic()
    method = fv.ripple(fed, validation, depth=3, rank=4, subspace=4, prices=True)
    server, prices = fed.init(start, KEY), []
    state = method.init(server, clients)
    with compilations() as compiled:
        for cohort in ([0, 1], [1, 2], [2], [1, 2]):
            server, round = fed.step(server, clients, cohort)
            state = method.step(state, clients, round, server)
            prices.append(state.prices)
    assert compiled.count("jit(live_prices)") == 1
    assert (np.array(prices)[:, 0] != 0).tolist() == [[1, 0], [0, 1], [0, 1], [0, 0]]
    close(np.sum(prices, (0, 2)), method.finalize(state, clients).client_values, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_symmetry_and_linearity(variant):
    """Equal samples earn equally; two of them together earn what one of twice the loss does."""
    twins, single = (
        fv.ripple_shapley(*quadratic(first_weights=weights), **WHOLE, variant=variant).values
        for weights in [(1, 1), (2, 0)]
    )
    assert abs(twins[0]) > 1e-3
    close([twins[0], twins[0] + twins[1], 0], [twins[1], single[0], single[1]])


@pytest.mark.slow
@pytest.mark.parametrize("variant", [*VARIANTS, "exact"])
def test_a_run_that_diverged_is_warned_of_and_ranks_nothing(variant, tmp_path):
    """The loss grows; or every update overflows, so that the global model never moves."""
    method = functools.partial(fv.ripple_shapley, **WHOLE, variant=variant)
    if variant == "exact":
        method = functools.partial(fv.exact_influence, rounds=6)
    for rate, diverges in {0.05: False, 3.0: True, 3e38: True}.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = method(*quadratic(rate))
        assert sum("diverged" in str(warning.message) for warning in caught) == diverges
        assert found.diverged == diverges
        for values in (found.values, found.client_values, found.by_round):
            assert (np.isnan(values) == diverges).all()
    page = found.report(tmp_path).read_text(encoding="utf-8")
    assert "Training diverged" in page and "Did most" not in page


@pytest.mark.slow
def test_so_is_one_whose_loss_came_back_down_and_one_in_a_loop_of_one_s_own():
    """Only the first weight counts, so a full step of rate 1 lands on the cohort's mean."""
    _, start, clients, validation, key = quadratic()
    schedule = lambda number: jnp.where(number == 0, 50.0, 1.0)  # noqa: E731
    rule = {"batch_size": 16, "local_epochs": 1, "loss": weighted_squared}
    fed = fv.fedavg(lambda w, x: jnp.broadcast_to(w[0], len(x)), learning_rate=schedule, **rule)
    method, server = fv.ripple(fed, validation, variant="sweep", depth=2), fed.init(start, key)
    state = method.init(server, clients)
    for _ in range(2):
        server, round = fed.step(server, clients)
        state = method.step(state, clients, round, server)
    loss = fed.local.objective.value
    assert loss(server.params, validation) < loss(start, validation)
    with pytest.warns(fv.ValuationWarning, match="diverged"):
        assert method.finalize(state, clients).diverged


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
