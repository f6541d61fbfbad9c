"""The estimators that need only values, beside shapiq's, on games whose true values are known."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from common import timing
from common.known_games import FAMILIES, draw
from common.reference import shapiq

import fedjax_value as fv
from fedjax_value.cli import launch
from fedjax_value.core.checks import check_choice, check_count
from fedjax_value.reports import scores

# Each table's games: the family, the number of players, and the budget of distinct coalitions.
TABLES = {
    "large": [(family, 50 if family == "airport" else 30, 2000) for family in FAMILIES],
    "small": [(family, 15, 300) for family in FAMILIES],
}
SAMPLERS: dict[str, Callable[[Any, jax.Array, int], fv.Estimate]] = {
    "permutation": lambda game, key, draws: fv.permutation_shapley(game, key, permutations=draws),
    "complementary": lambda game, key, draws: fv.complementary_shapley(game, key, sweeps=draws),
}


@dataclasses.dataclass(frozen=True)
class Games:
    """Measure the median relative L2 error at equal numbers of distinct coalitions."""

    peer: Path | None = None
    """The Python of an environment with shapiq 1.8 and xgboost, to run its estimators too."""
    tables: tuple[str, ...] = ("large", "small")
    """Which tables to measure."""
    games: int = 10
    """Random games of each family. Each estimator has one draw on each."""
    draws: int = 5
    """Draws of sampled_shapley on each game, for the coverage of its 95% intervals."""
    seed: int = 1000
    """The first game's seed. The estimator was designed on seeds 0 to 3."""


@functools.cache
def draws_within(name: str, count: int, budget: int) -> int:
    """The permutations or sweeps that come nearest to `budget` distinct coalitions."""
    game = fv.Game(lambda masks: masks.sum(1), count, host=True)
    draws = budget // (count if name == "permutation" else 2 * count)
    for _ in range(2):
        used = int(SAMPLERS[name](game, jax.random.key(0), draws).evaluations)
        draws = round(draws * budget / used)
    return draws


def measure(options: Games, family: str, count: int, budget: int) -> Iterator[dict[str, Any]]:
    """A row for each estimator on each game."""
    seeds, truths = range(options.seed, options.seed + options.games), []

    def row(method: str, values: Any, evaluations: Any, truth: np.ndarray) -> dict[str, Any]:
        return {
            "game": f"{family} ({count})",
            "method": method,
            "error": scores.relative_error(values, truth),
            "evaluations": int(evaluations),
        }

    for seed in seeds:
        fn, truth = draw(family, count, seed)
        truths.append(truth)
        game = fv.Game(fn, count, host=True)
        keys = jax.random.split(jax.random.key(seed), options.draws)
        ours = [fv.sampled_shapley(game, key, budget) for key in keys]
        values, stderr = np.array([(e.values, e.stderr) for e in ours]).transpose(1, 0, 2)
        covered = (np.abs(values - truth) <= 1.96 * stderr).mean()
        yield row("sampled", values[0], ours[0].evaluations, truth) | {"covered": covered}
        for name, sampler in SAMPLERS.items():
            estimate = sampler(game, keys[0], draws_within(name, count, budget))
            yield row(name, estimate.values, estimate.evaluations, truth)
    if options.peer:
        asked = [{"known": [family, count, s], "seed": s, "budgets": [budget]} for s in seeds]
        for truth, found in zip(truths, shapiq(options.peer, asked), strict=True):
            for name, _, values, evaluations in found:
                yield row(f"shapiq {name}", np.array(values), evaluations, truth)


def main(options: Games) -> None:
    for name in options.tables:
        check_choice("--tables", name, TABLES)
    check_count("--games", options.games)
    check_count("--draws", options.draws)
    check_count("--seed", options.seed, 0)
    timing.show_machine()
    for name in options.tables:
        rows = pd.DataFrame([row for game in TABLES[name] for row in measure(options, *game)])
        table = rows.pivot_table("error", "method", "game", "median", sort=False)
        if options.peer:
            best = table[table.index.str.startswith("shapiq")].min()
            table.loc["sampled ÷ the best of shapiq"] = table.loc["sampled"] / best
        table.loc["sampled: coverage"] = rows.groupby("game")["covered"].mean()
        timing.show(f"{name}: median relative error", table.reset_index())
        used = rows.pivot_table("evaluations", "method", "game", "mean", sort=False)
        timing.show(f"{name}: distinct coalitions", used.round().astype("Int64").reset_index())


if __name__ == "__main__":
    launch(Games, main)
