import dataclasses
import functools
import inspect

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value.training.methods import METHODS, answering
from fedjax_value.training.valuation import Tracker
from tests.toys import KEY, VALIDATION, close, federation, linear, model, round_game, round_parts

FED, CLIENTS = fv.fedavg(linear, learning_rate=0.1, local_epochs=1), federation([5, 9, 6])
GAME = functools.partial(fv.round_game, FED, validation=VALIDATION, metric=fv.negative_loss)
COUNTER = fv.Valuation(
    lambda params, ids: jnp.zeros(len(ids)),
    lambda seen, round, key: (seen + round.sizes, fv.solo(GAME(round))),
    lambda seen: seen.tolist(),
)


def run(value, rounds=4, **hooks):
    return fv.simulate(FED, model(), CLIENTS, KEY, rounds=rounds, value=value, **hooks)


@pytest.mark.slow
def test_the_state_is_in_the_checkpoint(tmp_path):
    run(COUNTER, 2, checkpoint=tmp_path)
    resumed = run(COUNTER, checkpoint=tmp_path)
    assert resumed.result == [20, 36, 24]
    close(resumed.ledger, run(lambda round, key: fv.solo(GAME(round))).ledger, 0)


def test_a_checkpoint_without_the_state_is_refused_even_with_no_settings_to_compare(tmp_path):
    run(lambda round, key: fv.solo(GAME(round)), 2, checkpoint=tmp_path)
    with pytest.raises(fv.InputError, match="another model, policy or method"):
        run(dataclasses.replace(COUNTER, settings={}), checkpoint=tmp_path)


def test_one_that_follows_sees_the_rounds_that_a_policy_skips():
    policy = fv.Policy(scores=lambda state, number: number == 0)
    assert run(COUNTER, policy=policy).result == [5, 9, 6]
    follower = dataclasses.replace(COUNTER, follows=True)
    assert run(follower, policy=policy).result == [20, 36, 24]


@pytest.mark.slow
def test_or_and_the_screen_equal_their_folding_by_hand():
    state, summed = FED.init(model(), KEY), fv.SummedUpdates.start(model(), 3)
    screen = blank = fv.Screen.start(3, 3)
    for _ in range(4):
        state, round = FED.step(state, CLIENTS)
        summed, screen = summed.add(round), screen.record(fv.class_alignment(GAME(round)))
    whole = summed.game(linear, VALIDATION, metric=fv.negative_loss)
    close(
        run(fv.valued_by("or", FED, VALIDATION, fv.negative_loss)).result, fv.exact_shapley(whole)
    )
    close(run(blank.valuation(GAME)).result, screen)


@pytest.mark.slow
@pytest.mark.parametrize("name", answering("update"))
def test_a_method_needs_what_it_declares(name):
    game, method = round_game(*round_parts(4)), METHODS[name]
    options = dict.fromkeys(method.arguments().keys() & {"tolerance", "round_tolerance"}, 0)
    options |= {"alpha": 0.5} if name == "duo" else {}
    if method.needs and name != "auto":  # Which takes the exact value of so small a game.
        with pytest.raises(fv.InputError, match="needs"):
            method(fv.Game(game, 4), KEY, **options)
    else:
        assert np.asarray(method(fv.Game(game, 4), KEY, **options).values).any()


def test_bad_valuations():
    for value, message in [
        ("duo", "fv.valued_by makes one"),
        (dataclasses.replace(COUNTER, update=lambda *_: None), "must return a pair"),
    ]:
        with pytest.raises(fv.InputError, match=message):
            run(value)
    for name, options, message in [("dou", {}, "must be one of"), ("solo", {"tau": 1}, "'tau'")]:
        with pytest.raises(fv.InputError, match=message):
            fv.valued_by(name, FED, VALIDATION, **options)


@pytest.mark.slow
def test_tmr_by_name_decays_with_the_round():
    fed, clients = fv.fedavg(linear, learning_rate=0.1), federation([5, 9, 6])
    found = {}
    for name, options in {"exact": {}, "tmr": {"decay": 0.5, "round_tolerance": 0}}.items():
        value = fv.valued_by(name, fed, VALIDATION, fv.negative_loss, **options)
        run = fv.simulate(fed, model(), clients, KEY, rounds=3, value=value)
        found[name] = np.array([entry.estimates["value"].values for entry in run.history])
    close(found["tmr"], found["exact"] * [[1], [0.5], [0.25]])


def test_a_flag_s_default_is_its_function_s():
    for method in METHODS.values():
        own = inspect.signature(method.fn).parameters
        for name, default in method.arguments().items():
            # A self-check changes no value, and the function spends nothing on one unasked.
            assert default == own[name].default or name == "check", (method.name, name)


def test_clients_cannot_join_a_state_that_has_no_room_for_them():
    def joined(init):
        valuation = fv.Valuation(init, lambda state, round, key: (state, None))
        return Tracker.start(valuation, None, fv.Ledger.start("ab")).enrolled("c", None)

    assert joined(lambda params, ids: np.zeros(())).ledger.ids == tuple("abc")
    with pytest.raises(fv.InputError, match="no enrol"):
        joined(lambda params, ids: np.zeros(len(ids)))


@pytest.mark.slow
def test_valued_by_takes_a_function_in_place_of_a_name():
    def totals(method, **options):
        value = fv.valued_by(method, FED, VALIDATION, fv.negative_loss, **options)
        return fv.simulate(FED, model(), CLIENTS, KEY, rounds=1, value=value).ledger.total

    close(totals(fv.duo_shapley, tau=0.5), totals("duo", tau=0.5))
    close(totals(lambda game: fv.solo(game)), totals("solo"))
    close(totals(lambda game, rng: fv.random_values(game, rng)), totals("random"))
    with pytest.raises(fv.InputError, match="not 'whole-run'"):
        totals(fv.whole_run_shapley)


def estimate(values, stderr=0.0):
    values = jnp.array(values)
    return fv.Estimate(values, jnp.full(len(values), stderr), jnp.zeros(len(values), bool), 0)


def test_accounts_by_hand():
    ledger = fv.Ledger.start([7, "a", 42], beta=0.5)
    ledger = ledger.record(estimate([-2.0, -8], 3), ledger.positions([42, 7]))
    ledger = ledger.record(estimate([-4.0, np.nan], 4), ledger.positions([42, "a"]))
    close([ledger.average, ledger.total], [[-4, 0, -2.5], [-8, 0, -6]])
    close([ledger.stderr, ledger.average_stderr], [[3, 0, 5], [1.5, 0, np.hypot(0.75, 2)]])
    assert ledger.ranks.tolist() == [2, 3, 1]  # Never valued is last, though 0 is the highest.


def test_an_estimate_of_another_cohort_is_refused():
    with pytest.raises(fv.InputError, match="2 values for 3 clients"):
        fv.Ledger.start("abc").record(estimate([1.0, 2]))
