"""Signs that a saved run diverged, or is not what it is said to be."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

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
# Other shuffles alone seldom change the length of a round's step by this factor.
_OTHER_LENGTH = 1.7
# The saved models' mean may miss the next checkpoint by this part of the round's step.
_ROUNDING = 0.1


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


def of_course(first: float, last: float) -> list[str]:
    """A doubt if the model got worse."""
    worse = f"training raised the validation loss, from {first:.4g} to {last:.4g}"
    return [worse] if last > first + 0.1 * abs(first) else []


def distance(one: Flat, other: Flat) -> float:
    """Between two models."""
    return math.hypot(*(float(np.linalg.norm(one[name] - other[name])) for name in one))


@dataclasses.dataclass(frozen=True)
class Fit:
    """How a round's saved step compares with what the clients did. NaN is for the unknown.

    Attributes:
        length: The saved step's, over that of the step that training again gave.
        miss: The distance between those two, over the mean length of the clients' updates.
        unsent: That between the saved step and the saved models' mean, over the step's length.
    """

    length: float = math.nan
    miss: float = math.nan
    unsent: float = math.nan

    @classmethod
    def of(
        cls, before: Flat, after: Flat, again: Flat | None, sent: Flat | None, reach: float
    ) -> "Fit":
        """From the checkpoints, the means of the clients' new and saved models, and their reach."""
        step = distance(before, after)
        found = cls(unsent=distance(after, sent) / (step or math.inf)) if sent else cls()
        if not (again and (length := distance(before, again))):
            return found
        return cls(step / length, distance(after, again) / reach, found.unsent)


def of_fits(fits: Sequence[Fit], labels: Sequence[str]) -> Iterator[str]:
    """Name the checkpoints that do not follow from the one before."""
    length, miss, unsent = np.array([dataclasses.astuple(fit) for fit in fits]).T

    def named(odd: np.ndarray) -> str:
        first = [labels[number + 1] for number in np.flatnonzero(odd).tolist()]
        return ", ".join(first[:3]) + f" and {len(first) - 3} more" * (len(first) > 3)

    if (unsent > _ROUNDING).any():
        yield (
            f"the saved client models do not average to {named(unsent > _ROUNDING)}: a model is "
            "missing or is of another round, or the server did more than take the mean by size"
        )
    if not (known := np.isfinite(miss) & np.isfinite(length)).any():
        return
    usual, usual_miss = np.median(length[known]), np.median(miss[known])
    if usual_miss > 1.5 or (usual_miss > 0.25 and not 1 / _OTHER_LENGTH < usual < _OTHER_LENGTH):
        yield (
            f"training as described does not lead from {labels[0]} to {labels[-1]}: the saved "
            f"steps are {usual:.2g} times as long as its own. Check the learning rate, the batch "
            "size, the epochs, the optimiser and the cohorts, and that every round was saved"
        )
        return
    other_length = (length > _OTHER_LENGTH * usual) | (length < usual / 10)
    far = (miss > max(4 * usual_miss, 0.6)) | (other_length & (miss > max(2 * usual_miss, 0.25)))
    if (odd := far | (length == 0) | ((length > 2.5) & (miss > 0.6))).any():
        yield (
            f"{named(odd)} cannot have followed from the checkpoint before in one round: one is "
            "missing, out of order or from another run, or that round had another cohort"
        )
