"""DuoShapley's α: adaptive against fixed, and how it moves with γ and τ. See `--help`."""

import dataclasses
import functools
from typing import Any

import numpy as np
from common import curves, ranking, study

import fedjax_value as fv
from fedjax_value.cli import launch
from fedjax_value.cli.options import with_preset
from fedjax_value.clients.duo import adaptive_alpha
from fedjax_value.core.checks import check_range
from fedjax_value.reports import tables

PRESETS = {
    "quick": {"model": "mlp", "rounds": 20, "fractions": (0.1, 0.3, 0.5)},
    "paper": {
        "data": "fashion_mnist",
        "model": "cnn",
        "rounds": 200,
        "fractions": (0.1, 0.2, 0.3, 0.4, 0.5),
    },
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Alpha(ranking.RankingStudy):
    """Train on the top users by adaptive and by fixed α, and follow α itself across γ and τ."""

    alphas: tuple[float, ...] = (0.0, 0.25, 0.5, 0.75, 1.0)
    """The fixed values. 0 is leave-one-out, and 1 is Solo."""
    tau: float = 0.3
    """The adaptive rule's τ in that comparison, which is at γ = 10 and 0.1."""
    gammas: tuple[float, ...] = (10.0, 1.0, 0.5, 0.1)
    """The Dirichlet concentrations at which α is followed."""
    taus: tuple[float, ...] = (0.1, 0.3, 0.5, 1.0)
    """The values of τ at which α is followed."""


def main(given: Alpha) -> None:
    options = with_preset(given, PRESETS)
    options.check()
    check_range("--alphas", options.alphas, 0, 1)
    check_range("--gammas", options.gammas, 0, open_low=True)
    check_range("--tau and --taus", [options.tau, *options.taus], 0, open_low=True)
    dataset, store = study.begin("alpha", options, "alphas", "fractions", "gammas", "taus")
    names = ["duo", *(f"{ranking.FIXED}{alpha:g}" for alpha in options.alphas)]
    work = ranking.Retrainer(options, dataset, store, lambda _: names)

    @functools.lru_cache(1)
    def alphas(**who: Any) -> np.ndarray:
        """α for each round and τ. It takes only the updates' cosines, and no evaluation."""
        users = work.users(users=options.users, **who)
        f = users.federation

        def note(report: fv.Report) -> list[float]:
            game = f.game(report.round)
            return [round(float(adaptive_alpha(game, tau)), 6) for tau in options.taus]

        start = options.fedavg(f), f.params, f.clients, f.key
        hooks = {
            "corrupt": users.corrupt,
            "checkpoint": store.checkpoint.including(taus=options.taus),
        }
        run = fv.simulate(*start, rounds=options.rounds, on_round=note, **hooks)
        return np.array([entry.notes for entry in run.history])

    def follow(tau: float, **who: Any) -> Any:
        curve = alphas(**who)[:, options.taus.index(tau)]
        return {"alpha": round(curve.mean(), 6), "by_round": {"alpha": curve.tolist()}}

    noisy_users, where = options.users // 2, f"{options.model} on {dataset.name}"
    jobs = study.grid(
        users=[options.users],
        noisy_users=[noisy_users],
        gamma=[10.0, 0.1],
        tau=[options.tau],
        rounds=[options.rounds],
        action=["add"],
        fraction=options.fractions,
        method=names,
        seed=options.seeds,
    )
    summary, _ = store.complete(jobs, work, ("gamma", "seed"))
    title = f"The top users alone, by adaptive α (duo) and by fixed α\n{where}"
    line = "fraction", "test_accuracy", "method"
    curves.panels(summary, store.file("addition.png"), title, ["gamma"], line)

    jobs = study.grid(
        noisy_users=[0, noisy_users], gamma=options.gammas, tau=options.taus, seed=options.seeds
    )
    means, rounds = store.complete(jobs, follow, ("noisy_users", "gamma", "seed"), "alpha")
    tables.write(means, store.file("alphas.csv"))
    rounds["rule"] = rounds["tau"].map("τ = {:g}".format)
    line, split = ("round", "alpha", "rule"), ["noisy_users", "gamma"]
    curves.panels(rounds, store.file("alpha.png"), f"The adaptive α, {where}", split, line)
    study.show_means(means, split, "tau", "Mean α by τ, %", "alpha")
    store.finish(summary, ["gamma", "fraction"], "method")


if __name__ == "__main__":
    launch(Alpha, main)
