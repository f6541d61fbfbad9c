import numpy as np
import pytest
from scipy import spatial, stats

from fedjax_value.reports import scores

A, B = np.random.default_rng(0).integers(-4, 5, (2, 30))


def test_against_scipy_and_counting_pairs():
    assert scores.spearman(A, B) == pytest.approx(stats.spearmanr(A, B).statistic)
    pairs = np.sign(A[B <= 0][:, None] - A[B > 0])
    assert scores.auc(A, B > 0) == pytest.approx((pairs.mean() + 1) / 2)
    scaled = ((v - v.min()) / np.ptp(v) for v in (A, B))
    assert scores.cosine_distance(A, B) == pytest.approx(spatial.distance.cosine(*scaled))
    assert scores.relative_error([3, 5], [3, 4]) == pytest.approx(0.2)


def test_undefined_scores_are_nan():
    assert np.isnan([scores.auc(A, A > 9), scores.spearman(A, 0 * B)]).all()
