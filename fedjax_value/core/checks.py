"""Argument checks. Bad structure raises while tracing; traced numbers are let through."""

import inspect
import math
import numbers
import re
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.core
import numpy as np

# What people call the two arguments of a metric. A bare y may be either.
_LABELS = re.compile(r"(^|_)(true|truth|actual|gold|gt|label|target|reference|observed)s?($|_)")
_OUTPUTS = re.compile(r"pred|logit|output|prob|score|hat|^(p|z|out)$")


class InputError(ValueError):
    """An argument or a file cannot be used. The message is one line that names the cause."""


class ValuationWarning(UserWarning):
    """The values were computed, but something limits how far they can be trusted."""


def is_concrete(*trees: Any) -> bool:
    """Whether every leaf can be read now, which is not so for what `jit` or `vmap` is tracing."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or raise unless it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_range(
    name: str, value: Any, low: float, high: float = math.inf, *, open_low: bool = False
) -> None:
    """Raise unless every number in `value` is finite and between `low` and `high`."""
    if not is_concrete(value):
        return
    array = np.asarray(value, dtype=float)
    good = np.isfinite(array) & (array > low if open_low else array >= low) & (array <= high)
    if not good.all():
        bounds = f"{'above' if open_low else 'at least'} {low:g}"
        bounds += f" and at most {high:g}" if high < math.inf else ""
        raise InputError(f"{name} must be finite, {bounds}, not {array[~good].flat[0]:g}")


def check_positive(name: str, value: Any) -> None:
    """Raise unless every number in `value` is finite and above 0."""
    check_range(name, value, 0, open_low=True)


def check_samples(name: str, x: Any, y: Any, *, allow_empty: bool = False) -> int:
    """Return how many samples `x` and `y` hold, or raise if their leaves disagree."""
    x_rows, y_rows = (
        sorted({np.shape(leaf)[0] if np.ndim(leaf) else -1 for leaf in jax.tree.leaves(tree)})
        for tree in (x, y)
    )
    if not x_rows or not y_rows or -1 in x_rows + y_rows:
        raise InputError(f"{name}: x and y must be arrays with a row for each sample")
    if len(x_rows) > 1 or x_rows != y_rows:
        x_text, y_text = (" and ".join(map(str, counts)) for counts in (x_rows, y_rows))
        raise InputError(f"{name}: x and y differ in length: x has {x_text} rows, y has {y_text}")
    if x_rows == [0] and not allow_empty:
        raise InputError(f"{name} has no rows")
    return x_rows[0]


def check_order(score: Callable) -> None:
    """Raise if the names of its arguments say that a metric or a loss takes the labels first."""
    if not callable(score):
        raise InputError(f"a metric or a loss is a function (outputs, y), not {score!r:.40}")
    first, second = (*_arguments(score, False), *_arguments(score, True), "", "")[:2]
    if first == "estimator":
        raise InputError("a scorer takes an estimator: pass a function (outputs, y) as the metric")
    roles = [-1 if _OUTPUTS.search(n) else int(bool(_LABELS.search(n))) for n in (first, second)]
    if roles[0] > roles[1] and (roles[0] > 0 or first[:1] in "yt" or "pred" in second):
        name = getattr(score, "__name__", type(score).__name__)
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
