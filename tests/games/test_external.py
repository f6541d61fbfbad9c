"""Models as they come from other frameworks."""

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from tests.toys import KEY, VALIDATION, close, linear, model, round_game, round_parts

SIZES = {"a": 30, "b": 20, "c": 10}
START, ENDS = model(), {name: model(seed) for seed, name in enumerate(SIZES, 1)}


def valued(apply, start, change=lambda params: params, method="exact", **options):
    after = {name: change(params) for name, params in ENDS.items()}
    problem = apply, start, after, SIZES, VALIDATION, method, fv.negative_loss
    return fv.value_round(*problem, **options).estimate


@pytest.fixture(scope="module")
def truth():
    return valued(linear, START).values


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.slow
def test_arrays_that_are_read_by_position_keep_their_order(host, truth):
    def numbered(params):
        return {"arr_2": params["w"], "arr_10": params["b"]}

    def apply(params, x):
        w, b = params.values()
        return x @ w + b

    close(valued(apply, numbered(START), numbered, host=host).values, truth)


@pytest.mark.slow
def test_a_list_of_arrays_on_the_host(truth):
    start = [*START.values()]
    updates = fv.stack_updates(start, [[*params.values()] for params in ENDS.values()])
    parts = start, updates, [*SIZES.values()], VALIDATION
    game = fv.host_game(lambda p, x: x @ p[0] + p[1], *parts, metric=fv.negative_loss)
    close(fv.exact_shapley(game).values, truth)


@pytest.mark.slow
def test_a_numpy_model_gets_the_same_values_and_a_broken_client_none():
    params, updates, sizes = round_parts(4)
    updates["b"][2, 0] = np.nan

    def apply(p, x):
        return np.tanh(x @ p["u"]) @ p["w"] + p["b"]

    game = fv.host_game(apply, params, updates, sizes, VALIDATION, metric=fv.negative_loss)
    found, expected = fv.duo_shapley(game), fv.duo_shapley(round_game(params, updates, sizes))
    close(found, expected)
    assert found.excluded.tolist() == [False, False, True, False]


@pytest.mark.slow
def test_a_constant_mask_of_minus_infinity_excludes_nobody(truth):
    def apply(params, x):
        return linear(params, x) + jnp.exp(params["mask"][0])

    mask = {"mask": np.array([-np.inf, 0], "f4")}
    close(valued(apply, START | mask, lambda params: params | mask).values, truth)
    fed = fv.fedavg(apply, local_epochs=1)
    assert fed.train(fed.init(START | mask, KEY), fv.Clients.from_arrays([VALIDATION])).included


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.slow
def test_a_bfloat16_start_is_mixed_in_float32(host):
    low = {name: leaf.astype(jnp.bfloat16) for name, leaf in START.items()}
    wide = {name: leaf.astype("f4") for name, leaf in low.items()}

    def nudged(params):
        return {name: wide[name] + leaf / 500 for name, leaf in params.items()}

    found, expected = (valued(linear, start, nudged, host=host).values for start in (low, wide))
    np.testing.assert_allclose(found, expected, rtol=0.01)


@pytest.mark.slow
def test_quantised_weights_that_changed_are_refused_and_counters_are_not(truth):
    def with_more(name, array):
        return lambda params: params | {name: array + (params is not START)}

    counted = with_more("steps", np.arange(3))
    close(valued(linear, counted(START), counted).values, truth)
    quantised = with_more("q", np.ones((2, 2), np.int8))
    with pytest.raises(fv.InputError, match=r"\['q'\], which is stored as int8"):
        valued(linear, quantised(START), quantised)


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.slow
def test_batch_norm_s_buffers_make_no_gram_matrix(host):
    def with_buffer(params):
        return params | {"bn.running_var": np.full(9, 1 if params is START else 50, "f4")}

    found = valued(linear, with_buffer(START), with_buffer, "duo", host=host)
    close(found.info["alpha"], valued(linear, START, method="duo").info["alpha"])
