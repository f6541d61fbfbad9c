import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from tests.toys import close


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
