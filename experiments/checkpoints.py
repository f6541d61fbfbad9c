"""Sample values from checkpoints alone, against the exact influence of the run that made them."""

import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from common import jobs

import fedjax_value as fv
from fedjax_value.cli import flipped, launch
from fedjax_value.cli.options import Resuming
from fedjax_value.core import trees
from fedjax_value.reports import scores

CASES: dict[str, dict[str, Any]] = {
    "sgd": {},
    "one-epoch": {"learning_rate": 0.05, "batch_size": 32, "local_epochs": 1},
    "momentum": {"local_epochs": 1, "optimizer": optax.sgd(0.005, momentum=0.9)},
    "adam": {"local_epochs": 1, "optimizer": optax.adam(1e-3, eps_root=1e-8)},
    "partial": {"participation": 0.3},
}
"""What each case changes of the training."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoints(Resuming, flipped.Flipped):
    """Train, keep only the models, and compare the values from those with exact influence."""

    cases: tuple[str, ...] = tuple(CASES)
    """sgd: as the flags say. one-epoch: at rate 0.05 and batch 32. momentum: 0.9, at 0.005. adam:
    at 0.001. partial: 30% of the clients in each round."""
    repeats: int = 3
    """How many seeds, counting from --seed."""


def measure(options: Any, dataset: fv.Dataset, case: str, seed: int) -> Iterator[dict[str, Any]]:
    """A row for each thing that may be known of the run, or asked of it."""
    _, f, bad = flipped.build(options, dataset, seed)
    names = "learning_rate", "batch_size", "local_epochs", "participation"
    rule = {name: getattr(options, name) for name in names} | CASES[case]
    fed, (x, y) = fv.fedavg(f.apply, **rule), f.validation
    del rule["participation"]

    def saved(report: fv.Report) -> Any:
        round = jax.device_get(report.round)
        sent = (trees.take(round.updates, place) for place in range(len(round.cohort)))
        own = [jax.tree.map(np.add, round.params, update) for update in sent]
        return report.state.params, dict(zip(round.cohort.tolist(), own, strict=True))

    train = functools.partial(fv.simulate, fed, f.params, f.clients, f.key, rounds=options.rounds)
    models, local = zip(*(entry.notes for entry in train(on_round=saved).history), strict=True)
    began = time.process_time()
    train()
    plain = time.process_time() - began

    @functools.cache
    def exact(target: str = "final", rows: tuple[int, ...] = ()) -> np.ndarray:
        validation = trees.take((x, y), np.array(rows)) if rows else (x, y)
        problem = fed, f.params, f.clients, validation, f.key
        return np.asarray(fv.exact_influence(*problem, rounds=options.rounds, target=target).values)

    def value(clients: Any = f.clients, **known: Any) -> tuple[fv.Attribution, float]:
        known, began = {"cohorts": [[*own] for own in local]} | known, time.process_time()
        found = fv.value_samples(f.apply, [f.params, *models], clients, (x, y), **rule, **known)
        return found, (time.process_time() - began) / plain

    def row(name: str, values: Any, truth: Any, among: Any = slice(None)) -> dict[str, Any]:
        return {
            "case": case,
            "seed": seed,
            "asked": name,
            "spearman": scores.spearman(values, truth[among]),
            "spearman_of_loss": scores.spearman(-found.loss[among], truth[among]),
        }

    found, cost = value()
    aucs = {"auc": scores.auc(found.values, bad), "auc_of_loss": scores.auc(-found.loss, bad)}
    yield row("the final loss", found.values, exact()) | aucs | {"cost": cost}
    if case in ("partial", "adam"):
        yield row("with client models", value(client_models=local)[0].values, exact())
    if case == "sgd":
        yield row("the summed loss", value(target="trajectory")[0].values, exact("trajectory"))
        sizes = dict(enumerate(f.clients.sizes.tolist()))
        one = int(np.argsort(f.clients.sizes)[len(sizes) // 2])
        alone = value(f.clients.subset([one]), sizes=sizes)[0].values
        yield row("one client alone", alone, exact(), np.asarray(f.clients.owners) == one)
    if case == "one-epoch":
        yield row("with 4 shuffles", value(shuffles=4)[0].values, exact())
        groups = {"one class": np.flatnonzero(y == y[0]).tolist(), "one row": [0]}
        for name, values in value(groups=groups)[0].by_group.items():
            yield row(name, values, exact(rows=tuple(groups[name])))


def main(given: Checkpoints) -> None:
    options = jobs.check_cases(given, CASES)
    jobs.run_cases("checkpoints", options, measure, by="asked")


if __name__ == "__main__":
    launch(Checkpoints, main)
