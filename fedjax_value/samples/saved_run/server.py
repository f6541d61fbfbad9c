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

from fedjax_value.core.checks import InputError
from fedjax_value.core.records import Id, Roster
from fedjax_value.models.learner import Flat
from fedjax_value.samples.saved_run.client import Answer, Part, Visit
from fedjax_value.samples.saved_run.models import SavedRun


@dataclasses.dataclass(frozen=True, eq=False)
class Server:
    """Everything that is known of a run.

    Attributes:
        run: Its global models.
        parts: By id, what answers for a client.
        sizes: By id, the samples of every client.
        validation: The validation set, which also answers for the clients that have no part.
        cohorts: For each round, who trained in it.
        client_models: For each round, those that were saved.
        seed: For the clients' shuffles.
        shuffles: How many each draws in a round.
        batching: `Visit`'s `in_order` and `drop_last`.
    """

    run: SavedRun
    parts: Mapping[Id, Any]
    sizes: Mapping[Id, int]
    validation: Part
    cohorts: Sequence[Sequence[Id]]
    client_models: Sequence[Mapping[Id, Any]]
    seed: int
    shuffles: int
    batching: Mapping[str, bool] = dataclasses.field(default_factory=dict)

    def visit(self, number: int) -> Visit:
        """A round's message, with no directions yet."""
        before, statistics = self.run.at(number)
        return Visit(number, 0, before, None, statistics, {}, **self.batching)

    def sweep(
        self, targets: Sequence[tuple[Part, np.ndarray]], trajectory: bool, on_round: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values as [samples, targets], and each round's miss, as in `_round`.

        A target is the mean loss of some rows of a validation set.
        """
        totals = {name: np.zeros((self.sizes[name], len(targets))) for name in self.parts}
        after, statistics = self.run.at(self.run.rounds)
        directions, misses = None, np.zeros(self.run.rounds)
        for number in reversed(range(self.run.rounds)):
            if directions is None or trajectory:
                slopes = [held.gradient(after, statistics, rows) for held, rows in targets]
                slopes = jax.tree.map(lambda *leaves: np.stack(leaves), *slopes)
                directions = slopes if directions is None else plus(slopes, 1, directions)
            earlier = self.visit(number)
            visit = earlier._replace(statistics=statistics, directions=directions)
            directions, misses[number] = self._round(visit, after, totals)
            after, statistics = earlier.before, earlier.statistics
            if on_round:
                on_round(number)
        return np.concatenate([*totals.values()]), misses

    def losses(self) -> Callable[[], np.ndarray]:
        """What gives every sample's loss under the last checkpoint. Remote clients answer now."""
        parts, last = [*self.parts.values()], copy.deepcopy(self.run.at(self.run.rounds))
        later = functools.partial(_losses, parts, last)
        return later if all(isinstance(part, Part) for part in parts) else later().copy

    def members(self, number: int) -> tuple[dict[Id, float], dict[Id, Flat], list[Id]]:
        """A round's shares and saved models by id; and those left out for a model not finite."""
        cohort = [name for name in self.cohorts[number] if self.sizes[name]]
        models = self.client_models[number]
        saved = {n: self.run.local(number, n, models[n]) for n in cohort if n in models}
        broken = [n for n, w in saved.items() if not all(np.isfinite(a).all() for a in w.values())]
        sizes = {name: self.sizes[name] for name in cohort if name not in broken}
        total = sum(sizes.values())
        return {name: size / total for name, size in sizes.items()}, saved, broken

    def retrained(
        self, visit: Visit, shares: Mapping[Id, float], repeat: int
    ) -> Iterator[tuple[float, Flat]]:
        """Each member's share, and its model after training once more with a further shuffle."""
        for name, share in shares.items():
            seed = self._seeds(visit.round, name, self.shuffles + repeat + 1)[-1]
            if name in self.parts:
                yield share, self.parts[name].answer(visit._replace(seed=seed))[2]
            else:
                yield share, self.validation.answer(visit._replace(seed=seed), self.sizes[name]).end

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
            weights, (seed,) = [shares[name] for name in absent], self._seeds(number, "", 1)
            size = round(np.average([self.sizes[name] for name in absent], weights=weights))
            answer = self.validation.answer(visit._replace(after=after, seed=seed), size)
            directions, end = plus(directions, sum(weights), answer.directions), None
        if end is None:
            return directions or visit.directions, 0.0
        step = min(distance(visit.before, after), distance(visit.before, end))
        return directions or {}, distance(after, end) / (step + 1e-30)

    def _ask(self, name: Id, visit: Visit, shape: tuple[int, ...]) -> Answer:
        """The mean over the shuffles. Its `end` is that of one, as real training's was."""
        earnings, directions, end = np.zeros(shape), {}, {}
        for seed in self._seeds(visit.round, name, self.shuffles):
            earned, change, end = self.parts[name].answer(visit._replace(seed=seed))
            if np.shape(earned) != shape:
                raise InputError(
                    f"the client {name!r} answered with earnings of shape {np.shape(earned)}, "
                    f"not {shape}"
                )
            earnings += earned / self.shuffles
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
