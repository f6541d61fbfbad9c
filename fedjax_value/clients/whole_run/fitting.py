"""From trained coalitions to the others' outputs, and on to Shapley values and their errors.

A regression's outputs are blended as they are. A classifier's are blended as the fourth roots of
its probabilities, which lie between probabilities and logits and did better than either.

Classes are blended one by one. A lone model's mean probability for a class shows how much of it
that client holds, so it counts for more in the classes that it knows. Its leaning towards them is
divided out first, and the coalition's own leaning is then multiplied in, as Bayes' rule has it when
only the mix of classes changes. Training follows that rule only in part, so both are taken at half
strength.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fedjax_value.clients.design import Design
from fedjax_value.clients.whole_run.scoring import LEAST_PROBABILITY, Scorer
from fedjax_value.clients.whole_run.spline import Spline
from fedjax_value.core import trees
from fedjax_value.core.batching import power_of_two
from fedjax_value.core.checks import InputError
from fedjax_value.core.records import pytree

# Added to a client's share of each class.
_SMOOTHING = 1e-3
# A residual may take the root of a probability down to this, or to the blend's if that is lower.
_FLOOR = 0.1
# The stand-in's scale of error is measured by leaving each trained coalition out in turn. With few
# of them it leans on a guess: this share of the gap between the lone models and the joint one,
# which counts as so many coalitions.
_GUESS, _GUESS_WEIGHT = 0.08, 3
# The clients' pooled variance between seeds counts as so many more seeds for each.
_POOLED_SEEDS = 4


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Blend:
    """The lone clients' outputs, ready to be mixed. A regression has no `class_shares`."""

    solos: Float[Array, "n rows ..."]
    class_shares: Float[Array, "n classes"] | None

    @classmethod
    def of(cls, solos: np.ndarray, classes: bool, compact: bool = False) -> "Blend":
        """From a stack of outputs, which for `classes` are logits.

        The columns of `compact` ones are other classes in each row, so no client leans to any.
        """
        if compact:
            return cls(_root(solos, 4), jnp.ones((len(solos), solos.shape[-1])))
        return cls(*_without_leaning(solos)) if classes else cls(jnp.asarray(solos), None)

    @jax.jit
    def residuals(self, weights: Float[Array, "c n"], real: Array) -> Array:
        """What the blends with these weights miss of the `real` outputs."""
        blends = self._mixed(weights)
        return real - blends if self.class_shares is None else _root(real, 4) - blends

    @jax.jit
    def outputs(self, weights: Float[Array, "c n"], carried: Array, residuals: Array) -> Array:
        """The blends with these weights, plus `carried @ residuals`."""
        blends = self._mixed(weights)
        moved = blends + trees.mix(carried, residuals)
        if self.class_shares is None:
            return moved
        floor = jnp.clip(blends, LEAST_PROBABILITY**0.25, _FLOOR)
        return 4 * jnp.log(_normalised(jnp.maximum(moved, floor)))

    def _mixed(self, weights: Array) -> Array:
        if self.class_shares is None:
            return trees.mix(weights, self.solos)
        by_class = weights[:, :, None] * jnp.sqrt(self.class_shares)
        leaning = trees.matmul(weights, self.class_shares) ** 0.125
        by_class *= (leaning / by_class.sum(1))[:, None]
        return _normalised(
            jnp.einsum("snc,n...c->s...c", by_class, self.solos, precision=trees.FULL)
        )


def gram(solos: np.ndarray, classes: bool) -> np.ndarray:
    """The dot products of the lone clients' outputs, less their mean."""
    rows = np.array(_root(solos, 2) if classes else solos, float).reshape(len(solos), -1)
    rows -= rows.mean(0)
    return rows @ rows.T


@jax.jit
def _without_leaning(logits: Array) -> tuple[Array, Array]:
    shares = jax.nn.softmax(logits).mean(range(1, logits.ndim - 1), keepdims=True) + _SMOOTHING
    return _root(logits - jnp.log(shares) / 2, 4), shares.reshape(len(logits), -1)


@jax.jit
def _root(logits: Array, degree: int) -> Array:
    return jnp.exp(jax.nn.log_softmax(logits) / degree)


def _normalised(roots: Array) -> Array:
    return roots * jax.lax.rsqrt(jnp.sqrt((roots**4).sum(-1, keepdims=True)))


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """One seed's result, with v(∅) taken as 0.

    Attributes:
        values: The Shapley values.
        deviations: A row for each client, as `Scorer` gives them for a model.
        covariance: The error that is due to the stand-in.
        alone: Each client's score alone.
        joint: Everybody's score together.
    """

    values: np.ndarray
    deviations: np.ndarray
    covariance: np.ndarray
    alone: np.ndarray
    joint: float


def exact_fit(design: Design, scorer: Scorer, outputs: Sequence[np.ndarray]) -> Fit:
    """From the real outputs of every coalition of `design`."""
    count = len(design.weights)
    table, deviations = _scored(scorer, _taker(outputs), design.weights, len(outputs))
    alone = table[:count] @ design.masks[:count]
    return Fit(design.weights @ table, deviations, np.zeros((count, count)), alone, table[-1])


def stand_in_fit(
    spline: Spline, scorer: Scorer, masks: np.ndarray, outputs: Sequence[np.ndarray]
) -> Fit:
    """From real outputs for `masks`: each client alone, in order, then everybody, then others."""
    design, count = spline.design, len(spline.sizes)
    known, total = masks[count:], len(design.masks)
    precision, predictor = spline.precision(known), _predictor(spline, scorer, masks, outputs)

    # A coalition that was trained counts with its real outputs.
    rows = spline.rows(masks)
    real_weights = np.where(rows >= 0, design.weights[:, rows], 0)
    guessed_weights = design.weights * ~np.isin(np.arange(total), rows)
    real, real_deviations = _scored(scorer, _taker(outputs), real_weights, total)
    predict = predictor(design.masks, spline.carried(known, precision))
    table, deviations = _scored(scorer, predict, guessed_weights, total)
    table[rows[rows >= 0]] = real[rows >= 0]

    diagonal = np.diagonal(precision)
    left_out = predictor(known, np.eye(len(known)) - precision / diagonal[:, None])
    misses = real[count:] - _scored(scorer, left_out, np.zeros((0, len(known))), total)[0]
    if not (np.isfinite(table).all() and np.isfinite(misses).all()):
        raise InputError("the metric is not finite on a blend of the trained models' outputs")
    guess = _GUESS**2 * np.mean((real[count] - real[:count]) ** 2)
    freedom = _GUESS_WEIGHT + len(known)
    scale = (_GUESS_WEIGHT * guess + (misses**2 * diagonal).sum()) / freedom
    covariance = scale * student(freedom) * spline.uncertainty(known, precision)
    covariance += design.sampling_covariance(table)
    values = design.weights @ table
    return Fit(values, deviations + real_deviations, covariance, real[:count], real[count])


def stand_in_values(
    spline: Spline, scorer: Scorer, masks: np.ndarray, outputs: Sequence[np.ndarray]
) -> Callable[[np.ndarray], np.ndarray]:
    """The predicted scores of any coalitions that are not empty, from `stand_in_fit`'s inputs."""
    known = masks[len(spline.sizes) :]
    precision, predictor = spline.precision(known), _predictor(spline, scorer, masks, outputs)

    def values(wanted: np.ndarray) -> np.ndarray:
        predict = predictor(wanted, spline.carried(known, precision, wanted))
        return _scored(scorer, predict, np.zeros((0, len(wanted))), len(spline.design.masks))[0]

    return values


def _predictor(
    spline: Spline, scorer: Scorer, masks: np.ndarray, outputs: Sequence[np.ndarray]
) -> Callable[[np.ndarray, np.ndarray], Callable[[np.ndarray], Any]]:
    """`predictor(coalitions, carried)(rows)` gives the outputs of those rows of `coalitions`."""
    count = len(spline.sizes)
    blend = Blend.of(np.stack(outputs[:count]), scorer.form.kind != "values", scorer.form.compact)
    known = spline.weights(masks[count:]).astype(np.float32)
    # The stack of residuals is padded to one of a few lengths, so that few programs are compiled.
    spare = ((0, power_of_two(max(len(known), 16)) - len(known)),)
    real_outputs = np.pad(np.stack(outputs[count:]), spare + ((0, 0),) * outputs[0].ndim, "edge")
    residuals = blend.residuals(np.pad(known, (*spare, (0, 0)), "edge"), real_outputs)

    def predictor(coalitions: np.ndarray, carried: np.ndarray) -> Callable[[np.ndarray], Any]:
        weights = spline.weights(coalitions).astype(np.float32)
        return lambda rows: blend.outputs(
            weights[rows], np.pad(carried[rows].astype(np.float32), ((0, 0), *spare)), residuals
        )

    return predictor


def rows_covariance(deviations: np.ndarray, freedom: int) -> np.ndarray:
    """The values' covariance over draws of the validation rows."""
    # Half of the rows may lack a class that the metric needs.
    usable = deviations[:, np.isfinite(deviations).all(0)]
    if not usable.size:
        raise InputError("the metric is not finite on half of the validation rows: use more rows")
    share = usable.shape[1] / deviations.shape[1]
    return usable @ usable.T / share * student(freedom * share)


def seeds_covariance(values: np.ndarray) -> np.ndarray:
    """The covariance of the mean of these values, which have a row for each seed."""
    freedom, spread = len(values) - 1, values - values.mean(0)
    if not freedom:
        return np.zeros((values.shape[1],) * 2)
    pooled = _POOLED_SEEDS * (spread**2).mean(1).sum() / freedom * np.eye(values.shape[1])
    freedom += _POOLED_SEEDS
    return (spread.T @ spread + pooled) / freedom / len(values) * student(freedom)


def student(freedom: float) -> float:
    """The factor on a variance that makes ±1.96 standard errors Student's 95% interval."""
    from scipy.special import stdtrit  # Slow to import.

    return float(stdtrit(freedom, 0.975) / 1.96) ** 2


def _scored(
    scorer: Scorer, outputs: Callable[[np.ndarray], Any], weights: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """The score of `outputs` of each column of `weights`, and their deviations so weighted."""
    table, total = np.empty(weights.shape[1]), np.zeros(())
    for rows, real in scorer.chunks(len(table), most):
        values, deviations = scorer(jnp.asarray(outputs(rows)))
        table[rows[:real]] = values[:real]
        total = total + weights[:, rows[:real]].astype(np.float32) @ deviations[:real]
    return table, total


def _taker(outputs: Sequence[np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda rows: np.stack([outputs[row] for row in rows])
