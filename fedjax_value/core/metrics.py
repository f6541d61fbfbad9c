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
from fedjax_value.core.trees import PyTree, widen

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
    _check_shapes(outputs, y)
    right = (jnp.argmax(outputs, -1) == y) & ~jnp.isnan(outputs).any(-1)
    return right.mean(dtype=jnp.float32)


def negative_loss(outputs: Float[Array, "batch classes"], y: Any) -> Float[Array, ""]:
    """Minus the mean cross-entropy: a metric without the steps that accuracy has."""
    return -cross_entropy(outputs, y).mean()


BUILT_IN = (cross_entropy, accuracy, negative_loss)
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


def _one_hot(outputs: Array, y: Any) -> Array:
    _check_shapes(outputs, y)
    return jnp.asarray(y)[..., None] == jnp.arange(outputs.shape[-1])


def _check_shapes(outputs: Any, y: Any) -> None:
    if jnp.shape(y) != outputs.shape[:-1]:
        raise InputError(
            f"labels have shape {jnp.shape(y)}, but outputs of shape {outputs.shape} need one "
            "class number a row; if the labels are one-hot, pass y.argmax(-1)"
        )
