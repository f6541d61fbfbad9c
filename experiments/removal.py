"""DuoShapley's Figures 2, 3, 4, 6 and 7: remove or add the top users and retrain. See `--help`."""

import dataclasses
from pathlib import Path
from typing import Any

import pandas as pd
from common import curves, ranking, study

from fedjax_value.cli import launch
from fedjax_value.cli.options import BY_ROUND, names, with_preset
from fedjax_value.core.checks import check_choice
from fedjax_value.reports import plots
from fedjax_value.training.methods import METHODS

PRESETS = {
    "quick": {"model": "mlp", "rounds": 20, "fractions": (0.1, 0.3, 0.5), "sweeps": 1},
    "paper": {"data": "fashion_mnist", "model": "cnn", "fractions": (0.1, 0.2, 0.3, 0.4, 0.5)},
}
LINEAR = ("duo", "solo", "loo", "surrogate", "path", "random")
COSTLY = ("mr", "tmr", "tmc", "gtg", "or")
SMALL = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Removal(ranking.RankingStudy):
    """Rank the users by each method, then train again without the top ones, or with them alone.

    The paper preset has 200 rounds, and 100 for the federation of ten users.
    """

    figures: tuple[int, ...] = (2, 3, 4, 6, 7)
    """2: removal and addition, with noisy users. 3: its addition half. 4 and 6: removal from ten
    users, against runtime. 7: removal with no noisy users."""
    methods: tuple[str, ...] = LINEAR + COSTLY
    """Any of duo.py's but retrain. Those that need hundreds of evaluations a user run on ten
    users only."""


def settings(options: Any, figure: int) -> dict[str, Any]:
    """A figure's grid, without methods and seeds."""
    small = figure in (4, 6)
    return {
        "users": [SMALL if small else options.users],
        "noisy_users": [options.users // 2 if figure in (2, 3) else 0],
        "gamma": [0.1] if small else [10.0, 0.1],
        "tau": [1.0 if small else 0.3],
        "rounds": [options.rounds or (100 if small else 200)],
        "action": {2: ["remove", "add"], 3: ["add"]}.get(figure, ["remove"]),
        "fraction": {4: [0.1, 0.3], 6: [0.5, 0.7]}.get(figure, options.fractions),
    }


def against_runtime(runs: pd.DataFrame, path: Path, title: str) -> None:
    groups = runs.groupby("fraction")
    with plots.canvas(path, title, 1, len(groups), squeeze=False, size=(10, 4.5)) as axes:
        for ax, (fraction, part) in zip(axes.flat, groups, strict=True):
            curves.crosses(ax, part, "runtime", "test_accuracy", "method")
            ax.set(xscale="log", xlabel="seconds to train and value")
            ax.set_title(f"top {fraction:.0%} removed: lower is better", fontsize=10)
        axes.flat[-1].legend(loc="upper left", bbox_to_anchor=(1, 1))


def main(given: Removal) -> None:
    options = with_preset(dataclasses.replace(given, methods=names(given.methods)), PRESETS)
    options.check()
    for figure in options.figures:
        check_choice("--figures", str(figure), list("23467"))
    for name in options.methods:
        check_choice("--methods", name, [*BY_ROUND, "or"])
    dataset, store = study.begin("removal", options, "figures", "methods", "fractions")

    def affordable(users: int) -> list[str]:
        return [name for name in options.methods if users <= SMALL or METHODS[name].cheap]

    grids = {figure: settings(options, figure) for figure in options.figures}
    jobs = [
        job
        for grid in grids.values()
        for job in study.grid(**grid, method=affordable(grid["users"][0]), seed=options.seeds)
    ]
    work = ranking.Retrainer(options, dataset, store, lambda job: affordable(job["users"]))
    summary, _ = store.complete(jobs, work, ("users", "noisy_users", "gamma", "seed"))
    for figure, grid in grids.items():
        runs, path = summary[summary.isin(grid)[list(grid)].all(axis=1)], f"figure_{figure}.png"
        title = f"{grid['users'][0]} honest and {grid['noisy_users'][0]} noisy users"
        title += f", {options.model} on {dataset.name}"
        if len(runs) and figure in (4, 6):
            against_runtime(runs, store.file(path), title)
        elif len(runs):
            line = "fraction", "test_accuracy", "method"
            curves.panels(runs, store.file(path), title, ["action", "gamma"], line, columns=2)
    store.finish(summary, ["users", "noisy_users", "gamma", "action", "fraction"], "method")


if __name__ == "__main__":
    launch(Removal, main)
