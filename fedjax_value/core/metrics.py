"""Losses give a number for each sample; metrics give one for a whole set, higher being better.

A metric's `weights` counts each row so many times. Its derivative in them says how far the score
depends on which rows were drawn. `labels.py` has the forms that class labels may take.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fedjax_value.core import labels
from fedjax_value.core.checks import InputError, is_concrete
from fedjax_value.core.labels import area_under_curves
from fedjax_value.core.model import SOFTMAX, Model, forward, last_activation
from fedjax_value.core.trees import PyTree, along_rows, is_float, length, ratio, widen

Loss = Callable[[Any, Any], Array]
Metric = Callable[[Any, Any], Array]
Logits = Float[Array, "batch classes"]
Score = Float[Array, ""]

# What people call the two arguments of a metric. A bare y may be either.
_LABELS = re.compile(r"(^|_)(true|truth|actual|gold|gt|label|target|reference|observed)s?($|_)")
_OUTPUTS = re.compile(r"pred|logit|output|prob|score|hat|^(p|z|out)$")


def cross_entropy(outputs: Logits, y: Any) -> Float[Array, " batch"]:
    """Softmax cross-entropy of logits, for each label. One logit a label is a binary problem.

    A negative label gives 0. One out of range gives NaN, in the gradient too.
    """
    logits, y = labels.labelled(outputs, y)
    chosen, ignored = _one_hot(logits, y), (y < 0)[..., None]
    logits = jnp.where(ignored, 0, widen(logits))
    logs = jax.nn.log_softmax(logits * jnp.where(ignored | chosen.any(-1)[..., None], 1, jnp.nan))
    return -jnp.where(chosen | jnp.isnan(logs), logs, 0).sum(-1)


def accuracy(outputs: Logits, y: Any, *, weights: Any = None) -> Score:
    """The share of the labels at which the largest output is. A row with a NaN is wrong."""
    return _labelled_mean(hits(outputs, y), outputs, y, weights)


def hits(outputs: Logits, y: Any) -> Array:
    """For each label, whether it is met."""
    logits, y = labels.labelled(outputs, y)
    return (jnp.argmax(logits, -1) == y) & ~jnp.isnan(logits).any(-1)


def balanced_accuracy(outputs: Logits, y: Any, *, weights: Any = None) -> Score:
    """The mean recall of the classes that `y` holds."""
    right, actual, _ = _by_class(outputs, y, weights)
    recall = ratio(right, actual).mean(-1, where=actual > 0)
    return recall.mean(where=actual.any(-1)) * labels.soundness(outputs, y)


def macro_f1(outputs: Logits, y: Any, *, weights: Any = None) -> Score:
    """The mean F1 of the classes that `y` holds or that are predicted, as in scikit-learn.

    With several labels a row, it is the mean of their F1 scores for yes.
    """
    counts = jnp.stack(_by_class(outputs, y, weights))
    right, actual, predicted = counts[..., 1] if labels.layout(outputs, y).several else counts
    scores = ratio(2 * right, actual + predicted)
    return scores.mean(where=actual + predicted > 0) * labels.soundness(outputs, y)


def auroc(outputs: Array, y: Any, *, weights: Any = None) -> Score:
    """The area under the ROC curve: how often a row of a class outscores one of another.

    A tie counts half. `outputs` are logits, or for two classes any one score for class 1. With
    more, it is the mean over the classes in `y` of each against the rest, by its probability; with
    several labels a row, the mean over those. It is NaN if `y` has one class only or a label out of
    range, or if an output is NaN.
    """
    logits, classes = labels.labelled(outputs, y)
    counts = _counts(classes, weights)
    logits = jnp.where((classes < 0)[..., None], 0, widen(logits))
    parts = logits, jnp.maximum(classes, 0).astype(int), counts
    if labels.layout(outputs, y).several:
        area = jnp.nanmean(jax.vmap(area_under_curves, 1)(*parts))
    else:
        area = area_under_curves(*(part.reshape(-1, *part.shape[classes.ndim :]) for part in parts))
    return jnp.where(jnp.isnan(logits).any(), jnp.nan, area) * labels.soundness(outputs, y)


def squared_error(outputs: Array, y: Any) -> Float[Array, " batch"]:
    """A loss for regression: each row's mean squared error. A last axis of 1 is optional."""
    outputs, y = _as_columns(outputs, y)
    return ((outputs - y) ** 2).mean(1)


def r_squared(outputs: Array, y: Any, *, weights: Any = None) -> Score:
    """R², averaged over the targets. One that is constant scores 1 if it is met, and else 0."""
    outputs, y = _as_columns(outputs, y)
    error, spread = (_mean((y - guess) ** 2, weights) for guess in (outputs, _mean(y, weights)))
    return jnp.where((y != y[0]).any(0), 1 - ratio(error, spread), error == 0).mean()


def negative_squared_error(outputs: Array, y: Any, *, weights: Any = None) -> Score:
    """Minus the mean squared error."""
    return -_mean(squared_error(outputs, y), weights)


def negative_loss(outputs: Logits, y: Any, *, weights: Any = None) -> Score:
    """Minus the mean cross-entropy: a metric without the steps that accuracy has."""
    return -_labelled_mean(cross_entropy(outputs, y), outputs, y, weights)


BUILT_IN = (cross_entropy, accuracy, negative_loss, balanced_accuracy, macro_f1, auroc)
"""The scores whose labels are known to be class numbers."""
REGRESSION = (squared_error, r_squared, negative_squared_error)
REDUCED: dict[Metric, Metric] = {
    accuracy: labels.gap_accuracy,
    negative_loss: labels.gap_negative_loss,
}
"""The metrics that a few numbers for each label suffice for, and their forms on those."""


@dataclasses.dataclass(frozen=True)
class Named:
    """A metric, what a report calls it, and what one of its units is."""

    metric: Metric
    title: str
    unit: str


METRICS = {
    "accuracy": Named(
        accuracy, "accuracy", "the share of the rows, or their labels, that are right, from 0 to 1"
    ),
    "balanced-accuracy": Named(
        balanced_accuracy, "balanced accuracy", "the classes' mean recall, from 0 to 1"
    ),
    "macro-f1": Named(macro_f1, "macro F1", "the classes' mean F1 score, from 0 to 1"),
    "auroc": Named(auroc, "AUROC", "the area under the ROC curve: 0.5 for a guess, 1 at best"),
    "negative-loss": Named(
        negative_loss, "negative loss", "minus the cross-entropy, in nats a label"
    ),
    "r2": Named(r_squared, "R²", "the share of the target's variance that is explained"),
    "negative-squared-error": Named(
        negative_squared_error, "negative squared error", "in the target's unit, squared"
    ),
}
"""The built-in metrics, by their names on the command line."""


def name_of(metric: Metric) -> str:
    """A metric's key in `METRICS`, or else its function's name."""
    names = (name for name, named in METRICS.items() if named.metric is metric)
    return next(names, getattr(metric, "__name__", type(metric).__name__))


def loss_for(metric: Metric) -> Loss:
    """The loss that goes with a metric: the squared error for a regression's."""
    return squared_error if metric in REGRESSION else cross_entropy


def by_sample(loss: Loss, outputs: PyTree, y: PyTree) -> tuple[Array, Array]:
    """For each sample, the sum of its labels' losses, and how many of its labels count.

    The loss of a set is the ratio of their totals, so every token weighs the same.
    """
    check_order(loss)
    losses, rows = jnp.asarray(loss(outputs, y)), length(y)
    counted = jnp.ones(losses.shape, bool)
    if loss is cross_entropy:
        counted = labels.labelled(outputs, y)[1] >= 0
    elif losses.shape != (rows,):
        if losses.shape != getattr(y, "shape", None):
            raise InputError(
                f"loss(outputs, y) must give one number a sample, shape {(rows,)}, or one a label, "
                f"not shape {losses.shape}"
            )
        if not is_float(y) and labels.logits_of(outputs).ndim > y.ndim:
            counted = y >= 0
    within = tuple(range(1, losses.ndim))
    return jnp.where(counted, losses, 0).sum(within), counted.sum(within)


def mean_loss(loss: Loss, outputs: PyTree, y: PyTree) -> Score:
    """The loss of a whole set."""
    sums, counts = by_sample(loss, outputs, y)
    return widen(sums).sum() / counts.sum()


def scored(metric: Metric, keep: bool, y_val: PyTree, outputs: PyTree, anybody: Any = True) -> Any:
    """One model's value, with its outputs beside it if `keep`.

    A client's update may overflow, which accuracy counts as wrong. But without `anybody`, outputs
    of NaN are a fault of the model or of the validation set, and no value means anything.
    """
    check_order(metric)
    value = metric(outputs, y_val)
    if jnp.shape(value) != ():
        raise InputError(f"metric(outputs, y) must give one number, not shape {jnp.shape(value)}")
    if anybody is not True:
        value = jnp.where(~anybody & _undefined(metric, outputs, y_val), jnp.nan, value)
    return (widen(value), outputs) if keep else widen(value)


def _undefined(metric: Metric, outputs: PyTree, y: PyTree) -> Array:
    """A metric of the user's own may ignore some outputs, but not all."""
    if metric in BUILT_IN:
        logits, y = labels.labelled(outputs, y)
        return (jnp.isnan(logits).any(-1) & (y >= 0)).any()
    if metric in REDUCED.values():
        return jnp.isnan(outputs).any()
    return jnp.stack([jnp.isnan(leaf).all() for leaf in jax.tree.leaves(outputs)]).all()


def output_shapes(model: Model, params: PyTree, x: Any) -> Any:
    """The shapes of the model's outputs. It is traced once for each shape of the arguments."""
    return forward.eval_shape(model, params, x)


def check_labels(score: Callable, model: Model, params: PyTree, x: Any, y: Any) -> None:
    """Raise if a JAX model, the labels and a metric or a loss don't suit each other."""
    check_order(score)
    if score in (*BUILT_IN, *REGRESSION):
        outputs = output_shapes(model, params, x)
        probe = functools.partial(last_activation, model, params, x)
        check_outputs(score, outputs, x, y, probe)


def check_outputs(
    score: Callable, outputs: Any, x: Any, y: Any, probe: Callable[[bool], str | None]
) -> None:
    """The same for any model, given its outputs' shapes and `activations.probed` for it."""
    if score in (*BUILT_IN, *REGRESSION) and is_concrete(y):
        check_label_range(outputs, y, score)
    if score not in BUILT_IN:
        return
    labels.check_shifted(x, y)
    form = labels.layout(outputs, y)
    if needs_logits(score, form.one_logit) and (found := probe(form.one_logit)):
        if score is auroc and form.classes == 2 and found == SOFTMAX:
            return
        raise InputError(
            f"the model ends in {found}, but {name_of(score)} takes logits: leave that last step "
            "out of the model, or pass a metric or a loss of your own"
        )


def needs_logits(score: Callable, one_logit: bool) -> bool:
    """Whether an activation changes it. None moves a row's largest output, or reorders rows."""
    return score not in ((auroc,) if one_logit else (accuracy, balanced_accuracy, macro_f1))


def check_order(score: Callable) -> None:
    """Raise if the names of its arguments say that it takes the labels first."""
    if not callable(score):
        raise InputError(f"a metric or a loss is a function (outputs, y), not {score!r:.40}")
    first, second = (*_arguments(score, False), *_arguments(score, True), "", "")[:2]
    if first == "estimator":
        raise InputError("a scorer takes an estimator: pass a function (outputs, y) as the metric")
    leans = [-1 if _OUTPUTS.search(n) else int(bool(_LABELS.search(n))) for n in (first, second)]
    if leans[0] > leans[1] and (leans[0] > 0 or first[:1] in "yt" or "pred" in second):
        name = name_of(score)
        raise InputError(
            f"{name} takes ({first}, {second}), but the order here is (outputs, y): pass "
            f"lambda outputs, y: {name}(y, outputs), and negate a metric for which lower is better"
        )


def _arguments(function: Callable, unwrapped: bool) -> list[str]:
    try:
        found = inspect.signature(function, follow_wrapped=unwrapped).parameters.values()
    except ValueError:  # It is compiled code.
        return []
    return [p.name.lower() for p in found if p.kind <= p.POSITIONAL_OR_KEYWORD]


def check_label_range(outputs: Any, y: Any, score: Callable | None = None) -> None:
    """Raise unless the labels suit outputs of these shapes. With no `score`, they are classes."""
    if score in REGRESSION:
        if not np.isfinite(np.asarray(y)).all():
            raise InputError("the targets hold NaN or an infinity: leave those rows out")
        return
    labels.check(outputs, y)
    if score is auroc:
        check_two_classes(y)


def check_two_classes(y: Any) -> None:
    """Raise if AUROC would have no meaning."""
    if (np.unique(y) >= 0).sum() < 2:
        raise InputError("AUROC needs two classes among the validation rows, which hold one")


def _spread(weights: Any, rows: Array) -> Array:
    return jnp.broadcast_to(along_rows(widen(weights), rows), rows.shape)


def _mean(rows: Array, weights: Any) -> Array:
    return rows.mean(0) if weights is None else jnp.average(rows, 0, _spread(weights, rows))


def _counts(y: Array, weights: Any) -> Array:
    """How much each label counts."""
    return jnp.where(y >= 0, 1.0 if weights is None else _spread(weights, y), 0)


def _labelled_mean(each: Array, outputs: Any, y: Any, weights: Any) -> Array:
    counts = _counts(labels.labelled(outputs, y)[1], weights)
    return (counts * each).sum() / counts.sum() * labels.soundness(outputs, y)


def _by_class(outputs: Any, y: Any, weights: Any) -> tuple[Array, Array, Array]:
    """For each class: its rows that are right, its rows, and the rows that are predicted as it.

    With several labels a row, each has its own two classes.
    """
    several, (logits, y) = labels.layout(outputs, y).several, labels.labelled(outputs, y)
    actual, sound = _one_hot(logits, y), ~jnp.isnan(logits).any(-1, keepdims=True)
    predicted = _one_hot(logits, jnp.argmax(logits, -1)) & sound
    rows, counts = tuple(range(y.ndim - several)), _counts(y, weights)[..., None]
    right, actual, predicted = (
        (counts * m).sum(rows) for m in (actual & predicted, actual, predicted)
    )
    return right, actual, predicted


def _as_columns(outputs: Array, y: Any) -> tuple[Array, Array]:
    """Both as matrices. Broadcasting (n, 1) against (n,) would compare every pair of rows."""
    outputs = labels.logits_of(outputs)
    shape, wanted = jnp.shape(outputs), jnp.shape(y)
    if shape not in (wanted, (*wanted, 1)) and (*shape, 1) != wanted:
        raise InputError(f"targets have shape {wanted}, but the outputs have shape {shape}")
    return widen(outputs).reshape(shape[0], -1), widen(y).reshape(shape[0], -1)


def _one_hot(logits: Array, y: Array) -> Array:
    return y[..., None] == jnp.arange(logits.shape[-1])
