"""DuoShapley's test of a ranking: remove its top users, or keep only them, and train again."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from common import study
from common.study import Record, RunStore

from fedjax_value.cli import federation, options
from fedjax_value.clients.duo import with_alpha
from fedjax_value.core.checks import check_count, check_range
from fedjax_value.core.flags import check_flags
from fedjax_value.core.round import Estimate, Round
from fedjax_value.data.sources import Dataset
from fedjax_value.training.fedavg import share_of
from fedjax_value.training.history import with_final_estimates
from fedjax_value.training.loop import simulate
from fedjax_value.training.valuation import Policy

FIXED = "α = "
"""A method named this and a number is DuoShapley with that α."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankingStudy(federation.Training, study.Study):
    """The flags that removal.py and alpha.py share."""

    users: int = 50
    """Honest users in the larger federations. Where there are noisy ones, they are half as many."""
    sigma: float = 0.1
    """The standard deviation of a noisy user's update."""
    beta: float = 0.8
    """The weight of the past in the moving average by which users are ranked."""
    fractions: tuple[float, ...] | None = None
    """The shares of the users to add or remove, in the larger federations."""
    sweeps: int | None = None
    """surrogate: its sweeps of permutations above 14 users."""

    def check(self) -> None:
        """Raise for a flag that is out of range."""
        check_count("--users", self.users, 2)
        check_flags(self, "sweeps")
        check_range("--fractions", self.fractions, 0, 1, open_low=True)


class Retrainer:
    """Ranks each federation's users once, and trains each choice of them once.

    A federation is given by `users, noisy_users, gamma, tau, rounds, seed`.
    """

    def __init__(
        self,
        options: Any,
        dataset: Dataset,
        store: RunStore,
        names: Callable[[Record], Sequence[str]],
    ) -> None:
        """`names(federation)` lists the methods that are to value it together."""
        self.options, self.dataset, self.store, self.names = options, dataset, store, names
        self.users = functools.lru_cache(1)(self._users)
        self._accuracy = functools.cache(self._train)

    def __call__(self, *, action: str, method: str, fraction: float, **setting: Any) -> Record:
        """One run: "add" trains the method's top `fraction` alone, and "remove" all the others."""
        names = list(self.names(setting))
        found = self.store.cached(setting | {"names": names}, self._value, "values")[method]
        top = np.array(found["ranks"]) <= share_of(len(found["ranks"]), fraction)
        members = top if action == "add" else ~top
        return {
            "test_accuracy": self._accuracy(tuple(members), **setting),
            "noisy_in_top": round(float(top[setting["users"] :].sum() / top.sum()), 6),
            "evaluations": found["evaluations"],
            "runtime": found["runtime"],
        }

    def _users(self, users: int, noisy_users: int, gamma: float, seed: int) -> federation.Users:
        flags = {"sigma": self.options.sigma, "samples": self.options.samples}
        counts = {"users": users, "noisy_users": noisy_users}
        return federation.gather_users(
            self.dataset, self.options.model, gamma=gamma, seed=seed, **counts, **flags
        )

    def _train(self, members: tuple[bool, ...], *, rounds: int, tau: float, **who: Any) -> float:
        users = self.users(**who)
        f, only = users.federation, Policy(select=lambda *_: np.array(members))
        hooks = {"corrupt": users.corrupt, "policy": only, "checkpoint": self.store.checkpoint}
        return study.trained(self.options.fedavg(f), f, rounds, curve=False, **hooks)[
            "test_accuracy"
        ]

    def _value(self, *, names: list[str], rounds: int, tau: float, **who: Any) -> Record:
        """Each method's ranks, and the seconds that training with it alone would have taken."""
        users, fixed = self.users(**who), [name for name in names if name.startswith(FIXED)]
        real = dict.fromkeys("duo" if name in fixed else name for name in names)
        f, settings = users.federation, options.Settings(tau=tau, sweeps=self.options.sweeps)

        def run(rounds: int, saved: bool) -> tuple[Any, dict[str, float]]:
            real_ones = options.together(list(real), settings, f.game)

            def update(state: Any, round: Round, key: Any) -> tuple[Any, dict[str, Estimate]]:
                state, found = real_ones.update(state, round, key)
                alphas = {name: float(name.removeprefix(FIXED)) for name in fixed}
                return state, found | {n: with_alpha(found["duo"], a) for n, a in alphas.items()}

            start = self.options.fedavg(f), f.params, f.clients, f.key
            value = dataclasses.replace(real_ones, update=update)
            hooks: Any = {"corrupt": users.corrupt, "value": value, "beta": self.options.beta}
            checkpoint = self.store.checkpoint if saved else None
            done = simulate(*start, rounds=rounds, checkpoint=checkpoint, **hooks)
            return with_final_estimates(done, done.result[0]), done.result[1]

        run(1, saved=False)  # Compiles, so that the times below are of the work alone.
        done, seconds = run(rounds, saved=True)
        in_rounds = sum(seconds[name] for name in seconds if name not in done.result[0])
        training = sum(entry.seconds for entry in done.history) - in_rounds
        return {
            name: {
                "ranks": done.ledgers[name].ranks.tolist(),
                "evaluations": sum(
                    int(e.estimates[name].evaluations) for e in done.history if name in e.estimates
                ),
                "runtime": round(training + seconds["duo" if name in fixed else name], 3),
            }
            for name in names
        }
