from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_value as fv
from tests.toys import close


def test_positive_values_share_the_budget():
    close(fv.payouts([3, -5, 1, np.nan], 100), [75, 0, 25, 0])
    close(fv.payouts([-1, 0], 100), [0, 0])
    with pytest.raises(fv.InputError, match="budget"):
        fv.payouts([1], -1)


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=30), st.integers(0, 10**15))
def test_cents_sum_to_the_budget_and_each_is_within_a_cent_of_its_share(values, cents):
    paid = fv.payouts_in_cents(values, cents / 100).tolist()
    claims = [Fraction(max(value, 0)) for value in values]
    assert sum(paid) == (cents if any(claims) else 0)
    for amount, claim in zip(paid, claims, strict=True):
        assert abs(amount - cents * claim / sum(claims)) < 1 if claim else amount == 0


def test_spare_cents_go_to_the_largest_remainders_and_fractions_of_one_are_refused():
    assert fv.payouts_in_cents([1, 4, 2, np.nan, -3], 0.1).tolist() == [1, 6, 3, 0, 0]
    with pytest.raises(fv.InputError, match="whole cents"):
        fv.payouts_in_cents([1], 0.005)
