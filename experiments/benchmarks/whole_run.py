"""What whole-run values cost: against plain training, and in the estimator's own work."""

import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from common import federations, timing

import fedjax_value as fv
from fedjax_value.cli import launch
from fedjax_value.core.metrics import METRICS


@dataclasses.dataclass(frozen=True)
class WholeRun(timing.Data):
    """Time `value_clients`, `retraining_shapley` and `whole_run_shapley`."""

    tables: tuple[str, ...] = ("training", "own")
    """training: against one plain run. own: the estimator alone, on made-up outputs."""
    users: tuple[int, ...] = (8, 50)
    """The numbers of clients. Up to 6, retraining every coalition is timed too."""
    model: str = "mlp"
    rounds: int = 30
    samples: int | None = None
    repeats: int = 3


def training(options: WholeRun) -> Iterator[dict[str, Any]]:
    dataset, compiler = options.dataset, timing.Compilations()
    for count in options.users:
        f = federations.dirichlet(dataset, options.model, count, 0.5, samples=options.samples)
        start, rounds = (federations.fedavg(f), f.params, f.clients), options.rounds
        problem = *start, f.validation, f.key
        jobs = {1: functools.partial(fv.simulate, *start, f.key, rounds=rounds)}
        for cost in (2, 10):
            jobs[cost] = functools.partial(fv.value_clients, *problem, rounds, cost, progress=False)
        if count <= 6:
            jobs[2 ** (count - 1)] = functools.partial(
                fv.retraining_shapley, *problem, rounds=rounds
            )
        compiling = {cost: compiler.warm(job) for cost, job in jobs.items()}
        seconds = timing.medians(jobs, options.repeats)
        for cost, taken in seconds.items():
            yield {
                "clients": count,
                "call": jobs[cost].func.__name__,
                "trainings": cost,
                "seconds": taken,
                "÷ trainings × plain": taken / cost / seconds[1],
                "compiling": compiling[cost],
            }


def estimator_alone(count: int, metric: str, classes: int) -> dict[str, Any]:
    """The estimator's seconds at 10 trainings on 1,000 rows, with compiling and then without."""
    rng = np.random.default_rng(0)
    y, sizes, waited = rng.integers(classes, size=1000), rng.integers(50, 400, count), [0.0]
    skill = 3 * rng.random((count, 1, 1)) * np.eye(classes)[y]
    solos = (skill + rng.normal(size=skill.shape)).astype(np.float32)

    def train(members: np.ndarray) -> np.ndarray:
        began = time.perf_counter()
        outputs = np.average(solos[members], 0, sizes[members])
        waited[0] += time.perf_counter() - began
        return outputs

    row: dict[str, Any] = {"clients": count, "metric": metric, "classes": classes}
    for seed, name in enumerate(["first call", "second call"]):
        problem, waited[0] = (train, sizes, y, jax.random.key(seed)), 0
        job = functools.partial(fv.whole_run_shapley, *problem, 10, METRICS[metric].metric)
        row[name] = timing.seconds(job) - waited[0]
    return row | {"peak GB": timing.peak_gb()}


def own(options: WholeRun) -> Iterator[dict[str, Any]]:
    kinds = [("accuracy", 10), ("negative-loss", 10), ("auroc", 2), ("auroc", 10)]
    for count in options.users:
        for kind in kinds if count <= 50 else kinds[:1]:
            yield timing.in_fresh_process(estimator_alone, count, *kind)


def main(options: WholeRun) -> None:
    print(f"model: {options.model}; {options.rounds} rounds")
    # `own` comes first, since a child's peak memory starts from its parent's.
    timing.run_tables(options, {"own": own, "training": training})


if __name__ == "__main__":
    launch(WholeRun, main)
