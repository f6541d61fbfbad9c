"""Label scores at finding wrong labels, beside the free baseline and other libraries."""

import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from common import jobs, sample_peers

import fedjax_value as fv
from fedjax_value.cli import flipped, launch
from fedjax_value.cli.options import Resuming
from fedjax_value.core.checks import InputError, check_count
from fedjax_value.reports import scores

CASES: dict[str, dict[str, Any]] = {
    "flipped": {},
    "even": {"gamma": 100.0},
    "long": {"rounds": 80, "learning_rate": 0.05},
    "shifted": {},
    "rare": {},
    "clean": {"flip": 0.0},
}
"""The flags that each case changes."""
OURS, BASELINE = "label scores", "own loss"
RARE, RARE_SHARE = (4, 6), 0.15


@dataclasses.dataclass(frozen=True, kw_only=True)
class Labels(Resuming, flipped.Flipped):
    """Corrupt some labels in several ways, and see which score finds them."""

    cases: tuple[str, ...] = tuple(CASES)
    """flipped: to random classes. even: the same with no skew. long: 80 rounds at rate 0.05, with
    flips to the next class. shifted: one client's labels are all the next class. rare: classes 4
    and 6 are cut to 15% and held by one client. clean: no flips."""
    repeats: int = 5
    """How many seeds, counting from --seed."""
    turns: int = 1
    """How many times plain training and the label scores are timed, in turn."""
    peer: Path | None = None
    """The Python of an environment with pyDVL and kronfluence, to run those too."""


def mislabelled(options: Any, case: str, f: Any, seed: int) -> tuple[fv.Clients, np.ndarray]:
    """The clients of a case, and their samples' true classes."""
    x, y, owners = jax.device_get((f.clients.x, f.clients.y, f.clients.owners))
    truth, rng = f.dataset.y_train[f.rows], np.random.default_rng(seed)
    following, kept = (truth + 1) % f.dataset.num_classes, np.ones(len(y), bool)
    if case == "long":
        y = np.where(y != truth, following, truth)
    elif case == "shifted":
        y = np.where(owners == np.argsort(f.clients.sizes)[options.users // 2], following, truth)
    elif case == "rare":
        rare = np.isin(truth, RARE)
        owners, kept = np.where(rare, 0, owners), ~rare | (rng.random(len(y)) < RARE_SHARE)
    parts = [np.flatnonzero(kept & (owners == client)) for client in range(options.users)]
    return fv.Clients.from_arrays((x[own], y[own]) for own in parts), truth[np.concatenate(parts)]


def measure(options: Any, dataset: fv.Dataset, case: str, seed: int) -> Iterator[dict[str, Any]]:
    """A row for each method."""
    options = dataclasses.replace(options, **CASES[case])
    fed, f, _ = flipped.build(options, dataset, seed)
    clients, truth = mislabelled(options, case, f, seed)

    def timed(run: Any, rounds: int) -> tuple[Any, float]:
        began, found = time.process_time(), run(fed, f.params, clients, f.key, rounds=rounds)
        jax.block_until_ready(found.params)
        return found, time.process_time() - began

    timed(fv.label_scores, 2)  # Compiles.
    plain, ours = 0.0, 0.0
    for _ in range(options.turns):
        plain += timed(fv.simulate, options.rounds)[1] / options.turns
        found, seconds = timed(fv.label_scores, options.rounds)
        ours += seconds / options.turns
    methods = {OURS: (found.values, ours), BASELINE: (-found.loss, plain)}
    bad = found.labels != truth
    if options.peer:
        names = sample_peers.KNN, sample_peers.OOB, sample_peers.SELF
        data = (clients.x, clients.y), f.validation
        methods |= sample_peers.run(options.peer, *data, names, seed=seed, mlp=found.params)
    rare = bad | np.isin(truth, RARE)
    for method, (values, seconds) in methods.items():
        row = {"case": case, "seed": seed, "method": method, "auc": scores.auc(values, bad)}
        row |= {"cost": seconds / plain, "below_loss": row["auc"] < scores.auc(-found.loss, bad)}
        if case == "rare":
            row["auc_rare"] = scores.auc(values[rare], bad[rare])
        if method == OURS:
            row |= {"wrong": int(bad.sum()), "flagged": found.worth_checking}
            row |= {"caught": int(bad[found.suspects].sum())}
            row |= {"put_right": int((bad & (found.suggested == truth)).sum())}
        yield row


def main(given: Labels) -> None:
    options = jobs.check_cases(given, CASES)
    check_count("--turns", options.turns)
    if options.peer and options.model not in ("mlp", "narrow-mlp"):
        raise InputError("--peer needs --model mlp or narrow-mlp, which kronfluence is given")
    jobs.run_cases("labels", options, measure, by="method")


if __name__ == "__main__":
    launch(Labels, main)
