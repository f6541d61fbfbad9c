"""How near each method comes to the exact Shapley value, on real rounds. See `--help`."""

import collections
import dataclasses
import functools
import itertools
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from common import federations
from common.curves import lines
from common.jobs import run_jobs
from common.reference import TabulatedGame, shapiq

import fedjax_value as fv
from fedjax_value.cli import console, launch
from fedjax_value.cli.options import BY_ROUND, Options, Resuming, Settings, with_preset
from fedjax_value.core.checks import check_choice, check_range
from fedjax_value.core.flags import check_flags
from fedjax_value.models import MODELS
from fedjax_value.reports import folder, plots, scores, tables

PRESETS = {
    "quick": {"model": "narrow-mlp", "rounds": 20, "late": 40},
    "paper": {"model": "cnn", "data": "cifar10", "rounds": 100, "late": 99},
}
FIGURE_8 = ("mr", "tmr", "tmc", "gtg", "solo", "loo", "duo", "surrogate", "permutation")
SETTINGS = Settings(tau=1.0, check=0)
AT_DEFAULTS = ("solo", "loo", "duo", "complementary", "permutation", "tmc", "gtg")
REFINEMENTS = (0, 20, 60, 200)
PERMUTATIONS = (10, 20, 40, 80, 160, 320, 1000)
BUDGETS = (32, 64, 128, 220, 320, 480, 720, 960)
PEERS = (
    "KernelSHAP, paired",
    "LeverageSHAP, paired",
    "SVARM, paired",
    "RegressionMSR, paired",
    "OddSHAP",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fidelity(Resuming, Options):
    """Compare every method with the exact Shapley value, at 5 users and at 10."""

    parts: tuple[str, ...] = ("five", "ten")
    """five is DuoShapley's Figure 8; ten adds relative error, Spearman and cost."""
    model: str | None = None
    """narrow-mlp (quick), cnn (paper), mlp or small-cnn."""
    rounds: int | None = None
    """five: the rounds whose values are averaged. 20 (quick), 100 (paper)."""
    late: int | None = None
    """ten: the late round that is valued, besides round 1. 40 (quick), 99 (paper)."""
    gammas: tuple[float, ...] = (0.05, 0.1, 0.3, 0.5, 1, 3, 10)
    """The levels of heterogeneity."""
    samples: int | None = None
    """Use only so many training samples."""
    validation_rows: int | None = None
    """Use only so many validation rows."""
    repeats: int = 3
    """ten: draws of each sampler on each game."""
    seed: int = 0
    cache: Path | None = None
    """A folder that keeps the evaluated games, so that other runs reuse them."""
    peer: Path | None = None
    """ten: the Python of an environment with shapiq 1.8 and xgboost, to run its estimators too."""


def tabulate(
    options: Fidelity, dataset: fv.Dataset, users: int, gamma: float, rounds: list[int]
) -> list[TabulatedGame]:
    """The games of the given rounds of one run, with every coalition evaluated."""
    sizes = {"samples": options.samples, "validation_rows": options.validation_rows}
    name = dataset.digest[:12], options.model, *sizes.values(), options.seed, users, float(gamma)
    stem = "-".join(map(str, name))
    paths = [options.cache / f"{stem}-{t}.npz" for t in rounds] if options.cache else []
    if paths and all(path.exists() for path in paths):
        return [TabulatedGame.load(path) for path in paths]
    f = federations.dirichlet(dataset, options.model, users, gamma, options.seed, **sizes)
    fed = federations.fedavg(f)
    found = federations.at_rounds(fed, f, rounds, lambda round: TabulatedGame.of(f.game(round)))
    for tabulated, path in zip(found, paths, strict=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        tabulated.save(path)
    return found


def five(options: Fidelity, dataset: fv.Dataset, gamma: float) -> Iterator[dict[str, Any]]:
    """The distance of each method's moving average from that of the exact values."""
    averages = dict.fromkeys(FIGURE_8, 0.0)
    for t, tabulated in enumerate(tabulate(options, dataset, 5, gamma, [*range(options.rounds)])):
        key = jax.random.fold_in(jax.random.key(options.seed), t)
        for name in FIGURE_8:
            estimate = BY_ROUND[name](tabulated.output_game(), key, SETTINGS)
            averages[name] = fv.moving_average(averages[name], estimate.values)
    for name in FIGURE_8[1:]:
        distance = scores.cosine_distance(averages[name], averages["mr"])
        yield {"gamma": gamma, "method": name, "cosine_distance": distance}


def estimators(tabulated: TabulatedGame) -> Iterator[tuple[str, Any, Callable]]:
    """Each method at each budget, as a function from a key to an estimate."""
    game, outputs = tabulated.game(), tabulated.output_game()
    for name in AT_DEFAULTS:
        chosen = outputs if name == "duo" else game
        yield name, "default", functools.partial(BY_ROUND[name], chosen, s=SETTINGS)
    for refine in REFINEMENTS:
        run = functools.partial(fv.surrogate_shapley, outputs, refine=refine)
        yield "surrogate", f"refine={refine}", run
    for cap in PERMUTATIONS:
        # With their stopping rule off and no round skipped, so that more budget always helps.
        limits = {"max_permutations": cap, "convergence": 0}
        yield "tmc", cap, functools.partial(fv.tmc_shapley, game, **limits)
        yield "gtg", cap, functools.partial(fv.gtg_shapley, game, round_tolerance=0, **limits)
    for budget in BUDGETS:
        yield "sampled", budget, functools.partial(fv.sampled_shapley, game, evaluations=budget)


def peers(python: Path, tabulated: TabulatedGame, keys: jax.Array) -> Iterator[tuple]:
    """Each draw of shapiq's estimators: its name, budget, values and distinct coalitions."""
    table = (tabulated.values - tabulated.values[0]).tolist()
    game = {"table": table, "budgets": BUDGETS, "estimators": PEERS}
    asked = [game | {"seed": int(jax.random.bits(key)) // 2} for key in keys]
    for name, budget, values, evaluations in itertools.chain(*shapiq(python, asked)):
        yield f"shapiq {name}", budget, np.array(values), evaluations


def draws(options: Fidelity, tabulated: TabulatedGame) -> Iterator[tuple]:
    """As `peers`, for every method."""
    keys = jax.random.split(jax.random.key(options.seed), options.repeats)
    for name, budget, run in estimators(tabulated):
        for estimate in map(run, keys):
            yield name, budget, estimate.values, estimate.evaluations
    if options.peer:
        yield from peers(options.peer, tabulated, keys)


def ten(options: Fidelity, dataset: fv.Dataset, gamma: float) -> Iterator[dict[str, Any]]:
    """Each method's error on an early round and a late one."""
    rounds = sorted({1, options.late})
    for t, tabulated in zip(rounds, tabulate(options, dataset, 10, gamma, rounds), strict=True):
        exact = tabulated.exact
        for name, budget, values, evaluations in draws(options, tabulated):
            yield {
                "gamma": gamma,
                "round": t,
                "method": name,
                "budget": str(budget),
                "evaluations": int(evaluations),
                "relative_error": scores.relative_error(values, exact),
                "spearman": scores.spearman(values, exact),
                "cosine_distance": scores.cosine_distance(values, exact),
            }


def report_five(table: pd.DataFrame, out: Path, data: str) -> None:
    with plots.canvas(out / "five.png", f"Distance from the exact values, 5 users\n{data}") as ax:
        lines(ax, table, "gamma", "cosine_distance", "method")
        ax.set_xscale("log")
        ax.set_yscale("symlog", linthresh=1e-4)
        ax.set_ylim(bottom=0)
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    summary = table.groupby("method", sort=False)["cosine_distance"].agg(["mean", "max"])
    console.show_table(summary.reset_index(), "Cosine distance, 5 users")


def report_ten(table: pd.DataFrame, out: Path, data: str) -> None:
    summary = table.groupby(["method", "budget"], sort=False, as_index=False).agg(
        evaluations=("evaluations", "mean"),
        median_error=("relative_error", "median"),
        worst_error=("relative_error", "max"),
        spearman=("spearman", "mean"),
    )
    tables.write(summary, out / "summary.csv")
    plain = ["default", "refine=0", "refine=20"]
    # sampled_shapley is shown at the cost of the default permutations.
    sampled = (summary["method"] == "sampled") & (summary["budget"] == "480")
    shown = summary[summary["budget"].isin(plain) | sampled]
    console.show_table(shown, "Against the exact values, 10 users")

    curves = summary[(summary["budget"] != "default") | ~summary["method"].isin(["tmc", "gtg"])]
    with plots.canvas(out / "cost.png", f"Error against cost, 10 users\n{data}", size=(9, 5)) as ax:
        lines(ax, curves, "evaluations", "median_error", "method")
        ax.set(
            xscale="log", yscale="log", xlabel="real evaluations (all 1,024 give the exact value)"
        )
        ax.set_ylabel("median relative L2 error")
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    defaults = table[table["budget"].isin(plain[:2])].groupby(["method", "gamma"], sort=False)
    means = defaults[["relative_error", "spearman"]].mean().reset_index()
    with plots.canvas(
        out / "ten.png", f"By heterogeneity, 10 users\n{data}", 1, 2, (11, 4.5)
    ) as axes:
        for ax, column in zip(axes, ("relative_error", "spearman"), strict=True):
            lines(ax, means, "gamma", column, "method")
            ax.set_xscale("log")
        axes[0].set_yscale("log")
        axes[1].legend(loc="upper left", bbox_to_anchor=(1, 1))

    target = summary.loc[summary["budget"] == "refine=0", "median_error"].item()
    for name, curve in curves[curves["budget"].str.isdigit()].groupby("method", sort=False):
        errors, costs = np.log(curve["median_error"].cummin()), np.log(curve["evaluations"])
        needed = np.exp(np.interp(-np.log(target), -errors, costs))
        bound = "over " if errors.min() > np.log(target) else ""
        console.say(
            f"{name} matches the surrogate's {target:.3f} at {bound}{needed:.0f} evaluations"
        )


PARTS = {"five": (five, report_five), "ten": (ten, report_ten)}


def main(given: Fidelity) -> None:
    options = with_preset(given, PRESETS)
    check_choice("--model", options.model, MODELS)
    for part in options.parts:
        check_choice("--parts", part, PARTS)
    check_flags(options, "late")
    check_range("--gammas", options.gammas or 0, 0, open_low=True)
    if options.peer and not shutil.which(options.peer):
        raise fv.InputError(f"--peer must be a Python that can be run, not {options.peer}")
    folder.check_out(options)
    dataset = options.dataset()
    console.say(f"Data: {dataset.name}")
    if "ten" in options.parts and not options.peer:
        console.say("shapiq is left out: name a Python that has it with --peer")

    def rows(part: str, gamma: float) -> list[dict[str, Any]]:
        # Truncation zeroes whole rounds, which the errors show.
        with warnings.catch_warnings(action="ignore"):
            return [*PARTS[part][0](options, dataset, gamma)]

    grid = [*itertools.product(dict.fromkeys(options.parts), options.gammas)]
    jobs = [(f"{part}, gamma {g:g}", functools.partial(rows, part, g)) for part, g in grid]
    with folder.resumable("fidelity", options, dataset, page=False) as (out, _, checkpoint):
        found = collections.defaultdict(list)
        for (part, _), made in zip(grid, run_jobs("run", jobs, checkpoint), strict=True):
            found[part] += made
        for part, made in found.items():
            tables.write(pd.DataFrame(made), out / f"{part}.csv")
            PARTS[part][1](pd.DataFrame(made), out, f"{dataset.name}, {options.model}")


if __name__ == "__main__":
    launch(Fidelity, main)
