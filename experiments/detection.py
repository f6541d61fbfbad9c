"""Which score tells honest clients from those that bring nothing. See `--help`."""

import dataclasses
import functools
from typing import Any

import numpy as np
from common import curves, federations, study

import fedjax_value as fv
from fedjax_value.cli import launch
from fedjax_value.cli.federation import Training
from fedjax_value.cli.options import Settings, names, together, with_preset
from fedjax_value.core.checks import check_choice, check_range
from fedjax_value.core.flags import check_flags
from fedjax_value.reports import scores

PRESETS = {
    "quick": {"model": "mlp", "rounds": 40},
    "paper": {"data": "fashion_mnist", "model": "cnn", "rounds": 200},
}
OFFENDERS = ("noise", "closed-set", "zero", "copied", "stale")
BASELINES = ("duo", "fitted", "first-order")
RARE = 0.1
"""A class is rare if it has under this share of the largest one's samples."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Detection(Training, study.Study):
    """Score honest users beside offenders, and give each score's AUC for telling them apart.

    The scores are `fv.Screen`'s, Duo's moving average, and the sums of the fitted weights and of
    the first-order values. In the long-tailed runs, `auc_rare` counts as honest only the users
    that hold mostly rare classes, and `rare_flagged` is the share of those among the lowest
    scorers, when as many are flagged as there are offenders.
    """

    offenders: tuple[str, ...] = OFFENDERS
    """Noise, shifted labels, or a free rider's zero, copied or stale update."""
    tails: tuple[float, ...] = (1.0, 0.01)
    """The share of its samples that the last class keeps. 1 is balanced."""
    users: int = 50
    """Honest users. There are half as many offenders."""
    gamma: float = 0.1
    """The Dirichlet concentration."""
    sigma: float = 0.05
    """The standard deviation of the noise."""


def federation(options: Any, dataset: fv.Dataset, offender: str, tail: float, seed: int) -> Any:
    """Noisy users have no data, as in duo.py. The other offenders hold their share of it."""
    bad = np.arange(options.users * 3 // 2) >= options.users
    empty = bad.sum() if offender == "noise" else 0
    who = options.model, len(bad) - empty, options.gamma, seed
    f = federations.dirichlet(dataset, *who, empty_clients=empty, samples=options.samples)
    fed = options.fedavg(f)
    f, _ = federations.corrupted(f, fed, seed, fv.scenarios.long_tail(ratio=tail))
    if offender == "noise":
        size = max(1, round(f.clients.num_samples / options.users))
        step = fv.scenarios.noisy_users(bad, sigma=options.sigma, size=size)
    elif offender == "closed-set":
        step = fv.scenarios.closed_set(bad)
    else:
        train = functools.partial(fed.train, fed.init(f.params, f.key))
        step = fv.scenarios.free_riders(offender, bad, train=train if offender == "stale" else None)
    counts = f.class_counts()
    rare = 2 * counts[:, counts.sum(0) < RARE * counts.sum(0).max()].sum(1) > counts.sum(1)
    return fed, *federations.corrupted(f, fed, seed, step), bad, rare & ~bad


def main(given: Detection) -> None:
    options = with_preset(dataclasses.replace(given, offenders=names(given.offenders)), PRESETS)
    check_flags(options)
    check_range("--tails", options.tails, 0, 1, open_low=True)
    for name in options.offenders:
        check_choice("--offenders", name, OFFENDERS)
    dataset, store = study.begin("detection", options, "offenders", "tails")

    @functools.lru_cache(1)
    def measure(**setting: Any) -> Any:
        fed, f, scenario, bad, rare = federation(options, dataset, **setting)
        value = together(["alignment", *BASELINES], Settings(tau=0.3), f.game)
        hooks = {"rounds": options.rounds, "corrupt": scenario.corrupt, "value": value}
        run = fv.simulate(fed, f.params, f.clients, f.key, checkpoint=store.checkpoint, **hooks)
        screen = fv.Screen.start(len(bad), dataset.num_classes)
        for entry in run.history:
            screen = screen.record(entry.estimates["alignment"], entry.cohort)
        found = {name: run.ledgers[name].total for name in BASELINES}
        found |= {"screen": screen.scores, "duo": run.ledgers["duo"].average}
        seen = np.asarray(screen.rounds) > 0  # A long tail can leave a user with no sample.
        return {k: np.asarray(v)[seen] for k, v in found.items()}, bad[seen], rare[seen]

    def run(score: str, **setting: Any) -> Any:
        found, bad, rare = measure(**setting)
        values = found[score]
        flagged = np.argsort(np.argsort(values)) < bad.sum()
        return {
            "auc": round(scores.auc(values, bad), 6),
            "auc_rare": round(scores.auc(values[bad | rare], bad[bad | rare]), 6),
            "rare_users": int(rare.sum()),
            "rare_flagged": round(float(flagged[rare].mean()), 6) if rare.any() else np.nan,
            "lowest_honest": float(values[~bad].min()),
            "highest_offender": float(values[bad].max(initial=-np.inf)),
        }

    jobs = study.grid(
        offender=options.offenders,
        tail=options.tails,
        score=["screen", *BASELINES],
        seed=options.seeds,
    )
    summary, _ = store.complete(jobs, run, ("offender", "tail", "seed"))
    title = f"Honest users against offenders, {options.model} on {dataset.name}"
    line = "offender", "auc", "score"
    curves.panels(summary, store.file("auc.png"), title, ["tail"], line)
    if summary["rare_users"].any():
        heading = "Holders of rare classes that are flagged, %"
        study.show_means(summary, ["tail", "offender"], "score", heading, "rare_flagged")
    store.finish(summary, ["tail", "offender"], "score", "auc")


if __name__ == "__main__":
    launch(Detection, main)
