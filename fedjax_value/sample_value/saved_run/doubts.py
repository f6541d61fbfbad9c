"""Signs that a saved run diverged."""

import dataclasses
import math

import jax
import numpy as np

from fedjax_value.backends.learner import Flat
from fedjax_value.core import trees
from fedjax_value.core.checks import InputError
from fedjax_value.sample_value.label_watch import is_dead
from fedjax_value.sample_value.saved_run.models import SavedRun
from fedjax_value.sample_value.saved_run.part import Part

UNSTABLE = (
    "training as described has diverged, so no sample is ranked: check learning_rate and optimizer"
)

# A loss of over so many times the first is not what learning does. Between the first checkpoint
# and the last, so many validation rows are enough to see that.
_BLOWN_UP, _FEW_ROWS = 10, 16


def course(run: SavedRun, held: Part) -> tuple[float, float, str]:
    """The first and the last validation loss; and if training diverged, where."""

    def loss(part: Part, number: int) -> float:
        sums, counts, _ = part.evaluate(*run.at(number))
        return float(sums.sum() / max(counts.sum(), 1))

    def diverged(number: int, how: str) -> str:
        return f"training diverged, so no sample is ranked: {run.labels[number]} {how}"

    if not math.isfinite(first := loss(held, 0)):
        raise InputError(f"the validation loss of {run.labels[0]} is not finite")
    if run.broken is not None:
        return first, math.nan, diverged(run.broken, "is not finite")
    some = np.linspace(0, held.size - 1, min(held.size, _FEW_ROWS)).astype(int)
    few, last = dataclasses.replace(held, data=trees.take(held.data, some)), loss(held, run.rounds)
    for number in range(1, run.rounds + 1):
        own = last if number == run.rounds else loss(few, number)
        if not own <= (ceiling := first + _BLOWN_UP * max(abs(first), 1)):
            own = own if number == run.rounds else loss(held, number)
        if not own <= ceiling:
            how = f"has a validation loss of {own:.3g}, and the first has {first:.3g}"
            return first, last, diverged(number, how)
    if _ignores_inputs(few, *run.at(run.rounds)):
        return first, last, diverged(run.rounds, "gives the same outputs whatever the input")
    return first, last, ""


def _ignores_inputs(few: Part, trained: Flat, statistics: Flat) -> bool:
    """Whether the rows' losses stay as they are when each is given another's input."""
    (x, y), others = few.data, trees.take(few.data[0], np.roll(np.arange(few.size), 1))
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(others), strict=True)
    differ = np.any([(one != other).reshape(few.size, -1).any(1) for one, other in pairs], 0)
    parts = few, dataclasses.replace(few, data=(others, y))
    own, swapped = (part.losses(trained, statistics) for part in parts)
    return is_dead((own == swapped)[differ & (own != 0)])


def training_warnings(first: float, last: float) -> list[str]:
    """A warning if the model got worse."""
    worse = f"training raised the validation loss, from {first:.4g} to {last:.4g}"
    return [worse] if last > first + 0.1 * abs(first) else []
