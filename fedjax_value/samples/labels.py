"""Which labels are wrong? From the model's outputs before it memorises them (ours).

While a model learns, the losses of right labels fall and those of wrong ones rise, so they spread
out. Once it memorises, they close up again. The outputs are therefore averaged over the rounds with
nearly all the weight where the losses' spread is widest.

    log odds of class c = evidence of the logits + log π_k(c) + log P(label | c) + neighbours' votes

Client k has its own mix of classes π_k and its own share of wrong labels. Those, and what the
logits of each class look like, are fitted by expectation maximisation. Whatever is summed over the
federation here is a total by class, so no sample has to leave its client.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.core import labels, metrics, trees
from fedjax_value.core.batching import map_rows
from fedjax_value.core.objective import Objective
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.samples.divergence import allowed_rise, is_dead

# The rounds that are evaluated lie this factor apart, so their cost grows with log(rounds).
_SPACING = 1.5
# A round's weight is spread ** _SHARPNESS × √round. A tenth less spread is a twelfth of the weight.
_SHARPNESS = 24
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


def evaluated_rounds(rounds: int) -> set[int]:
    """After how many rounds the model is evaluated. The last round is among them."""
    return {round(rounds / _SPACING**k) for k in range(int(math.log(rounds, _SPACING)) + 1)}


@dataclasses.dataclass(frozen=True)
class RunningLogits:
    """The evaluated rounds so far. Each row of an array stays with that sample's client.

    Attributes:
        blend: The weighted mean of the logits; or, where labels are no classes, of the losses.
        log_weight: The logarithm of the weights' sum.
        loss: Each sample's loss at the latest evaluation.
        done: After how many rounds that was.
        ceiling: A mean loss above this means that training has diverged.
        sound: Whether the latest was below it, and the model still told samples apart.
    """

    blend: Any
    log_weight: float
    loss: Any
    done: int
    ceiling: float
    sound: bool

    @classmethod
    def start(cls, objective: Objective, params: PyTree, clients: Clients) -> "RunningLogits":
        """Before any round. Only the scale of the loss is taken from the first model."""
        some = np.linspace(0, clients.num_samples - 1, min(clients.num_samples, 128)).astype(int)
        _, loss, counted = jax.device_get(
            _evaluate(objective, params, (clients.x, clients.y), some)
        )
        first = abs(float(loss.sum()) / max(counted.sum(), 1))
        return cls(0.0, -math.inf, None, 0, first + float(allowed_rise(first)), False)

    def after(
        self, done: int, objective: Objective, params: PyTree, clients: Clients
    ) -> "RunningLogits":
        """With the global model after `done` rounds. One that was seen before changes nothing."""
        if done <= self.done:
            return self
        seen, loss, counted = jax.device_get(
            _evaluate(objective, params, (clients.x, clients.y), None)
        )
        real = loss[counted].astype(float)
        dead = seen.ndim == 2 and len(seen) > 1 and is_dead((seen == np.roll(seen, 1, 0)).all(1))
        if dead or not (np.isfinite(seen).all() and real.mean() <= self.ceiling):
            return dataclasses.replace(self, loss=loss, done=done, sound=False)
        log_weight = _SHARPNESS * math.log(real.std() + 1e-30) + math.log(done) / 2
        total = float(np.logaddexp(self.log_weight, log_weight))
        blend = self.blend + math.exp(log_weight - total) * (seen - self.blend)
        return RunningLogits(blend, total, loss, done, self.ceiling, True)


def _has_classes(objective: Objective, outputs: Any, y: Any) -> bool:
    """Whether each sample has one label, which is a class."""
    if objective.loss is metrics.cross_entropy:
        return len(labels.layout(outputs, y).shape) == 1
    shape, custom = getattr(outputs, "shape", ()), objective.loss not in metrics.REGRESSION
    whole = hasattr(y, "shape") and y.size == len(y) and not trees.is_float(y)
    return custom and whole and len(shape) == 2 and shape[1] > 1


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(
    objective: Objective, params: PyTree, data: Any, rows: Any
) -> tuple[Array, Array, Array]:
    """For each sample: what is blended, its loss, and whether it has a label."""
    forward = objective.execution.tuned(objective.model.apply, differentiated=False)

    def part(data: Any) -> tuple[Array, Array, Array]:
        outputs = forward(params, data[0])
        sums, counts = metrics.by_sample(objective.loss, outputs, data[1])
        seen = loss = trees.ratio(trees.widen(sums), counts)
        if _has_classes(objective, outputs, data[1]):
            # A class that the model masks out with −inf is merely very unlikely here.
            logs = jax.nn.log_softmax(trees.widen(labels.labelled(outputs, data[1])[0]))
            logs = jnp.where(jnp.isneginf(logs), -30, logs)
            seen = logs - logs.mean(1, keepdims=True)
        return seen, loss, counts > 0

    return map_rows(part, data if rows is None else trees.take(data, rows), objective.execution)


def scores(blend: np.ndarray, clients: Clients) -> tuple[np.ndarray, Any, Any, int]:
    """The values, the suggested and the given classes, and how many labels are worth checking."""
    if blend.ndim == 1:
        # Those beyond Tukey's outer fence, on the scale of an error and not of its square.
        low, high = np.quantile(errors := np.sqrt(np.abs(blend)), [0.25, 0.75])
        return -blend, None, None, int((errors > high + 3 * (high - low)).sum())

    x, y, offsets = jax.device_get((clients.x, clients.y, clients.offsets))
    y, owners = y.ravel().astype(int), np.repeat(np.arange(len(clients)), np.diff(offsets))
    real = np.flatnonzero(y >= 0)
    votes = [
        neighbours_votes(blend[rows], trees.take(x, rows), y[rows])
        for rows in np.split(real, np.searchsorted(real, offsets[1:-1]))
    ]
    odds = log_odds(blend[real], y[real], owners[real], np.concatenate(votes))
    given = np.arange(odds.shape[1]) == y[real, None]
    others = np.where(given, -np.inf, odds)
    right = odds[given] - np.logaddexp.reduce(others, 1)
    values, suggested = np.full(len(y), right.max(initial=0)), y.copy()
    values[real], suggested[real] = right, np.where(right < 0, others.argmax(1), y[real])
    return values, suggested, y, int((right < 0).sum())


def log_odds(logits: np.ndarray, y: np.ndarray, owners: np.ndarray, votes: np.ndarray) -> Any:
    """[N, classes], up to a constant in each row. The `owners` are in rising order."""
    _, starts, client, sizes = np.unique(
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
        evidence, prior = weight * z + bias, mix[:, client]
        expected = _softmax(evidence + prior)
        if gaussian and truth is not None:
            evidence += _GAUSSIAN * (_discriminant(z, truth) - evidence)
        odds = evidence + prior + given * np.log((1 - wrong) / wrong * (classes - 1))[client]
        truth = _softmax(odds)

        mix = np.log(np.add.reduceat(truth, starts, 1) + _ROWS_A_CLASS)
        errors = np.add.reduceat(1 - (truth * given).sum(0), starts)
        wrong = ((errors + _WRONG * _ROWS) / (sizes + _ROWS)).astype("f4")
        # A class that the model predicts less often than trusted clients name it is one that it
        # has not learned, and is raised until the two agree.
        trust = (1 - wrong[client]) ** 2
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
        chance = (_softmax(weight / _SHARPER * z) * given).sum(0)
        fits.append(np.log((1 - wrong) * chance + wrong * (1 - chance) / (len(z) - 1)).sum(1).max())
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
