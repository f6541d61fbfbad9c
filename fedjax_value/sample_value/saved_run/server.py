"""The server's part of `fv.value_samples`: back through the rounds, from the last checkpoint.

It starts at u = ∇L, the gradient of the validation loss. In each round every client of the cohort
answers with what its samples earned along u, and with u as it is before its training. Those are
averaged as the models were. It is exact influence, but for the clients' unknown shuffles.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fedjax_value.backends.learner import Flat
from fedjax_value.core.checks import InputError
from fedjax_value.core.ids import Id, Roster
from fedjax_value.sample_value.saved_run import doubts
from fedjax_value.sample_value.saved_run.models import SavedRun
from fedjax_value.sample_value.saved_run.part import Answer, Part, Visit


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
    """

    run: SavedRun
    parts: Mapping[Id, Any]
    sizes: Mapping[Id, int]
    stand_in: Part
    cohorts: Sequence[Sequence[Id]]
    local_models: Sequence[Mapping[Id, Any]]
    seed: int
    shuffles: int

    def sweep(
        self, targets: Sequence[tuple[Part, np.ndarray]], trajectory: bool, on_round: Callable
    ) -> tuple[np.ndarray, list[str]]:
        """The values as [samples, targets], and the reasons for doubt.

        A target is the mean loss of some rows of a validation set.
        """
        totals = {name: np.zeros((self.sizes[name], len(targets))) for name in self.parts}
        after, statistics = self.run.at(self.run.rounds)
        directions, fits, said = None, [], []
        for number in reversed(range(self.run.rounds)):
            if directions is None or trajectory:
                own = [held.gradient(after, statistics, rows) for held, rows in targets]
                own = jax.tree.map(lambda *leaves: np.stack(leaves), *own)
                directions = own if directions is None else _plus(own, 1, directions)
            before, earlier = self.run.at(number)
            visit = Visit(number, 0, before, None, statistics, directions)
            directions, fit = self._round(visit, after, totals, said)
            after, statistics = before, earlier
            fits.append(fit)
            on_round(number)
        said += doubts.of_fits(fits[::-1], self.run.labels)
        return np.concatenate([*totals.values()]), said

    def losses(self) -> Callable[[], np.ndarray]:
        """What gives every sample's own, under the last checkpoint. Remote clients answer now."""
        parts, last = [*self.parts.values()], copy.deepcopy(self.run.at(self.run.rounds))
        later = functools.partial(_losses, parts, last)
        return later if all(isinstance(part, Part) for part in parts) else later().copy

    def _round(
        self, visit: Visit, after: Flat, totals: dict[Id, np.ndarray], said: list[str]
    ) -> tuple[Flat, doubts.Fit]:
        """Credit a round. Returns the directions before it, and how it fits the checkpoints."""
        number, saved = visit.round, {}
        cohort = [name for name in self.cohorts[number] if self.sizes[name]]
        for name in [name for name in cohort if name in self.local_models[number]]:
            label = f"the model of the client {name!r} in round {number}"
            saved[name] = self.run.local(label, self.local_models[number][name])
            if not all(np.isfinite(leaf).all() for leaf in saved[name].values()):
                said.append(f"{label} is not finite, so that client is left out of the round")
                cohort.remove(name)
        if not cohort:
            return visit.directions, doubts.Fit()
        sizes = np.array([self.sizes[name] for name in cohort])
        shares = dict(zip(cohort, (sizes / sizes.sum()).tolist(), strict=True))
        directions, end, sent, reach = None, None, None, 0.0
        for name in [name for name in cohort if name in self.parts]:
            answer = self._ask(name, visit._replace(after=saved.get(name)), totals[name].shape)
            totals[name] += shares[name] * answer.earnings
            directions = _plus(directions, shares[name], answer.directions)
            end = _plus(end, shares[name], answer.end)
            reach += shares[name] * doubts.distance(answer.end, visit.before)
        if absent := [name for name in cohort if name not in self.parts]:
            weights, own = [shares[name] for name in absent], visit._replace(after=after)
            size = round(np.average([self.sizes[name] for name in absent], weights=weights))
            answer = self.stand_in.answer(own._replace(seed=self._seeds(number, "")[0]), size)
            directions, end = _plus(directions, sum(weights), answer.directions), None
        for name in cohort if saved.keys() >= shares.keys() else ():
            sent = _plus(sent, shares[name], saved[name])
        assert directions is not None
        return directions, doubts.Fit.of(visit.before, after, end, sent, reach)

    def _ask(self, name: Id, visit: Visit, shape: tuple[int, ...]) -> Answer:
        """The mean over the shuffles. Its `end` is that of one, as real training's was."""
        earnings, directions, end = np.zeros(shape), {}, {}
        for seed in self._seeds(visit.round, name):
            own, change, end = self.parts[name].answer(visit._replace(seed=seed))
            if np.shape(own) != shape:
                raise InputError(
                    f"the client {name!r} answered with earnings of shape {np.shape(own)}, "
                    f"not {shape}"
                )
            earnings += own / self.shuffles
            directions = _plus(directions, 1 / self.shuffles, change)
        return Answer(earnings, directions, end)

    def _seeds(self, number: int, name: Id) -> list[int]:
        """A client's shuffles do not depend on who else there is."""
        code = np.asarray(Roster.of([name]).codes)[0].tolist()
        return (
            np.random.SeedSequence([self.seed, number, *code])
            .generate_state(self.shuffles)
            .tolist()
        )


def _losses(parts: Sequence[Any], last: tuple[Flat, Flat]) -> np.ndarray:
    return np.concatenate([part.losses(*last) for part in parts if part.size])


def _plus(total: Flat | None, share: float, part: Flat) -> Flat:
    return {name: share * part[name] + (total[name] if total else 0) for name in part}
