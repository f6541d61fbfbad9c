"""The server's part of `fv.value_samples`: back through the rounds, from the validation loss.

It starts at u = ∇L, the gradient of the validation loss. In each round every client of the cohort
answers with what its samples earned along u, and with u as it is before its training. Those are
averaged as the models were. It is exact influence, but for the clients' unknown shuffles.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, check_choice
from fedjax_value.core.metrics import Loss, cross_entropy
from fedjax_value.core.records import Id, Roster
from fedjax_value.models.learner import Flat
from fedjax_value.samples.divergence import is_dead
from fedjax_value.samples.saved_run.client import Answer, Part, Visit
from fedjax_value.samples.saved_run.models import SavedRun

UNSTABLE = (
    "training as described has diverged, so no sample is ranked: check learning_rate and optimizer"
)

# A loss of over so many times the first is not what learning does. Between the first checkpoint
# and the last, so many validation rows are enough to see that.
_BLOWN_UP, _FEW_ROWS = 10, 16


def groups_of(groups: Any, y: Any, explain: str, loss: Loss) -> dict[Any, np.ndarray]:
    """By name, each group's rows. `fv.value_samples` lists the forms that `groups` takes."""
    check_choice("explain", explain, ("label", "prediction"))
    if explain == "prediction" and (groups is None or loss is not cross_entropy):
        raise InputError('explain="prediction" needs groups, and classes under the cross-entropy')
    count = trees.length(y)
    if groups is None:
        return {}
    if isinstance(groups, Mapping):
        return {name: _rows(name, rows, count) for name, rows in groups.items()}
    if isinstance(groups, str) and groups == "classes":
        (y,) = jax.tree.leaves(y)
        if y.size != count or (y != y // 1).any():
            raise InputError('groups="classes" needs one class for each validation row')
        labels = y.ravel().astype(int)
        return {
            int(label): np.flatnonzero(labels == label) for label in np.unique(labels[labels >= 0])
        }
    if np.shape(groups) != (count,):
        raise InputError(
            f'groups is "classes", a name for each of the {count} validation rows, or a dict of '
            "rows by name, such as {'that one': [7]}"
        )
    names, places = np.unique(trees.as_numpy(groups), return_inverse=True)
    return {name: np.flatnonzero(places == place) for place, name in enumerate(names.tolist())}


def relabelled(held: Part, run: SavedRun) -> Part:
    """The validation set, with the last checkpoint's predictions as its labels."""
    return dataclasses.replace(held, data=(held.data[0], held.evaluate(*run.at(run.rounds))[2]))


def _rows(name: Any, given: Any, count: int) -> np.ndarray:
    rows = np.atleast_1d(trees.as_numpy(given))
    if rows.dtype == bool and rows.shape == (count,):
        rows = np.flatnonzero(rows)
    if not rows.size:
        raise InputError(f"the group {name!r} has no rows")
    if rows.ndim > 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= count:
        raise InputError(
            f"the group {name!r} must list validation rows from 0 to {count - 1}, or be a mask of "
            "them"
        )
    return np.unique(rows)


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


@dataclasses.dataclass(frozen=True, eq=False)
class Server:
    """Everything that is known of a run.

    Attributes:
        run: Its global models.
        parts: By id, what answers for a client.
        sizes: By id, the samples of every client. For those that have no part, `stand_in` answers.
        stand_in: The validation set.
        cohorts: For each round, who trained in it.
        local_models: For each round, those that were saved.
        seed: For the clients' shuffles.
        shuffles: How many each draws in a round.
        batching: `Visit`'s `in_order` and `drop_last`.
    """

    run: SavedRun
    parts: Mapping[Id, Any]
    sizes: Mapping[Id, int]
    stand_in: Part
    cohorts: Sequence[Sequence[Id]]
    local_models: Sequence[Mapping[Id, Any]]
    seed: int
    shuffles: int
    batching: Mapping[str, bool] = dataclasses.field(default_factory=dict)

    def visit(self, number: int) -> Visit:
        """A round's message, with no directions yet."""
        before, statistics = self.run.at(number)
        return Visit(number, 0, before, None, statistics, {}, **self.batching)

    def sweep(
        self, targets: Sequence[tuple[Part, np.ndarray]], trajectory: bool, on_round: Callable
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values as [samples, targets], and each round's miss, as in `_round`.

        A target is the mean loss of some rows of a validation set.
        """
        totals = {name: np.zeros((self.sizes[name], len(targets))) for name in self.parts}
        after, statistics = self.run.at(self.run.rounds)
        directions, misses = None, np.zeros(self.run.rounds)
        for number in reversed(range(self.run.rounds)):
            if directions is None or trajectory:
                own = [held.gradient(after, statistics, rows) for held, rows in targets]
                own = jax.tree.map(lambda *leaves: np.stack(leaves), *own)
                directions = own if directions is None else plus(own, 1, directions)
            earlier = self.visit(number)
            visit = earlier._replace(statistics=statistics, directions=directions)
            directions, misses[number] = self._round(visit, after, totals)
            after, statistics = earlier.before, earlier.statistics
            on_round(number)
        return np.concatenate([*totals.values()]), misses

    def losses(self) -> Callable[[], np.ndarray]:
        """What gives every sample's own, under the last checkpoint. Remote clients answer now."""
        parts, last = [*self.parts.values()], copy.deepcopy(self.run.at(self.run.rounds))
        later = functools.partial(_losses, parts, last)
        return later if all(isinstance(part, Part) for part in parts) else later().copy

    def members(self, number: int) -> tuple[dict[Id, float], dict[Id, Flat], list[Id]]:
        """A round's shares and saved models by id; and those left out for a model not finite."""
        cohort, models = (
            [n for n in self.cohorts[number] if self.sizes[n]],
            self.local_models[number],
        )
        saved = {
            name: self.run.local(
                f"the model of the client {name!r} in round {number}", models[name]
            )
            for name in cohort
            if name in models
        }
        broken = [
            n for n, own in saved.items() if not all(np.isfinite(a).all() for a in own.values())
        ]
        sizes = {name: self.sizes[name] for name in cohort if name not in broken}
        total = sum(sizes.values())
        return {name: size / total for name, size in sizes.items()}, saved, broken

    def retrained(
        self, visit: Visit, shares: Mapping[Id, float], repeat: int
    ) -> Iterator[tuple[float, Flat]]:
        """Each member's share, and its model after training once more with a further shuffle."""
        for name, share in shares.items():
            own = visit._replace(
                seed=self._seeds(visit.round, name, self.shuffles + repeat + 1)[-1]
            )
            if name in self.parts:
                yield share, self.parts[name].answer(own)[2]
            else:
                yield share, self.stand_in.answer(own, self.sizes[name]).end

    def _round(self, visit: Visit, after: Flat, totals: dict[Id, np.ndarray]) -> tuple[Flat, float]:
        """Credit a round. Returns the directions before it, and its miss.

        That is how far from `after` training ended this time, over the shorter of the two steps.
        It is 0 if some client's samples are not at hand.
        """
        shares, saved, _ = self.members(number := visit.round)
        directions, end = None, None
        for name in [name for name in shares if name in self.parts]:
            answer = self._ask(name, visit._replace(after=saved.get(name)), totals[name].shape)
            totals[name] += shares[name] * answer.earnings
            directions = plus(directions, shares[name], answer.directions)
            end = plus(end, shares[name], answer.end)
        if absent := [name for name in shares if name not in self.parts]:
            weights, own = [shares[name] for name in absent], visit._replace(after=after)
            size = round(np.average([self.sizes[name] for name in absent], weights=weights))
            answer = self.stand_in.answer(own._replace(seed=self._seeds(number, "", 1)[0]), size)
            directions, end = plus(directions, sum(weights), answer.directions), None
        if end is None:
            return directions or visit.directions, 0.0
        step = min(distance(visit.before, after), distance(visit.before, end))
        return directions or {}, distance(after, end) / (step + 1e-30)

    def _ask(self, name: Id, visit: Visit, shape: tuple[int, ...]) -> Answer:
        """The mean over the shuffles. Its `end` is that of one, as real training's was."""
        earnings, directions, end = np.zeros(shape), {}, {}
        for seed in self._seeds(visit.round, name, self.shuffles):
            own, change, end = self.parts[name].answer(visit._replace(seed=seed))
            if np.shape(own) != shape:
                raise InputError(
                    f"the client {name!r} answered with earnings of shape {np.shape(own)}, "
                    f"not {shape}"
                )
            earnings += own / self.shuffles
            directions = plus(directions, 1 / self.shuffles, change)
        return Answer(earnings, directions, end)

    def _seeds(self, number: int, name: Id, count: int) -> list[int]:
        """A client's shuffles do not depend on who else there is."""
        code = np.asarray(Roster.of([name]).codes)[0].tolist()
        return np.random.SeedSequence([self.seed, number, *code]).generate_state(count).tolist()


def _losses(parts: Sequence[Any], last: tuple[Flat, Flat]) -> np.ndarray:
    return np.concatenate([part.losses(*last) for part in parts if part.size])


def plus(total: Flat | None, share: float, part: Flat) -> Flat:
    """`total + share * part`, where None is 0."""
    return {name: share * part[name] + (total[name] if total else 0) for name in part}


def distance(one: Flat, other: Flat) -> float:
    """Between two models."""
    return math.hypot(*(float(np.linalg.norm(one[name] - other[name])) for name in one))
