import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value.games.base import Cache
from tests.toys import (
    KEY,
    VALIDATION,
    close,
    flat,
    network,
    numpy_outputs,
    numpy_value,
    round_game,
    round_parts,
)

PARTS = PARAMS, UPDATES, SIZES = round_parts(4)
MASKS = np.array(list(itertools.product([False, True], repeat=4)))
TRUTH = [numpy_value(*PARTS, np.flatnonzero(mask)) for mask in MASKS]


@pytest.mark.parametrize(
    "execution",
    [
        fv.Execution(),
        fv.Execution("cpu", chunk=3, rows=10, workers=1),
        fv.Execution("vmap", chunk=5, rows=7),
        fv.Execution("vmap", memory=20_000),
    ],
)
def test_every_coalition_matches_numpy(execution):
    close(round_game(*PARTS, execution=execution)(MASKS), TRUTH)


@pytest.mark.parametrize("huge_size, huge_update", [(1, 1), (1e9, 1), (1, 1e12), (1e9, 1e-12)])
def test_leaving_out_a_dominant_client_loses_no_digits(huge_size, huge_update):
    updates = {
        k: u * np.float32([1, huge_update, 1, 1]).reshape(-1, *[1] * (u.ndim - 1))
        for k, u in UPDATES.items()
    }
    sizes = SIZES * np.array([1, huge_size, 1, 1])
    expected = [numpy_value(PARAMS, updates, sizes, set(range(4)) - {i}) for i in range(4)]
    close(round_game(PARAMS, updates, sizes).extremes().rest, expected)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30, 3e38])
def test_cosines_are_right_at_any_scale(scale):
    vectors = np.stack([flat({k: u[i] for k, u in UPDATES.items()}) for i in range(4)])
    vectors[2] = 0
    mean = SIZES @ vectors
    expected = vectors @ mean / np.maximum(np.linalg.norm(vectors, axis=1), 1e-9)
    scaled = {k: u * np.float32(scale / 1.1) for k, u in UPDATES.items()}
    for update in scaled.values():
        update[2] = 0
    close(round_game(PARAMS, scaled, SIZES).cosines(), expected / np.linalg.norm(mean))


@pytest.mark.slow
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("host", [False, True])
def test_an_output_game_gives_the_round_game_s_values(host, jit):
    game = round_game(*PARTS)

    def in_numpy(weights):
        assert type(weights) is np.ndarray
        return np.stack([numpy_outputs(PARAMS, UPDATES, row) for row in weights])

    def values(sizes):
        other = fv.OutputGame(
            in_numpy if host else game.outputs,
            sizes,
            VALIDATION[1],
            gram=game.gram,
            metric=fv.negative_loss,
            host=host,
            execution=fv.Execution(chunk=5),
        )
        return other(MASKS), fv.duo_shapley(other).values

    close((jax.jit(values) if jit else values)(SIZES), (TRUTH, fv.duo_shapley(game).values))


@pytest.mark.slow
def test_a_new_closure_each_round_compiles_nothing(compilations):
    def value(seed):
        params, updates, sizes = round_parts(4, seed)

        def outputs(weights):
            return np.stack([numpy_outputs(params, updates, row) for row in weights])

        game = fv.OutputGame(outputs, sizes, VALIDATION[1], gram=np.eye(4), host=True)
        return fv.duo_shapley(game, tau=seed), fv.solo(fv.Game(lambda m: m @ sizes, 4, host=True))

    value(1)
    with compilations() as names:
        value(2)
    assert names == []


def test_a_host_game_under_jit_and_vmap():
    game = fv.Game(lambda masks: [float(row.sum()) ** 2 for row in masks], 4, host=True)
    close(jax.jit(jax.vmap(game))(MASKS.reshape(2, 8, 4)), MASKS.sum(1) ** 2)


def test_a_game_that_was_used_under_jit_still_works_outside():
    game = round_game(*PARTS)
    close([jax.jit(lambda: game(MASKS))(), game(MASKS)], [TRUTH, TRUTH])


@pytest.mark.parametrize("scale", [1e-50, 1e50])
def test_a_float64_gram_matrix_beyond_float32(scale):
    game = round_game(*PARTS)
    gram = scale * np.asarray(game.gram, float)
    close(fv.OutputGame(game.outputs, SIZES, VALIDATION[1], gram=gram).cosines(), game.cosines())


X, Y = VALIDATION


@pytest.mark.parametrize(
    "change, message",
    [
        ({"validation": (X, Y[:-1])}, "x has 37 rows, y has 36"),
        ({"validation": (X[:0], Y[:0])}, "validation set has no rows"),
        ({"validation": (X, Y + 1)}, "label 3 is out of range"),
        ({"validation": (X, np.eye(3)[Y])}, "one-hot"),
        ({"validation": X}, "must be a pair"),
        ({"sizes": [0, 0, 0, 0]}, "every client is empty"),
        ({"sizes": [1, -1, 1, 1]}, "sizes must be finite, at least 0"),
        ({"sizes": [1, 1]}, r"updates\['b'\] has shape \(4, 3\), but 2 clients need"),
        ({"updates": {"w": UPDATES["w"]}}, r"updates\['b'\] is missing"),
        ({"updates": UPDATES | {"z": SIZES}}, "not a leaf of params"),
        ({"metric": lambda z, y: z}, "must give one number"),
        ({"execution": fv.Execution(memory=100)}, "over the memory budget"),
    ],
)
def test_bad_round_games(change, message):
    arguments = {"params": PARAMS, "updates": UPDATES, "sizes": SIZES, "validation": VALIDATION}
    with pytest.raises(fv.InputError, match=message):
        fv.RoundGame(network, **arguments | change)(MASKS)


def test_bad_calls():
    with pytest.raises(fv.InputError, match=r"shape \(coalitions, 4\)"):
        round_game(*PARTS)(MASKS[0])
    with pytest.raises(fv.InputError, match="one value a coalition"):
        fv.Game(jnp.sum, 4)(MASKS)
    with pytest.raises(fv.InputError, match="label 3 is out of range"):
        fv.OutputGame(round_game(*PARTS).outputs, SIZES, Y + 1)(MASKS)
    with pytest.raises(fv.InputError, match="only numbers, not 'relu'"):
        round_game(PARAMS | {"act": "relu"}, UPDATES, SIZES)
    with pytest.raises(fv.InputError, match="pass gram="):
        fv.duo_shapley(fv.OutputGame(round_game(*PARTS).outputs, SIZES, Y))


def test_a_game_says_what_it_gives():
    game = round_game(*PARTS)
    bare = fv.OutputGame(game.outputs, SIZES, Y)
    assert game.gives == {"outputs", "gram", "gradients", "linear"} and bare.gives == {"outputs"}
    for method, given, lack in [
        (fv.fitted_weights, fv.Game(game, 4), "a plain Game lacks"),
        (fv.surrogate_game, bare, "pass gram="),
        (fv.path_values, bare, "the model's gradients"),
    ]:
        with pytest.raises(fv.InputError, match=lack):
            method(given)


def test_the_cache_evaluates_each_row_once_and_in_few_lengths():
    calls = []

    def fn(rows, needed):
        calls.append((len(rows), int(needed.sum())))
        return rows @ SIZES

    cache = Cache(fn)
    for rows in (MASKS[:3], MASKS[[0, 5, 5, 1]], MASKS, MASKS[::-1]):
        close(cache(rows), rows @ SIZES)
    assert calls == [(8, 3), (8, 1), (64, 12)] and cache.evaluations == 16


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        fv.exact_shapley,
        fv.solo,
        fv.banzhaf,
        lambda game: fv.sampled_shapley(game, KEY),
        lambda game: fv.permutation_shapley(game, KEY),
        lambda game: fv.tmc_shapley(game, KEY, max_permutations=8),
    ],
)
def test_a_host_game_keeps_hundredths_beside_1e5(method):
    worth = np.array([0.01, 0.03, 0.07, 0.02, 0.05, 0.04])
    close(method(fv.Game(lambda masks: 1e5 + masks @ worth, 6, host=True)).values, worth)
