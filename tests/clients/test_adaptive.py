import doctest
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from experiments.common import known_games
from fedjax_value.clients import adaptive
from tests.toys import KEY, close


def host(fn, count):
    return fv.Game(fn, count, host=True)


def by_definition(fn, count):
    masks = np.array([*itertools.product([False, True], repeat=count)])
    chances = np.array([1 / (count * math.comb(count - 1, size)) for size in range(count)] + [0])
    gains = [fn(masks | player) - fn(masks) for player in np.eye(count, dtype=bool)]
    return np.array(gains) @ chances[masks.sum(1)]


def arbitrary(count):
    table = np.random.default_rng(count).normal(size=2**count)
    return lambda masks: table[masks @ (1 << np.arange(count))]


def error(values, truth):
    return np.linalg.norm(values - truth) / np.linalg.norm(truth)


def test_the_docstring_s_example():
    assert doctest.testmod(adaptive) == (0, 5)


@pytest.mark.parametrize("family", known_games.FAMILIES)
def test_the_closed_forms_are_shapley_values(family):
    fn, truth = known_games.draw(family, 9, 0)
    np.testing.assert_allclose(truth, by_definition(fn, 9), atol=1e-12)


@pytest.mark.parametrize(("count", "evaluations"), [(1, 2), (6, 64), (6, 1000)])
def test_exact_when_the_budget_covers_every_coalition(count, evaluations):
    estimate = fv.sampled_shapley(host(arbitrary(count), count), KEY, evaluations=evaluations)
    close(estimate.values, by_definition(arbitrary(count), count))
    assert estimate.evaluations == 2**count
    assert not estimate.stderr.any()


@pytest.mark.parametrize("count", [6, 9])
def test_one_pair_short_of_every_coalition_is_nearly_exact(count):
    """The missing pair's gap is a few units, and a middling coalition weighs about 2⁻ⁿ."""
    estimate = fv.sampled_shapley(host(arbitrary(count), count), KEY, 2**count - 1)
    close(estimate.values, by_definition(arbitrary(count), count), 5 / 2**count)


@pytest.mark.parametrize(("count", "evaluations"), [(4, 14), (6, 20), (6, 63), (9, 26), (9, 300)])
def test_it_keeps_to_the_budget_and_shares_out_the_whole_gain(count, evaluations):
    fn, seen = arbitrary(count), []

    def counted(masks):
        seen.extend(map(bytes, masks))
        return fn(masks)

    estimate = fv.sampled_shapley(host(counted, count), KEY, evaluations)
    assert evaluations - 1 <= len(seen) == len(set(seen)) == estimate.evaluations <= evaluations
    close(np.sum(estimate.values), fn(np.ones(count, bool)) - fn(np.zeros(count, bool)))
    assert (np.asarray(estimate.stderr) > 0).all()


@pytest.mark.parametrize("family", known_games.FAMILIES)
@pytest.mark.slow
def test_the_intervals_cover_and_are_no_wider_than_the_errors_call_for(family):
    fn, truth = known_games.draw(family, 12, 1)
    draws = [fv.sampled_shapley(host(fn, 12), jax.random.key(seed), 300) for seed in range(25)]
    values, stderr = np.array([(e.values, e.stderr) for e in draws]).transpose(1, 0, 2)
    # 300 intervals of 95% have a standard error of 1.3 points; those of one draw are correlated.
    assert (np.abs(values - truth) <= 1.96 * stderr).mean() > 0.89
    assert np.linalg.norm(stderr) < 2 * np.linalg.norm(values - truth)


@pytest.mark.parametrize("family", ["voting", "airport", "shoes", "small_teams"])
@pytest.mark.slow
def test_it_has_well_under_the_error_of_as_many_coalitions_in_random_orders(family):
    ours, theirs, rng = [], [], np.random.default_rng(0)
    for seed in range(4):
        fn, truth = known_games.draw(family, 30, seed)
        ours.append(error(fv.sampled_shapley(host(fn, 30), KEY, 1500).values, truth))
        orders = [rng.permutation(30) for _ in range(1500 // 29)]
        gains = [np.diff(fn(places < np.arange(31)[:, None]))[places] for places in orders]
        theirs.append(error(np.mean(gains, 0), truth))
    assert np.mean(ours) < 0.6 * np.mean(theirs)


def test_the_budget_goes_to_the_sizes_that_vary():
    sizes = []

    def noisy_at_7(masks):
        sizes.extend(masks.sum(1))
        return (masks.sum(1) == 7) * np.sin(masks @ np.arange(30) ** 2)

    fv.sampled_shapley(host(noisy_at_7, 30), KEY, 1500)
    assert sizes.count(7) > 5 * 1500 / 29


@pytest.mark.slow
def test_terms_of_one_and_two_players_are_recovered_among_many():
    """A pair's gap is linear in its members, whatever the terms of two players are."""
    rng = np.random.default_rng(0)
    terms = rng.normal(size=(100, 100))
    estimate = fv.sampled_shapley(host(lambda m: (m @ terms * m).sum(1), 100), KEY, 2000)
    assert error(estimate.values, (terms + terms.T).sum(1) / 2) < 0.01


def test_a_game_of_size_alone_is_shared_equally():
    estimate = fv.sampled_shapley(fv.Game(lambda m: jnp.sqrt(m.sum(1)), 9), KEY, 26)
    close([estimate.values, estimate.stderr], [np.full(9, 1 / 3), np.zeros(9)])


@pytest.mark.parametrize("unit", [2.0**-80, -(2.0**80)])
def test_the_unit_does_not_matter(unit):
    plain = fv.sampled_shapley(host(arbitrary(9), 9), KEY, 100)
    scaled = fv.sampled_shapley(host(lambda m: unit * arbitrary(9)(m), 9), KEY, 100)
    close(np.asarray(scaled.values) / unit, plain.values)
    close(np.asarray(scaled.stderr) / abs(unit), plain.stderr)


@pytest.mark.parametrize("evaluations", [30, 64])
@pytest.mark.slow
def test_excluded_clients_get_0_and_leave_the_others_as_they_were(evaluations):
    outputs, sizes = np.random.default_rng(0).normal(size=(9, 4)), np.arange(9) % 3
    kept = sizes > 0

    def estimate(rows):
        def mixed(weights):
            return np.tanh(weights @ outputs[rows])

        options = {"metric": fv.negative_squared_error, "host": True}
        game = fv.OutputGame(mixed, sizes[rows], np.ones(4), **options)
        return jax.device_get(fv.sampled_shapley(game, KEY, evaluations))

    among, without = estimate(slice(None)), estimate(kept)
    assert among.excluded.tolist() == (~kept).tolist()
    assert not among.values[~kept].any()
    close([among.values[kept], among.stderr[kept]], [without.values, without.stderr], 1e-4)
    assert among.evaluations == without.evaluations == evaluations


def test_a_flat_game_and_one_with_nobody_warn():
    with pytest.warns(fv.ValuationWarning, match="no coalition that was tried"):
        fv.sampled_shapley(host(lambda m: np.ones(len(m)), 9), KEY, 100)
    nobody = fv.OutputGame(pytest.fail, np.ones(6), np.ones(4), gram=np.full((6, 6), np.nan))
    with pytest.warns(fv.ValuationWarning, match="every client is excluded"):
        fv.sampled_shapley(nobody, KEY)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_shows_in_the_result(bad):
    with pytest.warns(fv.ValuationWarning, match="not finite"):
        estimate = fv.sampled_shapley(host(lambda m: np.where(m.sum(1) == 4, bad, 1), 9), KEY, 100)
    assert np.isnan(estimate.values).all()


@pytest.mark.parametrize(
    ("count", "evaluations", "message"),
    [
        (400, 1000, "at least 1202 evaluations for 400 players, not 1000"),
        (3, 7, "at least 8 evaluations for 3 players"),
        (9, 100.0, "evaluations must be a whole number"),
    ],
)
def test_a_bad_budget_is_refused_before_any_evaluation(count, evaluations, message):
    with pytest.raises(fv.InputError, match=message):
        fv.sampled_shapley(host(pytest.fail, count), KEY, evaluations)


def test_tracing_is_refused():
    def estimate(scale, key):
        return fv.sampled_shapley(fv.Game(lambda m: scale * m[:, 0], 9), key, 26)

    with pytest.raises(fv.InputError, match="cannot run under jit"):
        jax.jit(lambda: estimate(1.0, KEY))()
    with pytest.raises(fv.InputError, match="cannot run under jit"):
        jax.vmap(estimate, (0, None))(jnp.ones(2), KEY)
