"""Where the surrogate fails, how it scales, and whether the error bars are honest."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd
from common import federations, timing
from common.reference import TabulatedGame, reference

import fedjax_value as fv
from fedjax_value.cli import launch
from fedjax_value.cli.federation import federate
from fedjax_value.reports import scores


@dataclasses.dataclass(frozen=True)
class Estimators(timing.Data):
    """Measure the estimators' accuracy on real MLP rounds."""

    tables: tuple[str, ...] = ("failures", "coverage", "large")
    """Which tables to measure."""
    seeds: int = 200
    """Draws of each sampler in the coverage table."""
    effort: int = 60_000
    """The 50-user reference evaluates effort ÷ s real coalitions of each size s."""


def games(
    dataset: fv.Dataset,
    rounds: tuple[int, ...],
    *,
    model: str = "narrow-mlp",
    users: int = 10,
    gamma: float = 0.5,
    seed: int = 0,
    noisy: int = 0,
    sigma: float = 0.0,
    giant: bool = False,
    **training: Any,
) -> list[fv.RoundGame]:
    """The games of the given rounds of one run."""

    def split(key: jax.Array, labels: np.ndarray) -> list[np.ndarray]:
        shared = len(labels) // 10 if giant else len(labels)
        rows = np.asarray(jax.random.permutation(key, len(labels))) if giant else np.arange(shared)
        parts = fv.dirichlet_partition(key, labels[rows[:shared]], users - noisy - giant, gamma)
        return [rows[part] for part in parts] + [rows[shared:]] * giant

    f = federate(dataset, model, split, seed, empty_clients=noisy)
    marked, size = np.arange(users) >= users - noisy, f.clients.num_samples // (users - noisy)
    corrupt = fv.noisy_updates(marked, sigma=sigma, size=size) if noisy else None
    fed = federations.fedavg(f, **training)
    return federations.at_rounds(fed, f, rounds, f.game, corrupt=corrupt)


CONDITIONS = {
    "the paper's settings": {},
    "10 local epochs": {"local_epochs": 10},
    "rate 0.3": {"learning_rate": 0.3},
    "3 noisy users, σ = 0.1": {"noisy": 3, "sigma": 0.1},
    "3 noisy users, σ = 1": {"noisy": 3, "sigma": 1.0},
    "one client holds 90%": {"giant": True},
}


def failures(options: Estimators) -> Iterator[dict[str, Any]]:
    everything = []
    for condition, settings in CONDITIONS.items():
        rows = []
        for seed, gamma in enumerate((0.1, 1.0, 10.0), 1):
            for game in games(options.dataset, (0, 3, 10), gamma=gamma, seed=seed, **settings):
                exact, key = fv.exact_shapley(game).values, jax.random.key(len(rows))
                plain = fv.surrogate_shapley(game, key, check=8)
                refined = fv.surrogate_shapley(game, key, refine=60)
                errors = (scores.relative_error(e.values, exact) for e in (plain, refined))
                spearman = scores.spearman(plain.values, exact)
                rows.append(
                    [*errors, spearman, float(plain.info["check_error"]), not plain.info["trusted"]]
                )
        table = pd.DataFrame(rows, columns=["error", "refined", "spearman", "check", "warned"])
        everything.append(table)
        yield {
            "condition": condition,
            "median error": table["error"].median(),
            "worst": table["error"].max(),
            "Spearman": table["spearman"].mean(),
            "median with `refine=6n`": table["refined"].median(),
            "median `check_error`": table["check"].median(),
            "warned": f"{table['warned'].sum()} of {len(table)}",
        }
    table = pd.concat(everything)
    bands = table.groupby(pd.cut(table["error"], [0, 0.1, 0.2, np.inf]), observed=True)["warned"]
    timing.show("Warnings by true error", bands.agg(["sum", "count"]).reset_index())


def coverage(options: Estimators) -> Iterator[dict[str, Any]]:
    found = [g for gamma in (0.1, 1.0) for g in games(options.dataset, (1, 20), gamma=gamma)]
    samplers = {
        "permutation": fv.permutation_shapley,
        "complementary": fv.complementary_shapley,
        "TMC": functools.partial(fv.tmc_shapley, tolerance=0),
        "GTG": functools.partial(fv.gtg_shapley, tolerance=0, round_tolerance=0),
        "surrogate, `debias=2n`": functools.partial(fv.surrogate_shapley, debias=20),
        "surrogate, `debias=10n`": functools.partial(fv.surrogate_shapley, debias=100),
    }
    tabulated = [TabulatedGame.of(game) for game in found]
    for name, sampler in samplers.items():
        shares = []
        for table in tabulated:
            game = table.output_game() if "surrogate" in name else table.game()
            draws = [sampler(game, jax.random.key(seed)) for seed in range(options.seeds)]
            values, stderr = np.array([(e.values, e.stderr) for e in draws]).transpose(1, 0, 2)
            shares.append((np.abs(values - table.exact) <= 1.96 * stderr).mean())
        yield {
            "sampler": name,
            "covered": np.mean(shares),
            "lowest game": min(shares),
            "highest": max(shares),
        }


def large(options: Estimators) -> Iterator[dict[str, Any]]:
    for gamma in (0.1, 0.5, 10.0):
        found = games(options.dataset, (1, 30), model="mlp", users=50, gamma=gamma)
        for t, game in zip((1, 30), found, strict=True):
            key, rng = jax.random.key(t), np.random.default_rng(t)
            value = functools.partial(gains, game)
            truth, covariance = reference(value, game.num_players, options.effort, rng)
            job = functools.partial(fv.surrogate_shapley, game, key)
            surrogate = job()
            yield {
                "γ": gamma,
                "round": t,
                "reference's own error": np.sqrt(np.trace(covariance)) / np.linalg.norm(truth),
                "surrogate: error": scores.relative_error(surrogate.values, truth),
                "surrogate: Spearman": scores.spearman(surrogate.values, truth),
                "Duo: Spearman": scores.spearman(fv.duo_shapley(game, tau=0.3).values, truth),
                "surrogate: seconds": timing.seconds(job),
            }


def gains(game: fv.RoundGame, masks: np.ndarray) -> np.ndarray:
    return np.asarray(game(masks), float) - game.ends()[0]


def main(options: Estimators) -> None:
    warnings.simplefilter("ignore", fv.ValuationWarning)
    timing.run_tables(options, {"failures": failures, "coverage": coverage, "large": large})


if __name__ == "__main__":
    launch(Estimators, main)
