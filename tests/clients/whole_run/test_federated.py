import numpy as np
import pytest

import fedjax_value as fv
from tests.toys import KEY, VALIDATION, brute_shapley, close, federation, linear, model


@pytest.mark.parametrize("participation", [1.0, pytest.param(0.6, marks=pytest.mark.slow)])
def test_retraining_against_separate_federations(participation):
    clients = federation([6, 6, 0, 6], "abcd")
    fed = fv.fedavg(linear, learning_rate=0.2, participation=participation)

    def value(members):
        if not members:
            shares = np.bincount(VALIDATION[1]) / len(VALIDATION[1])
            start = fv.negative_loss(linear(model(), VALIDATION[0]), VALIDATION[1])
            return max(start, shares @ np.log(shares))
        part = clients.subset(["abd"[i] for i in members])
        params = fv.simulate(fed, model(), part, KEY, rounds=2).params
        return fv.negative_loss(linear(params, VALIDATION[0]), VALIDATION[1])

    with pytest.warns(fv.ValuationWarning, match="'c' excluded"):
        estimate = fv.retraining_shapley(
            fed, model(), clients, VALIDATION, KEY, rounds=2, metric=fv.negative_loss
        )
    close(estimate.values, np.insert(brute_shapley(value, 3), 2, 0))
    assert estimate.excluded.tolist() == (estimate.stderr == 0).tolist() == [0, 0, 1, 0]


def test_retraining_refuses_13_clients():
    with pytest.raises(fv.InputError, match="limited to 12 clients"):
        fv.retraining_shapley(fv.fedavg(linear), model(), federation([1] * 13), VALIDATION, KEY)
