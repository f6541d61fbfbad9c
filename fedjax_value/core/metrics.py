"""Losses give a number for each sample; metrics give one for a whole set, higher being better."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fedjax_value.core.checks import InputError, is_concrete
from fedjax_value.core.model import Model
from fedjax_value.core.trees import PyTree, ratio, widen

Loss = Callable[[Any, Any], Array]
Metric = Callable[[Any, Any], Array]


def cross_entropy(outputs: Float[Array, "batch classes"], y: Any) -> Float[Array, " batch"]:
    """Softmax cross-entropy of logits. A label out of range gives NaN, in the gradient too."""
    chosen = _one_hot(outputs, y)
    logits = widen(outputs) * jnp.where(chosen.any(-1, keepdims=True), 1, jnp.nan)
    logs = jax.nn.log_softmax(logits)
    return -jnp.where(chosen | jnp.isnan(logs), logs, 0).sum(-1)


def accuracy(outputs: Float[Array, "batch classes"], y: Any) -> Float[Array, ""]:
    """The share of rows whose largest output is at the label. A row with a NaN is wrong."""
    return hits(outputs, y).mean(dtype=jnp.float32)


def hits(outputs: Float[Array, "batch classes"], y: Any) -> Array:
    """For each row, whether it is right."""
    _check_shapes(outputs, y)
    return (jnp.argmax(outputs, -1) == y) & ~jnp.isnan(outputs).any(-1)


def balanced_accuracy(outputs: Float[Array, "batch classes"], y: Any) -> Float[Array, ""]:
    """The mean recall of the classes that `y` holds."""
    right, actual, _ = _by_class(outputs, y)
    return ratio(right, actual).mean(where=actual > 0)


def macro_f1(outputs: Float[Array, "batch classes"], y: Any) -> Float[Array, ""]:
    """The mean F1 of the classes that `y` holds or that are predicted, as in scikit-learn."""
    right, actual, predicted = _by_class(outputs, y)
    return ratio(2 * right, actual + predicted).mean(where=actual + predicted > 0)


def squared_error(outputs: Array, y: Any) -> Float[Array, " batch"]:
    """A loss for regression: each row's mean squared error. A last axis of 1 is optional."""
    outputs, y = _as_columns(outputs, y)
    return ((outputs - y) ** 2).mean(1)


def r_squared(outputs: Array, y: Any) -> Float[Array, ""]:
    """R², averaged over the targets. One that is constant scores 1 if it is met, and else 0."""
    outputs, y = _as_columns(outputs, y)
    error, varies = ((outputs - y) ** 2).mean(0), (y != y[0]).any(0)
    return jnp.where(varies, 1 - ratio(error, y.var(0)), error == 0).mean()


def negative_squared_error(outputs: Array, y: Any) -> Float[Array, ""]:
    """Minus the mean squared error."""
    return -squared_error(outputs, y).mean()


def negative_loss(outputs: Float[Array, "batch classes"], y: Any) -> Float[Array, ""]:
    """Minus the mean cross-entropy: a metric without the steps that accuracy has."""
    return -cross_entropy(outputs, y).mean()


BUILT_IN = (cross_entropy, accuracy, negative_loss, balanced_accuracy, macro_f1)
"""The scores whose labels are known to be class numbers."""


def check_labels(score: Callable, model: Model, params: PyTree, x: Any, y: Any) -> None:
    """Raise if `score` is one of the functions above and the model has no output for a label."""
    if score in BUILT_IN and is_concrete(y):
        check_label_range(_apply.eval_shape(model, params, x), y)


def check_label_range(outputs: Any, y: Any) -> None:
    """Raise unless `y` holds one class number for each row of `outputs`."""
    _check_shapes(outputs, y)
    labels, classes = np.asarray(y), outputs.shape[-1]
    wrong = labels[(labels < 0) | (labels >= classes) | (labels % 1 != 0)]
    if wrong.size:
        raise InputError(
            f"label {wrong[0]} is out of range: the model has {classes} outputs, "
            f"so labels are whole numbers from 0 to {classes - 1}"
        )


@functools.partial(jax.jit, static_argnums=0)
def _apply(model: Model, params: PyTree, x: Any) -> Any:
    return model.apply(params, x)


def _by_class(outputs: Array, y: Any) -> tuple[Array, Array, Array]:
    """For each class: its rows that are right, its rows, and the rows that are predicted as it."""
    actual, sound = _one_hot(outputs, y), ~jnp.isnan(outputs).any(-1, keepdims=True)
    predicted = _one_hot(outputs, jnp.argmax(outputs, -1)) & sound
    rows = tuple(range(actual.ndim - 1))
    return (actual & predicted).sum(rows), actual.sum(rows), predicted.sum(rows)


def _as_columns(outputs: Array, y: Any) -> tuple[Array, Array]:
    """Both as matrices. Broadcasting (n, 1) against (n,) would compare every pair of rows."""
    shape, wanted = jnp.shape(outputs), jnp.shape(y)
    if shape not in (wanted, (*wanted, 1)) and (*shape, 1) != wanted:
        raise InputError(f"targets have shape {wanted}, but the outputs have shape {shape}")
    return widen(outputs).reshape(shape[0], -1), widen(y).reshape(shape[0], -1)


def _one_hot(outputs: Array, y: Any) -> Array:
    _check_shapes(outputs, y)
    return jnp.asarray(y)[..., None] == jnp.arange(outputs.shape[-1])


def _check_shapes(outputs: Any, y: Any) -> None:
    if jnp.shape(y) != outputs.shape[:-1]:
        raise InputError(
            f"labels have shape {jnp.shape(y)}, but outputs of shape {outputs.shape} need one "
            "class number a row; if the labels are one-hot, pass y.argmax(-1)"
        )
