"""DuoShapley's experiment: honest and noisy users train together, and each is valued."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedjax_value.client_value.whole_run import retraining_shapley
from fedjax_value.commands import console, methods
from fedjax_value.commands.federation import MODELS, Federation, federate
from fedjax_value.commands.options import Options, check_counts, check_seed, with_preset
from fedjax_value.core.checks import InputError, check_choice, check_count, check_range
from fedjax_value.data.corruptions import noisy_updates
from fedjax_value.data.partitions import dirichlet_partition
from fedjax_value.data.sources import load_dataset
from fedjax_value.results import folder, plots, scores, tables
from fedjax_value.training.fedavg import fedavg
from fedjax_value.training.loop import Report, Run, simulate

PRESETS: dict[str, dict[str, Any]] = {
    "quick": {"model": "mlp", "gamma": 0.5},
    "paper": {"model": "cnn", "gamma": 0.1, "data": "fashion_mnist"},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Duo(methods.Settings, Options):
    """Train honest and noisy users together, value each in every round, and show who helped."""

    users: int = 50
    """Honest users, who share the training data."""
    noisy_users: int | None = None
    """Further users, who send Gaussian noise. The default is half as many as --users."""
    rounds: int = 200
    """Rounds of federated averaging."""
    model: str | None = None
    """mlp (quick), cnn (paper), narrow-mlp or small-cnn."""
    gamma: float | None = None
    """The Dirichlet concentration of the split: 0.5 (quick), 0.1 (paper). Lower is more skewed."""
    sigma: float = 0.1
    """The standard deviation of a noisy user's update."""
    method: tuple[str, ...] = ("duo",)
    """One or more of duo, solo, loo, surrogate, path, exact, mr, tmr, or, retrain, permutation,
    tmc, gtg, fedsv, complementary and random. The first fills values.csv."""
    beta: float = 0.8
    """The weight of the past in the moving average."""
    learning_rate: float = 0.05
    """The rate of local SGD."""
    batch_size: int = 64
    """Samples in a local step."""
    local_epochs: int = 1
    """Passes over a user's data in each round."""
    seed: int = 0
    """Fixes the split, the first model, the batches and the noise."""


def main(given: Duo) -> None:
    """Run the experiment and write its folder."""
    options = _settled(given)
    folder.check_free(options.out, options.overwrite)
    dataset = load_dataset(options.data)
    if options.users > len(dataset.y_train):
        raise InputError(
            f"--users {options.users} is more than the {len(dataset.y_train)} training samples"
        )
    split = functools.partial(
        dirichlet_partition, num_clients=options.users, concentration=options.gamma
    )
    federation = federate(
        dataset, options.model, split, options.seed, empty_clients=options.noisy_users
    )
    console.say(federation.describe())
    console.say(
        f"{options.users} honest and {options.noisy_users} noisy users, model {options.model}, "
        f"gamma {options.gamma:g}, sigma {options.sigma:g}, seed {options.seed}"
    )
    # A noisy user has no data, and claims the honest users' mean size.
    noisy = np.arange(len(federation.clients)) >= options.users
    claimed = round(federation.clients.num_samples / options.users)
    samples = np.where(noisy, claimed, federation.clients.sizes)
    with folder.results("duo", options, dataset) as (out, figures):
        run, seconds = _train(options, federation, noisy, claimed)
        values = _write_values(options, run, samples, noisy, out)
        figures |= _report(options, federation, run, values[options.method[0]], out)
        if len(values) > 1:
            _compare(run, values, seconds, dataset.name, out)


def _settled(given: Duo) -> Any:
    """The flags with every default filled in, and checked."""
    options = with_preset(given, PRESETS)
    check_counts(options, "users", "rounds", "batch_size", "local_epochs")
    noisy = options.users // 2 if options.noisy_users is None else options.noisy_users
    names = [name for word in options.method for name in word.lower().split(",") if name]
    options = dataclasses.replace(options, noisy_users=noisy, method=tuple(dict.fromkeys(names)))
    check_count("--noisy-users", noisy, 0)
    check_choice("--model", options.model, MODELS)
    check_range("--gamma", options.gamma, 0, open_low=True)
    check_range("--sigma", options.sigma, 0)
    check_range("--beta", options.beta, 0, 1)
    if options.beta == 1:
        raise InputError("--beta must be below 1, or the moving average never leaves 0")
    check_range("--learning-rate", options.learning_rate, 0, open_low=True)
    check_seed(options.seed)
    methods.check(options.method, options, options.users + noisy)
    return options


def _train(
    options: Duo, federation: Federation, noisy: np.ndarray, claimed: int
) -> tuple[Run, dict[str, float]]:
    fed = fedavg(
        federation.apply,
        learning_rate=options.learning_rate,
        batch_size=options.batch_size,
        local_epochs=options.local_epochs,
    )
    corrupt = noisy_updates(noisy, sigma=options.sigma, size=claimed) if noisy.any() else None
    start = fed, federation.params, federation.clients
    common: dict[str, Any] = {"rounds": options.rounds, "corrupt": corrupt}
    retrain = functools.partial(
        retraining_shapley, *start, federation.validation, federation.key, **common
    )
    value = methods.Valuer(options.method, options, federation, options.rounds, retrain)

    with console.brief_warnings(), console.progress_bar("round", options.rounds) as advance:

        def on_round(report: Report) -> dict[str, float]:
            accuracy = federation.test_accuracy(report.state.params)
            advance(f"test accuracy {accuracy:.3f}")
            return {"test_accuracy": accuracy}

        run = simulate(
            *start, federation.key, value=value, on_round=on_round, beta=options.beta, **common
        )
    return run, value.seconds


def _write_values(
    options: Duo, run: Run, samples: Any, noisy: Any, out: Path
) -> dict[str, pd.DataFrame]:
    """Write each method's values and history. Those of all but the first carry its name."""
    found = {}
    for method in options.method:
        ledger, suffix = run.ledgers[method], f"_{method}" if found else ""
        if method in methods.WHOLE_RUN:  # One value has no moving average but itself.
            ledger = dataclasses.replace(ledger, average=ledger.total)
        found[method] = tables.values(ledger, samples, noisy)
        tables.write(found[method], out / f"values{suffix}.csv")
        tables.write(tables.history(run.history, method, ledger.ids), out / f"history{suffix}.csv")
    return found


def _report(
    options: Duo, federation: Federation, run: Run, values: pd.DataFrame, out: Path
) -> dict[str, float]:
    """Write the rounds and the plots, print the summary, and return its figures."""
    method, data, noisy = options.method[0], federation.dataset, values["noisy"]
    rounds = tables.rounds(run.history, method)
    tables.write(rounds, out / "rounds.csv")
    plots.values(values, out / "values.png", f"Who helped, by {method}\n{data.name}")
    plots.by_round(rounds, "test_accuracy", "test accuracy", out / "accuracy.png", data.name)
    for column in {"alpha", "duo_alpha"} & set(rounds):
        title = "DuoShapley's weight on Solo; the rest is on leave-one-out"
        plots.by_round(rounds, column, "α", out / "alpha.png", title)
    title = f"The honest users' data, split by Dir({options.gamma:g})\n{data.name}"
    counts = federation.class_counts()[: options.users]
    plots.partition(counts, data.class_names, out / "partition.png", title)

    console.show_best_and_worst(values, f"Best and worst users, by {method}")
    if method == "duo" and (values["value"] < 0).all():
        console.say(
            "Duo's values can all be negative: one user's model is often worse than the shared one."
        )
    results = {"test_accuracy": float(rounds["test_accuracy"].iloc[-1])}
    console.say(f"Test accuracy: {results['test_accuracy']:.3f}")
    if noisy.any():
        results["auc"] = scores.auc(values["value"], noisy)
        console.say(f"AUC of honest against noisy users: {results['auc']:.3f}")
    return results


def _compare(
    run: Run, values: dict[str, pd.DataFrame], seconds: dict[str, float], data: str, out: Path
) -> None:
    """Set the methods side by side, on their totals over the run."""
    totals = pd.DataFrame({method: table["total"] for method, table in values.items()})
    first = next(iter(values))
    noisy = values[first]["noisy"]
    summary = pd.DataFrame(
        {
            "method": method,
            "evaluations": sum(
                int(entry.estimates[method].evaluations)
                for entry in run.history
                if method in entry.estimates
            ),
            "seconds": seconds[method],
            "spearman": scores.spearman(totals[method], totals[first]),
            "auc": scores.auc(table["value"], noisy),
        }
        for method, table in values.items()
    )
    tables.write(summary, out / "comparison.csv")
    title = f"Each user's total over the run, by method\n{data}"
    plots.comparison(totals, noisy, out / "comparison.png", title)
    console.show_table(summary, f"Methods (spearman: totals against {first}'s)")
