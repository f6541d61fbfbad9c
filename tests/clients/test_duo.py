import functools

import numpy as np
import pytest

import fedjax_value as fv
from tests.toys import close, flat, numpy_value, round_game, round_parts


@pytest.mark.parametrize(
    "count, tau", [(5, 1.0), (5, 0.3), pytest.param(1, 1.0, marks=pytest.mark.slow)]
)
def test_algorithm_1_transcribed(count, tau):
    parts = _, updates, sizes = round_parts(count)
    v, everyone = functools.partial(numpy_value, *parts), set(range(count))
    solo = np.array([v({i}) - v(()) for i in everyone])
    loo = np.array([v(everyone) - v(everyone - {i}) for i in everyone])
    vectors = np.stack([flat({k: u[i] for k, u in updates.items()}) for i in everyone])
    mean = sizes @ vectors / sizes.sum()
    cosines = vectors @ mean / np.linalg.norm(vectors, axis=1) / np.linalg.norm(mean)
    alpha = np.clip(cosines / tau, 0, 1).mean()

    game = round_game(*parts)
    duo = fv.duo_shapley(game, tau=tau)
    close([duo.values, duo.info["alpha"]], [alpha * solo + (1 - alpha) * loo, alpha])
    close([fv.solo(game).values, fv.leave_one_out(game).values], [solo, loo])
    close(fv.duo_shapley(game, alpha=0.25).values, 0.25 * solo + 0.75 * loo)
    assert duo.evaluations == 2 * count + 2 and not duo.stderr.any()


def test_a_plain_game_needs_a_fixed_alpha():
    game = fv.Game(lambda masks: masks.sum(1) ** 2, 3)
    close(fv.duo_shapley(game, alpha=0.5).values, [3, 3, 3])  # (1 + 5) / 2
    with pytest.raises(fv.InputError, match="pass a RoundGame or an OutputGame"):
        fv.duo_shapley(game)


@pytest.mark.parametrize("options", [{"tau": 0}, {"tau": np.nan}, {"alpha": 1.1}])
def test_bad_options(options):
    with pytest.raises(fv.InputError, match=next(iter(options))):
        fv.duo_shapley(round_game(*round_parts(5)), **options)


def test_all_zeros_warn_with_the_likely_cause():
    with pytest.warns(fv.ValuationWarning, match="updates may be zero"):
        estimate = fv.duo_shapley(round_game(*round_parts(5, scale=0)))
    assert estimate.info["alpha"] == 0
