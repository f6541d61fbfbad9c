"""A few numbers for each label, against whole logits."""

import jax
import numpy as np
import pytest

import fedjax_value as fv
from fedjax_value.core import labels
from fedjax_value.games import mixture
from tests.toys import KEY, close

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("count", [0, 3])
def test_logit_gaps_give_the_metrics_exactly_with_ties_masks_and_padding(count):
    z = RNG.integers(3, size=(30, 4, 6)).astype("f4")
    y, z[..., 5] = RNG.integers(-1, 5, size=(30, 4)), -np.inf
    other = RNG.normal(size=z.shape)
    other[:5, :, 1:] = -np.inf  # Fewer classes are left than are asked for.
    gaps = jax.jit(lambda: labels.logit_gaps(z, y, labels.top_classes(other, y, count)))()
    z, real = z[y >= 0], y[y >= 0]
    logs = z[np.arange(len(z)), real] - np.logaddexp.reduce(z, 1)
    found = labels.gap_accuracy(gaps, y), labels.gap_negative_loss(gaps, y)
    close(found, [(z.argmax(1) == real).mean(), logs.mean()])


def apply(params, x):
    return jax.numpy.tanh(x @ params[0]) @ params[1]


def many_classes(**options):
    rng = np.random.default_rng(1)
    x, params = rng.normal(size=(300, 6)), (rng.normal(size=(6, 8)), rng.normal(size=(8, 400)))
    y = (np.tanh(x @ params[0]) @ params[1] + rng.gumbel(size=(300, 400))).argmax(1)
    updates = tuple(0.3 * rng.normal(size=(6, *p.shape)) for p in params)
    return fv.RoundGame(apply, params, updates, np.arange(3, 9), (x, y), **options)


@pytest.mark.slow
def test_the_surrogate_reduces_what_would_not_fit_and_refuses_what_it_cannot(monkeypatch):
    small = fv.Execution(memory=5_000_000)
    truth = fv.exact_shapley(many_classes(metric=fv.negative_loss)).values
    monkeypatch.setattr(mixture, "_MOST_OUTPUTS", 1000)
    game = many_classes(metric=fv.negative_loss, execution=small)
    close(fv.exact_shapley(game).values, truth)
    found = fv.surrogate_shapley(game, KEY)
    assert np.linalg.norm(found.values - truth) < 0.05 * np.linalg.norm(truth)
    assert found.evaluations == 2 * 6 + 2
    with pytest.raises(fv.InputError, match="over the memory budget"):
        fv.surrogate_shapley(many_classes(metric=fv.macro_f1, execution=small), KEY)
