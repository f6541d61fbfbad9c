import functools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_value as fv
from tests.toys import (
    KEY,
    VALIDATION,
    brute_shapley,
    close,
    federation,
    flat,
    linear,
    model,
    numpy_value,
    round_game,
    round_parts,
)


def test_a_round_against_every_order_of_arrival():
    parts = round_parts(5)
    estimate = fv.exact_shapley(round_game(*parts))
    close(estimate.values, brute_shapley(functools.partial(numpy_value, *parts), 5))
    assert estimate.evaluations == 32


@pytest.mark.slow
def test_an_airport_of_20_players():
    """Each stretch of runway is shared equally by the planes that need it."""
    game = fv.Game(lambda m: (m * jnp.arange(1, 21)).max(1), 20)
    close(fv.exact_shapley(game).values, np.cumsum(1 / np.arange(20, 0, -1)), 1e-4)


@given(seed=st.integers(0, 999))
def test_the_axioms(seed):
    """Players 0 and 1 are interchangeable, and player 3 changes nothing."""
    first, second = np.random.default_rng(seed).normal(size=(2, 3, 2))

    def values(table):
        game = fv.Game(lambda m: table[m[:, :2].sum(1), m[:, 2] * 1], 4, host=True)
        return np.asarray(fv.exact_shapley(game).values)

    phi = values(first)
    close([phi.sum(), phi[0], phi[3]], [first[2, 1] - first[0, 0], phi[1], 0])
    close(values(first + 2 * second), phi + 2 * values(second))


def test_too_many_players_are_refused_before_any_evaluation():
    with pytest.raises(fv.InputError, match="limited to 20 players, not 42; use"):
        fv.exact_shapley(fv.Game(pytest.fail, 42))


def test_or_s_full_coalition_is_the_trained_model():
    fed, clients = fv.fedavg(linear, learning_rate=0.2), federation([5, 9, 3])
    state, summed = fed.init(model(), KEY), fv.SummedUpdates.start(model(), 3)
    for _ in range(3):
        state, round = fed.step(state, clients)
        summed = summed.add(round)
    game = summed.game(linear, VALIDATION)
    close(flat(game.outputs([[5 / 17, 9 / 17, 3 / 17]])), linear(state.params, VALIDATION[0]))


def test_or_refuses_21_clients_before_any_training():
    fed, hooks = fv.fedavg(linear), {"on_round": pytest.fail}
    hooks["value"] = fv.valued_by("or", fed, VALIDATION)
    with pytest.raises(fv.InputError, match="21"):
        fv.simulate(fed, model(), federation([1] * 21), KEY, **hooks)
