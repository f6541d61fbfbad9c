"""The odds of each sample's true class, given the model's logits and the label that it has.

    log odds of class c = evidence of the logits + log π_k(c) + log P(label | c) + neighbours' votes

Client k has its own mix of classes π_k and its own share of wrong labels. Those, and what the
logits of each class look like, are fitted by expectation maximisation. Whatever is summed over the
federation here is a total by class, so no sample has to leave its client.
"""

from typing import Any

import jax
import numpy as np

from fedjax_value.core.trees import PyTree

_ITERATIONS = 10
# The logits' greatest weight once they have unit variance, and the votes' weight.
_LOGITS, _VOTES = 3.5, 5.0
# The logits rank best at this multiple of the weight that is likeliest for them alone.
_SHARPER = 1.4
# What a client is taken to hold before its labels are seen: so many rows of each class, and so
# many rows of which this share is wrong.
_ROWS_A_CLASS, _ROWS, _WRONG = 5, 10, 0.1
# The part of the evidence that comes from a Gaussian for each class, and their added variance.
# They need some rows for each class, and are left out beyond so many classes.
_GAUSSIAN, _RIDGE, _LEAST_ROWS_A_CLASS, _MOST_CLASSES = 0.3, 0.1, 20, 128
# Neighbours are sought among up to so many of a client's rows, by a kernel of this narrowness.
_BLOCK, _NARROWNESS, _NOISE = 384, 3.0, 0.5


def log_odds(logits: np.ndarray, y: np.ndarray, owners: np.ndarray, votes: np.ndarray) -> Any:
    """[N, classes], up to a constant in each row. The `owners` are in rising order."""
    _, starts, own, sizes = np.unique(
        owners, return_index=True, return_inverse=True, return_counts=True
    )
    # Classes come first below, since NumPy is slow to reduce along a short last axis.
    z = np.ascontiguousarray(logits.T / (logits.std() or 1), np.float32)
    classes = len(z)
    given = np.arange(classes)[:, None] == y
    weight = _weight(z, given)
    gaussian = classes <= min(_MOST_CLASSES, len(y) / _LEAST_ROWS_A_CLASS)
    bias, mix = np.zeros((classes, 1), "f4"), np.zeros((classes, len(sizes)), "f4")
    wrong, truth, odds, trust = np.full(len(sizes), _WRONG, "f4"), None, z, np.ones_like(z[0])
    for _ in range(_ITERATIONS):
        evidence, prior = weight * z + bias, mix[:, own]
        expected = _softmax(evidence + prior)
        if gaussian and truth is not None:
            evidence += _GAUSSIAN * (_discriminant(z, truth) - evidence)
        odds = evidence + prior + given * np.log((1 - wrong) / wrong * (classes - 1))[own]
        truth = _softmax(odds)

        mix = np.log(np.add.reduceat(truth, starts, 1) + _ROWS_A_CLASS)
        doubts = np.add.reduceat(1 - (truth * given).sum(0), starts)
        wrong = ((doubts + _WRONG * _ROWS) / (sizes + _ROWS)).astype("f4")
        # A class that the model foretells less often than trusted clients name it is one that it
        # has not learned, and is raised until the two agree.
        trust = (1 - wrong[own]) ** 2
        bias += np.log((given @ trust + 1) / (expected @ trust + 1))[:, None]
    # The labels of a client that is mostly wrong must not vouch for each other.
    return odds.T + _VOTES * trust[:, None] * votes


def neighbours_votes(logits: np.ndarray, x: PyTree, y: np.ndarray) -> np.ndarray:
    """For one client's rows: the class that its *other* rows point to, as [n, classes].

    It is kernel ridge regression of the labels, with each row left out in closed form. Rows are
    near if their logits and their inputs are. Inputs that are whole numbers, as tokens, are unused.
    """
    inputs = [leaf for leaf in jax.tree.leaves(x) if _is_measured(leaf)]
    votes, blocks = np.zeros(logits.shape, "f4"), -(-len(y) // _BLOCK)
    for rows in (slice(first, None, blocks) for first in range(blocks)):
        distances = np.mean([_distances(part[rows]) for part in (logits, *inputs)], 0)
        inverse = np.linalg.inv(
            np.exp(-_NARROWNESS * distances) + _NOISE * np.eye(len(distances), dtype="f4")
        )
        given = (y[rows, None] == np.arange(logits.shape[1])).astype("f4")
        votes[rows] = given - inverse @ given / inverse.diagonal()[:, None]
    return votes


def _weight(z: np.ndarray, given: np.ndarray) -> float:
    """That of the logits. It is less for a weak model, whose mistakes are not the labels' fault."""
    weights, wrong = _LOGITS * 0.7 ** np.arange(7), np.array([0.01, 0.05, 0.1, 0.2, 0.35])[:, None]
    fits = []
    for weight in weights.tolist():
        own = (_softmax(weight / _SHARPER * z) * given).sum(0)
        fits.append(np.log((1 - wrong) * own + wrong * (1 - own) / (len(z) - 1)).sum(1).max())
    return float(weights[np.argmax(fits)])


def _is_measured(leaf: np.ndarray) -> bool:
    return leaf.dtype.kind not in "iu" or leaf.dtype == np.uint8


def _distances(points: np.ndarray) -> np.ndarray:
    """Squared distances, with a mean of 1. A missing number counts as 0."""
    points = points.reshape(len(points), -1).astype("f4")
    if not np.isfinite(points).all():
        points = np.nan_to_num(points, posinf=0, neginf=0)
    points -= points.mean(0)
    gram = points @ points.T
    lengths = gram.diagonal()
    return (lengths[:, None] + lengths - 2 * gram) / (2 * lengths.mean() or 1)


def _discriminant(z: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Log densities of one Gaussian a class, with a shared covariance (after Lee et al., 2019)."""
    counts = truth.sum(1) + 1e-6
    means = z @ truth.T / counts
    within = (z @ z.T - (means * counts) @ means.T) / z.shape[1]
    slopes = np.linalg.solve(within + _RIDGE * np.eye(len(z), dtype="f4"), means)
    return slopes.T @ z - (slopes * means).sum(0)[:, None] / 2


def _softmax(odds: np.ndarray) -> np.ndarray:
    raised = np.exp(np.maximum(odds - odds.max(0), -60))  # Denormal numbers are slow.
    return raised / raised.sum(0)
