"""The exact Shapley value of real retraining."""

import dataclasses
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxtyping import Array

from fedjax_value.client_value.whole_run.federated import federated_study
from fedjax_value.core.checks import InputError, ValuationWarning
from fedjax_value.core.metrics import Metric, accuracy
from fedjax_value.core.round import Estimate
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.data.corruptions import Corrupt
from fedjax_value.training.checkpoint import as_checkpoint
from fedjax_value.training.fedavg import FedAvg
from fedjax_value.valuation.methods import declare

MOST_RETRAINED = 12


def check_retraining(num_clients: int) -> None:
    """Refuse a federation that is too large to retrain for every coalition."""
    if num_clients > MOST_RETRAINED:
        raise InputError(
            f"retraining Shapley takes 2^n whole runs and is limited to {MOST_RETRAINED} clients, "
            f"not {num_clients}; use value_clients, or --method whole-run"
        )


@declare(
    "retrain",
    about="A value is the client's Shapley value: what its data adds to the trained model, "
    "averaged over every order in which the clients could have joined. Every group was trained.",
    question="data",
    limit=check_retraining,
)
def retraining_shapley(
    fed: FedAvg,
    params: PyTree,
    clients: Clients,
    validation: Any,
    key: Array,
    *,
    rounds: int = 20,
    metric: Metric = accuracy,
    baseline: float | None = None,
    corrupt: Corrupt | None = None,
    checkpoint: Any = None,
    on_progress: Callable[[float], Any] = lambda rounds: None,
) -> Estimate:
    """The exact Shapley value where v(S) is the metric after a whole run with S alone.

    It is the estimate of `fv.value_clients` with every coalition trained, and has the same
    arguments, baseline and errors. There are 2ⁿ runs, so n is at most 12. `on_progress` is told of
    further rounds, in units of everybody's.
    """
    check_retraining(len(clients))
    if checkpoint is not None:
        checkpoint = as_checkpoint(checkpoint)
        if Path(checkpoint.path, "trainings.json").exists():
            text = f"{checkpoint.path} holds scores without outputs, so its runs are trained again"
            warnings.warn(text, ValuationWarning, stacklevel=2)
        checkpoint = checkpoint.within("outputs")
    study = federated_study(
        fed,
        params,
        clients,
        validation,
        key,
        rounds=rounds,
        trainings=max(2 ** (len(clients) - 1), 2),
        metric=metric,
        baseline=baseline,
        corrupt=corrupt,
        checkpoint=checkpoint,
        on_progress=on_progress,
    )
    estimate = study.estimate(warn=False)
    return dataclasses.replace(estimate, evaluations=estimate.evaluations + 1)  # With v(∅).
