"""Each policy against its rule, written out in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value import policies
from tests.toys import KEY, VALIDATION, close, federation, linear, model

FED = fv.fedavg(linear, learning_rate=0.1, local_epochs=1)
SIZES = np.array([5, 9, 6, 4, 8, 7, 3, 10])
CLIENTS = federation(SIZES)
VALUES = np.array([0.3, -0.2, 0.1, 0.0, 0.5, -0.4, 0.2, 0.4])
DRIVEN = {
    "duo": policies.duo_selection(share=0.25, every=2),
    "ripple": policies.ripple_weights(),
    "s-fedavg": policies.s_fedavg(participation=0.75),
    "s-fedavg-mixed": policies.s_fedavg(participation=0.75, mix=0.5),
    "fedsv": policies.fedsv(),
    "afedsv": policies.afedsv(participation=0.75),
    "afedsv+": policies.afedsv_plus(participation=0.75),
}


def scripted(*tables):
    """A method whose value for each client is given in advance, by round."""

    def value(round, key):
        table = jnp.asarray(np.stack(tables), float)[round.index % len(tables)]
        values = jnp.where(round.included, table[round.cohort], 0)
        return fv.Estimate(values, 0 * values, ~round.included, 0)

    return value


def reports(policy, value=None, rounds=1, **options):
    hooks = {"value": value, "policy": policy, "on_round": lambda report: report}
    run = fv.simulate(FED, model(), CLIENTS, KEY, rounds=rounds, **hooks, **options)
    return [entry.notes for entry in run.history]


def members(report):
    return [position for position in report.round.cohort.tolist() if position >= 0]


def check_step(report, coefficients):
    """The new model is the old one plus these multiples of the clients' updates."""
    round = report.round
    weights = np.asarray(coefficients)[round.cohort] * (round.cohort >= 0)
    moved = {k: np.tensordot(weights, np.nan_to_num(u), 1) for k, u in round.updates.items()}
    close(report.state.params, {k: round.params[k] + moved[k] for k in moved})


def spoil(position):
    def corrupt(round, key):
        bad = jnp.where(round.cohort == position, jnp.nan, 0)[:, None]
        return dataclasses.replace(round, updates=round.updates | {"b": round.updates["b"] + bad})

    return corrupt


def test_duo_selection_scores_everybody_now_and_then_and_aggregates_the_top():
    # By round 2, client 1 has 0.09·(−0.2) + 0.1·0.9, and client 4 has 0.09·0.5 + 0.
    later = np.where(np.arange(8) == 1, 0.9, 0)
    found = reports(DRIVEN["duo"], scripted(VALUES, -VALUES, later, -later), 4)
    assert [members(report) for report in found] == [[*range(8)], [4, 7], [*range(8)], [1, 4]]
    assert [report.estimate is None for report in found] == [False, True, False, True]
    for report, top in zip(found, [[4, 7], [4, 7], [1, 4], [1, 4]], strict=True):
        check_step(report, np.isin(np.arange(8), top) * SIZES / SIZES[top].sum())


def test_duo_selection_passes_over_an_excluded_client_though_the_others_are_negative():
    with pytest.warns(fv.ValuationWarning, match="client 4"):
        found = reports(DRIVEN["duo"], scripted(VALUES - 1), 2, corrupt=spoil(4))
    assert members(found[1]) == [0, 7]


@pytest.mark.parametrize("values", [VALUES, -np.abs(VALUES)])
def test_ripple_weights(values):
    shares, positive = SIZES / SIZES.sum(), np.maximum(values, 0)
    utility = positive / positive.sum() if positive.any() else shares
    (report,) = reports(policies.ripple_weights(mix=0.3), scripted(values))
    check_step(report, 0.3 * utility + 0.7 * shares)


def test_fedsv_takes_half_a_softmax_step():
    (report,) = reports(DRIVEN["fedsv"], scripted(VALUES))
    check_step(report, np.exp(VALUES) / np.exp(VALUES).sum() / 2)


def test_s_fedavg_keeps_relevances_and_takes_the_plain_mean():
    policy, (report,) = DRIVEN["s-fedavg"], reports(DRIVEN["s-fedavg"], scripted(VALUES))
    present = np.isin(np.arange(8), members(report))
    assert present.sum() == 6
    check_step(report, present / 6)
    state = policy.update(policy.init(CLIENTS), report.round, report.estimate)
    close(state.average, np.where(present, 0.75 / 8 + 0.25 * VALUES, 1 / 8))


def frequencies(policy, state, draws=4000):
    keys = jax.random.split(KEY, draws)
    return np.mean(jax.vmap(policy.select, (None, None, 0))(state, 0, keys), 0)


@pytest.mark.slow
def test_s_fedavg_draws_from_the_softmax():
    policy = policies.s_fedavg(participation=1 / 8)
    state = dataclasses.replace(policy.init(range(8)), average=jnp.asarray(3 * VALUES))
    expected = np.exp(3 * VALUES) / np.exp(3 * VALUES).sum()
    np.testing.assert_allclose(frequencies(policy, state), expected, atol=4 * 0.5 / 4000**0.5)


def capped(scores, total):
    """min(1, c·scores) that sums to `total`, by bisection."""
    low, high = 0.0, 1e6
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if np.minimum(middle * scores, 1).sum() < total else (low, middle)
        )
    return np.minimum(low * scores, 1)


@pytest.mark.parametrize("name", ["afedsv", "afedsv+"])
def test_adaptive_weights_divide_by_the_chance_that_the_client_was_drawn_with(name):
    scores = np.full(8, 0.5)
    for number, report in enumerate(reports(DRIVEN[name], scripted(VALUES, VALUES, 0 * VALUES), 5)):
        chances, cohort = capped(scores if "+" in name else np.ones(8), 6), members(report)
        if number % 3 != 2:  # A tie changes nothing.
            scaled = (VALUES[cohort] - VALUES[cohort].min()) / np.ptp(VALUES[cohort])
            scores[cohort] = 0.7 * scores[cohort] + 0.3 * scaled
        check_step(report, scores / scores.sum() / chances)


@pytest.mark.slow
def test_importance_sampling_is_capped_at_certainty():
    policy, scores = policies.afedsv_plus(participation=0.5), 2.0 ** -np.arange(8)
    state = policy.init(range(8))
    ledger = dataclasses.replace(state.ledger, average=jnp.asarray(scores))
    found = frequencies(policy, dataclasses.replace(state, ledger=ledger))
    assert found[:2].tolist() == [1, 1]
    np.testing.assert_allclose(found, capped(scores, 4), atol=4 * 0.5 / 4000**0.5)


@pytest.mark.slow
def test_fedprox_pulls_each_step_towards_the_global_model():
    x, y, start = CLIENTS.x[:5], CLIENTS.y[:5], model()
    gradient, local = jax.jit(jax.grad(lambda p: -fv.negative_loss(linear(p, x), y))), start
    for _ in range(3):
        pull = {k: g + 2 * (local[k] - start[k]) for k, g in gradient(local).items()}
        local = {k: local[k] - 0.1 * pull[k] for k in local}
    fed, one = fv.fedavg(linear, learning_rate=0.1, local_epochs=3), CLIENTS.subset([0])
    close(fv.simulate(fed, start, one, KEY, rounds=1, policy=policies.fedprox(mu=2)).params, local)
    with pytest.raises(fv.InputError, match="exact_influence"):
        fv.ripple(fed.with_proximal(2), VALIDATION)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["duo", "ripple", "s-fedavg-mixed", "fedsv", "afedsv+", "fitted"])
@pytest.mark.filterwarnings("ignore:round . *. client 4")
def test_a_policy_runs_in_a_jitted_loop_of_ones_own_and_gives_a_broken_client_nothing(name):
    policy = DRIVEN.get(name) or policies.fitted(linear, VALIDATION)
    value, corrupt = scripted(VALUES), spoil(4)

    def step(carry, _):
        state, memory = carry
        chosen = policy.select(memory, state.round, state.select_key)
        cohort = None if chosen is None else jnp.where(chosen, jnp.arange(8), -1)
        round = corrupt(FED.train(state, CLIENTS, cohort), None)
        estimate = value(round, None)
        memory = policy.update(memory, round, estimate)
        weights = policy.weigh(memory, round, estimate)
        return (FED.aggregate(state, round, weights, relative=policy.relative), memory), None

    (state, _), _ = jax.lax.scan(step, (FED.init(model(), KEY), policy.init(CLIENTS)), length=3)
    assert np.isfinite(state.params["b"]).all()
    close(state.params, reports(policy, value, 3, corrupt=corrupt)[-1].state.params, 1e-4)


def test_fitted_and_fedprox_need_no_values():
    (report,) = reports(policies.fitted(linear, VALIDATION))
    check_step(report, report.weights / report.weights.sum())
    assert policies.fedprox(mu=2).proximal == 2 and not policies.fedprox().needs_values


def test_a_policy_that_needs_values_says_so():
    with pytest.raises(fv.InputError, match="pass value="):
        reports(DRIVEN["ripple"])
