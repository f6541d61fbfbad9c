"""Server optimisers and schedules, against their formulas and against real gains."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_value as fv
from tests.toys import KEY, VALIDATION, brute_shapley, close, federation, flat, linear, model

CLIENTS, PARAMS = federation([5, 9, 6]), model()
PLAIN = fv.fedavg(linear, learning_rate=0.1, local_epochs=1)
ADAM = dataclasses.replace(PLAIN, server_optimizer=optax.adam(0.1, eps=1e-3))


def score(params):
    return float(fv.negative_loss(linear(params, VALIDATION[0]), VALIDATION[1]))


def test_fedadam_follows_its_formulas():
    state, m, v = ADAM.init(PARAMS, KEY), 0, 0
    for t in (1, 2, 3):
        before, (state, round) = flat(state.params), ADAM.step(state, CLIENTS)
        mean = flat(jax.tree.map(lambda u, r=round: np.average(u, 0, r.sizes), round.updates))
        m, v = 0.9 * m + 0.1 * mean, 0.999 * v + 0.001 * mean**2
        step = 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-3)
        close(state.params, before + step, 1e-4)
    nobody = ADAM.aggregate(state, round, np.zeros(3))
    close([nobody.params, nobody.server_state], [state.params, state.server_state], 0)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["cpu", "vmap"])
def test_a_coalition_s_model_is_what_the_server_would_have_made(mode):
    state = ADAM.step(ADAM.init(PARAMS, KEY), CLIENTS)[0]
    round = ADAM.train(state, CLIENTS)

    def value(members):
        return score(ADAM.aggregate(state, round, round.sizes * np.isin(range(3), members)).params)

    game = fv.round_game(ADAM, round, VALIDATION, fv.negative_loss, execution=fv.Execution(mode))
    truth = brute_shapley(value, 3)
    close([fv.exact_shapley(game).values, fv.surrogate_shapley(game, KEY).values], [truth] * 2)
    close(fv.solo(game).values, [value([i]) - value([]) for i in range(3)])
    with pytest.raises(fv.InputError, match="not one with an optimiser"):
        fv.path_values(game)


@pytest.mark.slow
@pytest.mark.parametrize("server", [ADAM.server_optimizer, optax.sgd(1, momentum=0.9)])
def test_a_run_s_values_sum_to_its_real_gain_and_it_resumes(server, tmp_path):
    fed = fv.fedavg(linear, learning_rate=0.1, local_epochs=1, server_optimizer=server)
    value = fv.valued_by("auto", fed, VALIDATION, fv.negative_loss)
    whole = fv.simulate(fed, PARAMS, CLIENTS, KEY, rounds=4, value=value)
    close(whole.ledger.total.sum(), score(whole.params) - score(PARAMS))
    for rounds in (2, 4):
        run = fv.simulate(
            fed, PARAMS, CLIENTS, KEY, rounds=rounds, value=value, checkpoint=tmp_path
        )
    close([run.params, run.ledger.total], [whole.params, whole.ledger.total], 0)


def test_what_would_ignore_the_server_s_optimiser_says_so():
    def by_hand(round, key):
        return fv.solo(fv.RoundGame(linear, round.params, round.updates, round.sizes, VALIDATION))

    with pytest.raises(fv.InputError, match=r"use fv\.round_game"):
        fv.simulate(ADAM, PARAMS, CLIENTS, KEY, rounds=1, value=by_hand)
    with pytest.raises(fv.InputError, match="leave out server_optimizer"):
        fv.ripple_shapley(ADAM, PARAMS, CLIENTS, VALIDATION, KEY)
    with pytest.raises(fv.InputError, match="not one with an optimiser"):
        fv.valued_by("or", ADAM, VALIDATION)


def schedule(number):
    return 0.2 / (1 + number)


@pytest.mark.slow
def test_a_function_of_the_rate_is_given_the_learning_rate():
    given, made = (
        fv.fedavg(linear, learning_rate=rate, local_epochs=1, optimizer=optimizer)
        for rate, optimizer in [(0.2, optax.adam), (0.01, optax.adam(0.2))]
    )
    close(*(fed.train(fed.init(PARAMS, KEY), CLIENTS).updates for fed in (given, made)))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.adam])
def test_a_schedule_gives_each_round_its_rate(optimizer):
    fed = fv.fedavg(linear, learning_rate=schedule, local_epochs=1, optimizer=optimizer)
    state = PLAIN.init(PARAMS, KEY)
    for rate in (0.2, 0.1, 0.2 / 3):
        fixed = fv.fedavg(linear, learning_rate=rate, local_epochs=1, optimizer=optimizer)
        state = fixed.step(state, CLIENTS)[0]
    close(fv.simulate(fed, PARAMS, CLIENTS, KEY, rounds=3).params, state.params)


@pytest.mark.slow
def test_whole_run_values_retrain_with_the_schedule_and_the_server():
    fed = dataclasses.replace(ADAM, schedule=schedule)

    def value(members):
        policy = fv.Policy(select=lambda *_: np.isin(range(3), members))
        return score(
            fv.simulate(fed, PARAMS, CLIENTS, KEY, rounds=3 * bool(members), policy=policy).params
        )

    found = fv.retraining_shapley(
        fed, PARAMS, CLIENTS, VALIDATION, KEY, rounds=3, metric=fv.negative_loss, baseline=value([])
    )
    close(found.values, brute_shapley(value, 3))


@pytest.mark.slow
def test_sample_values_follow_the_schedule():
    fed = fv.fedavg(linear, learning_rate=lambda t: jnp.where(t == 1, 0.01, 0), local_epochs=1)
    problem = fed, PARAMS, CLIENTS, VALIDATION, KEY
    exact = fv.exact_influence(*problem, rounds=3, target="trajectory")
    assert exact.by_round.any(1).tolist() == [False, True, False]
    for variant in ("sweep", "corrected"):
        found = fv.ripple_shapley(*problem, rounds=3, variant=variant, rank=4, subspace=8)
        assert np.linalg.norm(found.values - exact.values) < 0.05 * np.linalg.norm(exact.values)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"learning_rate": lambda t: 0.1 if t < 3 else 0.01}, "must be JAX code"),
        ({"learning_rate": schedule, "optimizer": optax.adam(0.1)}, "would ignore the schedule"),
        ({"learning_rate": lambda t: -1.0}, "learning_rate must be"),
        ({"server_optimizer": optax.adam}, "must be an Optax transformation"),
    ],
)
def test_bad_rules(options, message):
    with pytest.raises(fv.InputError, match=message):
        fv.fedavg(linear, **options)
