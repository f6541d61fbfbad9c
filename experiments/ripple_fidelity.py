"""Sample values against really removing samples and training again. See `--help`."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import curves, samples
from common.jobs import run_jobs
from common.samples import EXACT, LOSS, NAMES, RIPPLES, Methods, Retrainer

from fedjax_value.cli import console, flipped, launch
from fedjax_value.cli.options import Resuming, with_preset
from fedjax_value.core.checks import InputError, check_choice, check_count, check_range
from fedjax_value.core.flags import check_seed
from fedjax_value.reports import folder, plots, scores, tables

PRESETS = {
    "quick": flipped.PRESETS["quick"] | {"users": 10, "samples": 2000},
    "paper": flipped.PRESETS["paper"],
}
SWEEPS = {"depth": (1, 3, 10), "rank": (3, 5), "subspace": (20, 100)}
# In a retraining's result, the rounds' validation losses come before the test loss and accuracy.
ROUNDS, TESTED = slice(-2), slice(-2, None)
PRUNING = ["removed", "flipped", "test_loss", "test_accuracy"]
FILES = {
    "lds": ("subsets.csv", "subsets.png", "Subsets' summed values"),
    "spearman": ("removals.csv", "retraining.png", "Values"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RippleFidelity(Resuming, flipped.Flipped):
    """Remove samples, retrain on the same batches, and see which values predicted the result.

    The linear datamodeling score (lds) is the Spearman correlation between the summed values of
    random subsets and the validation loss, summed over the rounds, without them. `spearman` is the
    same for single samples, and `_final` takes the last round's loss. Pruning removes each method's
    lowest-valued samples, and scores the new model on the test rows.
    """

    repeats: int = 3
    """How many seeds, counting from --seed."""
    subsets: int = 50
    """How many random subsets are removed for each seed. Each costs a training run."""
    subset_share: float = 0.05
    """The share of the samples in a subset."""
    removals: int = 100
    """How many single samples, drawn at random, are removed for each seed, at a run each."""
    prune: float = 0.1
    """The share of the samples that pruning removes. 0 leaves that study out."""
    optimizer: str = "sgd"
    """The clients': sgd, momentum (0.9) or adam. Each is given --learning-rate."""
    server: str = "mean"
    """The server's step: mean, momentum (FedAvgM) or adam (FedAdam)."""
    only: tuple[str, ...] = ()
    """Only the methods whose names start so, beside the loss and the exact derivative."""
    peers: Path | None = None
    """A Python that has pyDVL and kronfluence, to run them too. See common/sample_peers.py."""
    keep: Path | None = None
    """A folder that keeps every retraining's result, for later runs to compare other methods by."""
    no_sweeps: bool = False
    """Leave out the sweeps of depth, rank and subspace."""
    no_published: bool = False
    """Leave out the published variant, which is by far the slowest."""


def chosen_methods(options: Any) -> list[str]:
    """Those that are asked for, and that work under these optimisers."""
    names = [name for name in NAMES if not (options.no_published and "published" in name)]
    if (options.optimizer, options.server) != ("sgd", "mean"):
        names = [name for name in names if name == "sweep" or name not in RIPPLES]
    if options.server != "mean":
        names = [name for name in names if not name.startswith("value_samples")]
    for start in options.only:
        if not any(name.startswith(start) for name in names):
            raise InputError(f"--only {start} is none of this run's methods: {'; '.join(names)}")
    return [name for name in names if name.startswith((*(options.only or [""]), EXACT, LOSS))]


def candidates(options: Any, run: Retrainer, seed: int) -> list[tuple[str, str, Any, Any]]:
    """Each method's name, the setting that is varied and its value, and its sample values."""
    sizes, names = {name: getattr(options, name) for name in SWEEPS}, chosen_methods(options)
    methods, found = Methods(run.fed, run.f, run.rounds, sizes), {}
    for name in names:
        found |= methods.values(name)
    if options.peers:
        found |= methods.peers(options.peers, seed)
    rows: list[Any] = [(name, "", None, values) for name, values in found.items()]
    for setting, values in ({} if options.no_sweeps else SWEEPS).items():
        variants = [v for v in ("corrected", "sweep")[: 1 + (setting == "depth")] if v in names]
        for value, variant in itertools.product(values, variants):
            varied = methods.ripple(variant=variant, **{setting: value})
            rows.append((variant, setting, value, varied.values))
    return rows


def pruned(options: Any, run: Retrainer, found: Any, corrupted: np.ndarray, seed: int) -> list[Any]:
    """For each rule: the share of flipped labels in what it removes, the test loss and accuracy."""
    count, rng = round(options.prune * len(corrupted)), np.random.default_rng([seed, 2])
    rules = {"nothing": np.zeros(0, int), "random": rng.permutation(len(corrupted))[:count]}
    if corrupted.any():
        rules["the flipped labels"] = np.flatnonzero(corrupted)
    for method, setting, _, values in found:
        if not setting and "drop alone" not in method:
            rules[method] = np.argsort(values, kind="stable")[:count]
    return [
        (name, corrupted[rows].sum() / max(len(rows), 1), *run.without(rows)[TESTED])
        for name, rows in rules.items()
    ]


def measure(
    found: Any, corrupted: np.ndarray, removed: dict[str, np.ndarray], rises: dict[str, np.ndarray]
) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """Score one seed's methods. By score, `removed` has sets of samples and `rises` their truth."""
    exact, rows = next(values for method, *_, values in found if method == EXACT), []
    points = {name: {"retraining": rise.sum(1)} for name, rise in rises.items()}
    for method, setting, value, values in found:
        row, values = {"method": method, "setting": setting, "value": value}, np.asarray(values)
        for name, rise in rises.items():
            score = functools.partial(samples.datamodeling_score, values, removed[name])
            row |= {name: score(rise.sum(1)), f"{name}_final": score(rise[:, -1])}
            if not setting:
                points[name][method] = values[removed[name]].sum(1)
        row |= {"spearman_exact": scores.spearman(values, exact)}
        rows.append(row | {"auc": scores.auc(values, corrupted)})
    counts = {name: {"corrupted": corrupted[removed[name]].sum(1)} for name in points}
    return pd.DataFrame(rows), {name: pd.DataFrame(counts[name] | points[name]) for name in points}


def draw_points(points: pd.DataFrame, path: Path, title: str) -> None:
    shown = [name for name in (LOSS, "published", "corrected", "sweep", EXACT) if name in points]
    with plots.canvas(path, title, 1, len(shown)) as axes:
        for ax, method in zip(axes, shown, strict=True):
            for seed, part in points.groupby("seed"):
                ax.scatter(part["retraining"], part[method], 10, label=f"seed {seed}")
            ax.set(title=method, xlabel="rise in the summed loss on removal", ylabel="value")
        axes[0].legend()


def draw_pruning(pruning: pd.DataFrame, path: Path, title: str) -> None:
    gains = pruning.pivot(index="removed", columns="seed", values="test_accuracy")
    gains = 100 * (gains - gains.loc["nothing"]).drop("nothing")
    gains = gains.loc[gains.mean(axis=1).sort_values().index]
    with plots.canvas(path, title, size=(8, 1.5 + 0.3 * len(gains))) as ax:
        ax.barh(gains.index, gains.mean(axis=1), alpha=0.5)
        ax.plot(gains.to_numpy(), np.arange(len(gains)), "k.")
        ax.set(xlabel="points of test accuracy gained: the mean, and each seed")


def draw_sweeps(options: Any, table: pd.DataFrame, path: Path, title: str) -> None:
    best = next(name for name in ("lds", "spearman", "spearman_exact") if name in table)
    measures = [best, "auc"]
    with plots.canvas(path, title, 2, 3, sharey="row") as axes:
        for column, setting in zip(axes.T, SWEEPS, strict=True):
            varied = table[table["setting"] == setting]
            plain = table[(table["setting"] == "") & table["method"].isin(varied["method"])]
            both = pd.concat([varied, plain.assign(value=getattr(options, setting))])
            means = both.groupby(["method", "value"], as_index=False)[measures].mean()
            for ax, name in zip(column, measures, strict=True):
                curves.lines(ax, means.rename(columns={"value": setting}), setting, name, "method")
        axes[0, 0].legend()


def check(options: Any) -> None:
    for flag, count in {"--removals": options.removals, "--subsets": options.subsets}.items():
        if count:
            check_count(f"{flag}, if not 0,", count, 2)
    check_range("--subset-share", options.subset_share, 0, 1, open_low=True)
    check_range("--prune", options.prune, 0, 1)
    check_choice("--optimizer", options.optimizer, samples.OPTIMIZERS)
    check_choice("--server", options.server, samples.SERVERS)
    check_seed(options.seed + check_count("--repeats", options.repeats) - 1)
    chosen_methods(options)
    if options.peers and not (options.peers.is_file() and "mlp" in options.model):
        raise InputError("--peers needs the path of a Python that has them, and an MLP as --model")


def main(given: RippleFidelity) -> None:
    options: Any = with_preset(given, PRESETS)
    check(options)
    dataset = flipped.load(options)
    console.say(f"Data: {dataset.name}")

    @functools.lru_cache(1)
    def build(seed: int) -> tuple[Retrainer, np.ndarray]:
        fed, f, corrupted = flipped.build(options, dataset, seed)
        rule = options.optimizer, options.server
        fed = samples.with_optimizers(fed, *rule)
        return Retrainer(fed, f, options.rounds, " ".join(rule), options.keep), corrupted

    def value(seed: int) -> Any:
        run, corrupted = build(seed)
        found = candidates(options, run, seed)
        return found, pruned(options, run, found, corrupted, seed) if options.prune else []

    def retrain(seed: int, rows: Any) -> np.ndarray:
        return build(seed)[0].without(rows)[ROUNDS]

    plans, jobs = [], []
    for seed in range(options.seed, options.seed + options.repeats):
        count = len(corrupted := build(seed)[1])
        removed = {
            "lds": samples.subsets(seed, count, options.subsets, options.subset_share),
            "spearman": np.random.default_rng(seed).permutation(count)[: options.removals, None],
        }
        plans.append((seed, corrupted, {name: sets for name, sets in removed.items() if len(sets)}))
        jobs.append((f"seed {seed}", functools.partial(value, seed)))
        for rows in itertools.chain([[]], *removed.values()):
            jobs.append((f"seed {seed}", functools.partial(retrain, seed, rows)))

    with folder.resumable("ripple-fidelity", options, dataset, page=False) as (out, _, checkpoint):
        # Stored folders have their checkpoint under this name.
        done, parts = iter(run_jobs("run", jobs, checkpoint.within("subsets"))), []
        for seed, corrupted, removed in plans:
            (found, pruning), whole = next(done), next(done)
            rises = {name: [next(done) - whole for _ in sets] for name, sets in removed.items()}
            rises = {name: np.array(rise) for name, rise in rises.items()}
            table, own = measure(found, corrupted, removed, rises)
            own["summary"] = table
            own["pruning"] = pd.DataFrame(pruning, columns=PRUNING)
            parts.append({k: part.assign(seed=seed)[["seed", *part]] for k, part in own.items()})
        report(
            options, {k: pd.concat(part[k] for part in parts) for k in parts[0]}, out, dataset.name
        )


def report(options: Any, found: dict[str, pd.DataFrame], out: Path, data: str) -> None:
    """Write the tables and the plots, and show the means."""
    tables.write(table := found["summary"], out / "summary.csv")
    for name, (listed, drawn, what) in FILES.items():
        if name in found:
            tables.write(found[name], out / listed)
            draw_points(found[name], out / drawn, f"{what} against real retraining\n{data}")
    if table["setting"].any():
        draw_sweeps(options, table, out / "sweeps.png", f"Depth, rank and subspace\n{data}")
    plain = table[table["setting"] == ""].drop(columns=["seed", "setting", "value"])
    means = plain.groupby("method", sort=False, as_index=False).mean()
    console.show_table(means, "Means over the seeds")
    if options.prune:
        tables.write(pruning := found["pruning"], out / "pruning.csv")
        title = f"Retrained without the lowest-valued {options.prune:.0%}"
        draw_pruning(pruning, out / "pruning.png", f"{title}\n{data}")
        means = pruning.drop(columns="seed").groupby("removed", sort=False, as_index=False).mean()
        console.show_table(means, title)


if __name__ == "__main__":
    launch(RippleFidelity, main)
