"""The inputs are wide enough for mixing the first layer's outputs to pay; the tests check so."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value.accel import first_layer
from tests.toys import close

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(20, 12)).astype("f4"), RNG.integers(3, size=20)
SHAPES = {"first": (12, 12), "last": (12, 3)}
PARAMS = {name: 0.3 * RNG.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}
UPDATES = {name: 0.3 * RNG.normal(size=(3, *shape)).astype("f4") for name, shape in SHAPES.items()}
SIZES, MASKS = np.array([5, 20, 9]), np.array([*itertools.product([False, True], repeat=3)])


def plain(p, x):
    return jnp.tanh(x @ p["first"]) @ p["last"]


def shared_twice(p, x):
    return jnp.tanh(x @ p["first"]) @ p["first"] @ p["last"]


def scaled_first(p, x):
    return jnp.tanh((x * p["last"][0, 0]) @ p["first"]) @ p["last"]


def all_rows_at_once(p, x):
    return plain(p, x.reshape(20, 12))


def game_of(apply, updates=UPDATES, **switches):
    execution = fv.Execution(rows=20, **switches)
    return fv.RoundGame(apply, PARAMS, updates, SIZES, (X, Y), execution=execution)


def mixes_outputs(game):
    return game._evaluator().base[1] is not None


def one_by_one(apply, masks, updates=UPDATES):
    def model(members):
        weights = SIZES[members] / max(SIZES[members].sum(), 1)
        return {k: PARAMS[k] + np.tensordot(weights, updates[k][members], 1) for k in PARAMS}

    return np.stack([apply(model(members), X) for members in masks])


@pytest.mark.parametrize("apply", [plain, shared_twice, scaled_first])
def test_outputs_are_mixed_only_where_that_is_exact(apply):
    game = game_of(apply)
    assert mixes_outputs(game) == (apply is plain)
    close(game.observe(MASKS)[1], one_by_one(apply, MASKS))


@pytest.mark.slow
def test_an_update_whose_outputs_overflow_harms_only_its_own_coalitions():
    updates = UPDATES | {"first": UPDATES["first"].copy()}
    updates["first"][0] = 3e38
    game = game_of(plain, updates)
    assert mixes_outputs(game)
    close(game.observe(MASKS[:4])[1], one_by_one(plain, MASKS[:4]))


def test_a_frozen_first_layer_is_run_once():
    game = game_of(plain, UPDATES | {"first": None})
    assert mixes_outputs(game)
    close(
        game.observe(MASKS)[1], one_by_one(plain, MASKS, UPDATES | {"first": 0 * UPDATES["first"]})
    )


@pytest.mark.slow
def test_the_switch_and_the_fallback(caplog, monkeypatch):
    assert not mixes_outputs(game_of(plain, first_layer=False)) and not caplog.text
    game = game_of(all_rows_at_once)
    assert not mixes_outputs(game)
    assert "the speed-up for the first layer failed" in caplog.text
    close(game.observe(MASKS)[1], one_by_one(plain, MASKS))
    monkeypatch.setattr(first_layer, "jaxpr_as_fun", None)  # As if JAX's programs had changed.
    assert not mixes_outputs(game_of(lambda p, x: plain(p, x)))
