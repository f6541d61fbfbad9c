"""From whatever a training gives to one array, which is small even for a vocabulary's logits."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.core import labels, metrics, model, trees
from fedjax_value.core.checks import InputError, check_samples
from fedjax_value.core.trees import PyTree
from fedjax_value.models.host import is_a

# Logits of over so many numbers are made compact, and a model gives at most so many at a time.
_MOST_HELD, _MOST_AT_ONCE, _MOST_ROWS = 2**20, 2**24, 256


@dataclasses.dataclass(frozen=True)
class Compact:
    """Logits that `compact` has reduced."""

    logits: np.ndarray


def compacts(metric: metrics.Metric, outputs: Any, y: Any) -> bool:
    """Whether logits of this shape are large, and the metric needs few of them."""
    shape = labels.logits_of(outputs).shape
    large = metric in metrics.REDUCED and math.prod(shape) > _MOST_HELD
    return large and labels.layout(outputs, y).classes >= labels.FEWEST_CLASSES


@jax.jit
def compact(outputs: Any, y: Any, rivals: Array) -> Array:
    """Logits for the label, each rival, the likeliest other class, and all the rest together."""
    leads = labels.logit_gaps(outputs, y, rivals)
    largest, summed = leads[..., -2:-1], leads[..., -1:]
    gap = jnp.minimum(jnp.nan_to_num(largest - summed), -1e-7)
    rest = summed + jnp.log(-jnp.expm1(gap))
    return jnp.concatenate([jnp.zeros_like(rest), leads[..., :-1], rest], -1)


class Reader:
    """Reads an array of outputs, or runs a model on the validation set a slice at a time.

    Attributes:
        kind: The kind of outputs. Unless it was declared, the first ones tell.
        rivals: Those of `compact`: the starting model's, or with none the commonest classes.
    """

    def __init__(self, x: PyTree, y: np.ndarray, metric: metrics.Metric, kind: str | None) -> None:
        self.x, self.y, self.metric, self.kind = x, y, metric, kind or "logits"
        self.rivals: np.ndarray | None = None
        self._undeclared = self._in_doubt = kind is None
        if x is not None:
            self.x = trees.to_numpy(x)
            check_samples("the validation set", self.x, y)
            if metric in metrics.BUILT_IN:
                labels.check_shifted(self.x, y)

    def __call__(
        self, given: Any, *, is_start: bool = False, is_joint: bool = False
    ) -> np.ndarray | Compact:
        if isinstance(given, Compact):
            return given
        if callable(given):
            predict = self._predictor(given)
            shape = len(self.y), *predict(slice(2)).shape[1:]
        else:
            array = _numbers(given)
            predict, shape = array.__getitem__, array.shape
        size = min(max(_MOST_AT_ONCE // max(math.prod(shape[1:]), 1), 1), _MOST_ROWS)
        slices = [slice(start, start + size) for start in range(0, len(self.y), size)]
        whole = jax.ShapeDtypeStruct(shape, np.float32)
        if self._in_doubt and math.prod(shape) > _MOST_HELD:
            self._settle(predict(slices[0]), math.prod(shape), is_joint)
        if not (self.kind == "logits" and compacts(self.metric, whole, self.y)):
            found = np.concatenate([*map(predict, slices)]) if callable(given) else _numbers(given)
            if self._in_doubt:
                self._settle(found, found.size, is_joint)
            return found.astype(float)

        labels.check(whole, self.y)
        if self.rivals is None and not is_start:
            counts = np.bincount(self.y[self.y >= 0], minlength=shape[-1]).astype("f4")
            common = (np.broadcast_to(counts, (*self.y[r].shape, shape[-1])) for r in slices)
            self.rivals = np.concatenate([*map(_rivals, common, (self.y[r] for r in slices))])
        parts, rivals = [], []
        for rows in slices:
            outputs, y = predict(rows), self.y[rows]
            rivals.append(_rivals(outputs, y) if self.rivals is None else self.rivals[rows])
            parts.append(np.asarray(compact(outputs, y, rivals[-1])))
        self.rivals = np.concatenate(rivals)
        return Compact(np.concatenate(parts))

    def _settle(self, outputs: np.ndarray, size: int, is_joint: bool) -> None:
        """Rows that sum to 1 are probabilities. Other numbers between 0 and 1 may be either."""
        one_logit = size == self.y.size
        found = model.activation_of(outputs, one_logit)
        if self._undeclared and found == model.SOFTMAX:
            self.kind, found = "probabilities", None
        bounded = found in (model.SIGMOID, model.SOFTMAX)
        self._undeclared, self._in_doubt = False, bounded or not outputs.any()
        if bounded and is_joint and metrics.needs_logits(self.metric, one_logit):
            raise InputError(
                "its outputs all lie between 0 and 1, as a sigmoid's do, so they may be no logits: "
                'pass outputs="probabilities" or outputs="logits"'
            )

    def _predictor(self, model: Any) -> Callable[[slice], np.ndarray]:
        if self.x is None:
            raise InputError("it is a model, which needs the validation inputs: pass x_val=")
        if is_a(model, "torch.Module"):
            from fedjax_value.models.torch import Network  # PyTorch is an extra.

            model = functools.partial(Network(model), {})

        def predict(rows: slice) -> np.ndarray:
            try:
                outputs = model(trees.take(self.x, rows))
            except Exception as error:  # The user's code can raise anything.
                raise InputError(f"its model raised {type(error).__name__}: {error}") from error
            return _numbers(labels.logits_of(outputs))

        return predict


_rivals = jax.jit(functools.partial(labels.top_classes, count=labels.TOP_K))


def _numbers(outputs: Any) -> np.ndarray:
    try:
        array = trees.as_numpy(getattr(outputs, "logits", outputs))
        return array if trees.is_float(array) else array.astype(float)
    except (TypeError, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"its outputs are not one array of numbers: {cause}") from error
