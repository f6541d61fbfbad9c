"""DuoShapley's Figures 5 and 9: selecting users by their values, amid noisy ones. See `--help`."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from common import curves, study

import fedjax_value as fv
from fedjax_value.cli import federation, launch
from fedjax_value.cli.options import BY_ROUND, Settings, check_methods, names, together, with_preset
from fedjax_value.core.checks import check_choice, check_range
from fedjax_value.core.flags import check_flags

QUICK = {"model": "mlp", "rounds": 30, "gammas": (10, 0.1)}
PAPER = {"model": "cnn", "rounds": 200, "gammas": (10, 1, 0.5, 0.1), "data": "fashion_mnist"}
FIVE = {"sigmas": (0.05, 0.1, 0.15), "noisy_shares": (0.15, 0.3)}
NINE = {"sigmas": (0.06,), "noisy_shares": (0.3,)}
PRESETS = {
    5: {"quick": QUICK | FIVE | {"sigmas": (0.05, 0.15)}, "paper": PAPER | FIVE},
    9: {"quick": QUICK | NINE, "paper": PAPER | NINE | {"data": "cifar10"}},
}
BASELINES = ("random", "everybody")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection(federation.Training, study.Study):
    """Score everybody now and then, aggregate only the best, and see how few noisy users get in."""

    figure: int = 5
    """Whose settings the presets take: 5, or 9, which is on CIFAR-10."""
    policies: tuple[str, ...] = ("duo", "solo", "loo", *BASELINES)
    """Any of duo.py's methods, to select by; random, for a fresh draw in each round; everybody."""
    gammas: tuple[float, ...] | None = None
    """Dirichlet concentrations."""
    sigmas: tuple[float, ...] | None = None
    """Standard deviations of the noise."""
    noisy_shares: tuple[float, ...] | None = None
    """The noisy users' share of all users: 0.15 and 0.3 for Figure 5."""
    users: int = 50
    """Honest users."""
    share: float = 0.2
    """The share of the users that is selected."""
    every: int = 5
    """Rounds from one scoring to the next."""
    beta: float = 0.9
    """The weight of the past in the moving average."""
    tau: float = 1.0
    """duo: the cosine at which an update counts as fully aligned."""


def checked(given: Selection) -> Any:
    check_choice("--figure", str(given.figure), ("5", "9"))
    given = dataclasses.replace(given, policies=names(given.policies))
    options: Any = with_preset(given, PRESETS[given.figure])
    shares = options.noisy_shares
    check_flags(options, "every")
    check_range("--gammas", options.gammas, 0, open_low=True)
    check_range("--sigmas", options.sigmas, 0)
    check_range("--noisy-shares", shares, 0, 0.9)
    check_range("--share", options.share, 0, 1, open_low=True)
    for name in options.policies:
        check_choice("--policies", name, dict.fromkeys([*BY_ROUND, *BASELINES]))
        if name not in BASELINES:
            largest = options.users + noisy_count(options.users, max(shares, default=0))
            check_methods([name], Settings(tau=options.tau), largest)
    return options


def noisy_count(honest: int, share: float) -> int:
    return math.ceil(round(honest * share / (1 - share), 6))


def main(given: Selection) -> None:
    options = checked(given)
    lists = "policies", "gammas", "sigmas", "noisy_shares"
    dataset, store = study.begin("selection", options, *lists)
    gather = functools.lru_cache(1)(
        functools.partial(
            federation.gather_users,
            dataset,
            options.model,
            users=options.users,
            samples=options.samples,
        )
    )

    def run(policy: str, noisy_share: float, **setting: Any) -> Any:
        users = gather(noisy_users=noisy_count(options.users, noisy_share), **setting)
        f, hooks = users.federation, {"corrupt": users.corrupt, "checkpoint": store.checkpoint}
        if policy not in BASELINES:
            rule = {name: getattr(options, name) for name in ("share", "every", "beta")}
            value = together([policy], Settings(tau=options.tau), f.game)
            hooks |= {"policy": fv.policies.duo_selection(**rule), "value": value}

        def note(report: fv.Report) -> dict[str, float]:
            weights = report.round.sizes if report.weights is None else report.weights
            chosen = np.asarray(report.round.cohort)[np.asarray(weights) > 0]
            return {"noisy_chosen": round(float(users.noisy[chosen].mean()), 6)}

        fed = options.fedavg(f, options.share if policy == "random" else 1.0)
        results = study.trained(fed, f, options.rounds, note=note, **hooks)
        return results | {"noisy_chosen": round(np.mean(results["by_round"]["noisy_chosen"]), 6)}

    setting = ["noisy_share", "sigma", "gamma"]
    choices = {name: map(float, getattr(options, f"{name}s")) for name in setting}
    jobs = study.grid(**choices, policy=options.policies, seed=options.seeds)
    summary, rounds = store.complete(jobs, run, together=(*setting, "seed"))
    for measure, name in {"test_accuracy": "accuracy", "noisy_chosen": "noisy_chosen"}.items():
        title = f"Selecting {options.share:.0%} of the users, {options.model} on {dataset.name}"
        line = "round", measure, "policy"
        curves.panels(rounds, store.file(f"{name}.png"), title, setting, line)
    study.show_means(summary, setting, "policy", "Noisy users among the chosen, %", "noisy_chosen")
    store.finish(summary, setting, "policy")


if __name__ == "__main__":
    launch(Selection, main)
