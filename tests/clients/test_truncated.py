import jax
import jax.numpy as jnp
import pytest

import fedjax_value as fv
from tests.toys import KEY, close

SLIGHT = fv.Game(lambda masks: masks @ jnp.array([0.5, -0.4995]), 2)


@pytest.mark.parametrize(
    "method",
    [fv.tmr_shapley, lambda g: fv.gtg_shapley(g, KEY), lambda g: fv.tmc_shapley(g, KEY)],
    ids=["tmr", "gtg", "tmc"],
)
def test_a_round_that_moves_nothing_is_zeroed_with_a_warning(method):
    with pytest.warns(fv.ValuationWarning, match="truncation zeroed everybody"):
        assert method(SLIGHT).evaluations == 2


def test_tmr_is_exact_otherwise_and_can_decay():
    estimate = fv.tmr_shapley(SLIGHT, round_tolerance=0, decay=0.5, round_index=2)
    close(estimate.values, [0.125, -0.124875])


def test_truncation_skips_the_later_arrivals_and_gtg_lets_each_lead_equally():
    anyone = fv.Game(lambda masks: masks.any(1), 7)
    estimate = fv.gtg_shapley(anyone, KEY, max_permutations=30)
    close(estimate.values, jnp.full(7, 1 / 7))
    assert (estimate.evaluations, estimate.info["permutations"]) == (7 + 2, 28)


@pytest.mark.slow
def test_the_cap_is_reported():
    """The two values cancel to 0, where a relative change never settles."""
    game = fv.Game(lambda masks: masks.sum(1) == 1, 2)
    info = fv.tmc_shapley(game, KEY, tolerance=0, convergence=1e-6).info
    assert (info["permutations"], info["converged"]) == (1000, False)


def test_under_jit_they_say_why_not():
    with pytest.raises(fv.InputError, match="cannot run under jit"):
        jax.jit(lambda: fv.gtg_shapley(SLIGHT, KEY))()
