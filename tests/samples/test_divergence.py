import functools
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_value as fv
from tests.samples.test_optimizers import problem

pytestmark = pytest.mark.slow


RIPPLE = functools.partial(fv.ripple_shapley, rank=2, subspace=2)
METHODS = {
    "exact": fv.exact_influence,
    **{v: functools.partial(RIPPLE, variant=v) for v in ("sweep", "corrected", "published")},
}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_a_run_that_diverged_is_warned_of_and_ranks_nothing(method):
    """The loss grows; or every update overflows, so that the global model never moves."""
    for rate, diverges in {0.05: False, 1.0: True, 1e30: True}.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = method(*problem(learning_rate=rate, local_epochs=3), rounds=2)
        assert sum("diverged" in str(warning.message) for warning in caught) == diverges
        assert found.diverged == diverges
        for values in (found.values, found.client_values, found.by_round):
            assert (np.isnan(values) == diverges).all()


def test_so_is_one_whose_loss_came_back_down_and_one_in_a_loop_of_one_s_own():
    def parabola(w, x):
        return jnp.broadcast_to(w[0], len(x))

    _, start, clients, validation, key = problem()
    schedule = lambda number: jnp.where(number == 0, 50.0, 1.0)  # noqa: E731
    options = {"batch_size": 30, "local_epochs": 1, "loss": problem()[0].local.loss}
    fed = fv.fedavg(parabola, learning_rate=schedule, **options)
    method, server = fv.ripple(fed, validation, variant="sweep", depth=2), fed.init(start, key)
    state = method.init(server, clients)
    for _ in range(2):
        server, round = fed.step(server, clients)
        state = method.step(state, clients, round, server)
    loss = fed.local.objective.value
    assert loss(server.params, validation) < loss(start, validation)
    with pytest.warns(fv.ValuationWarning, match="diverged"):
        assert method.finalize(state, clients).diverged
