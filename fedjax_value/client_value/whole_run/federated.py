"""A whole-run study whose coalitions are trained by our own FedAvg."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array

from fedjax_value.client_value.whole_run.reader import Compact, compacts
from fedjax_value.client_value.whole_run.study import WholeRunStudy
from fedjax_value.client_value.whole_run.trainer import Trainer, compact_outputs_on, outputs_on
from fedjax_value.core import activations, metrics, trees
from fedjax_value.core.labels import logits_of
from fedjax_value.core.objective import as_validation
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.training.fedavg import FedAvg


def federated_study(
    fed: FedAvg,
    params: PyTree,
    clients: Clients,
    validation: Any,
    key: Array,
    *,
    trainings: float,
    metric: metrics.Metric,
    seeds: int = 1,
    baseline: float | None = None,
    outputs: str | None = None,
    trained: PyTree = None,
    on_progress: Callable[[float], Any] = lambda rounds: None,
    **training: Any,
) -> WholeRunStudy:
    """A study that has been told all that it asks for. `fv.value_clients` has the arguments."""
    (x, y), params = as_validation(validation), trees.as_arrays(params)
    outputs = outputs or _kind(fed, metric, params, x, y)
    shapes = metrics.output_shapes(fed.local.model, params, x)
    if outputs == "logits" and compacts(metric, shapes, y):
        metrics.check_labels(metric, fed.local.model, params, x, y)
        measure, held = compact_outputs_on(fed, params, x, y), Compact
    else:
        measure, held = outputs_on(fed, x), np.asarray
    trainer = Trainer(fed, params, clients, key, measure, on_progress=on_progress, **training)
    settings = {"trainings": trainings, "metric": metric, "outputs": outputs, "seeds": seeds}
    settings |= {"baseline": baseline, "start": held(trainer.of(params)), "ids": clients.ids}
    WholeRunStudy(np.ones(len(clients)), y, key, **settings)  # Refuses bad input before training.

    sizes = trainer.sizes()
    study = WholeRunStudy(sizes, y, key, **settings)

    def tell(masks: np.ndarray, seed: int) -> None:
        for members, found in zip(masks, trainer(masks, seed), strict=True):
            study.tell(members, held(found), seed=seed)

    tell(np.eye(len(clients), dtype=bool)[sizes > 0], 0)
    # An excluded client changes nothing, unless it takes another's place in a cohort.
    if trained is not None and (sizes.all() or fed.participation == 1):
        study.tell(sizes > 0, held(trainer.of(trained)))
        on_progress(trainer.rounds)
    for seed in range(seeds):
        while len(wanted := study.ask(seed=seed)):
            tell(wanted, seed)
    trainer.warn_of_lapses()
    return study


def _kind(fed: FedAvg, metric: metrics.Metric, params: PyTree, x: PyTree, y: Any) -> str:
    """What the model's outputs are, going by the metric, then the loss, then the labels."""
    known = [s for s in (metric, fed.local.loss) if s in (*metrics.REGRESSION, *metrics.BUILT_IN)]
    if known[0] in metrics.REGRESSION if known else np.asarray(y).dtype.kind == "f":
        return "values"
    model = fed.local.model
    one_logit = logits_of(metrics.output_shapes(model, params, x)).size == np.size(y)
    found = activations.traced(model, params, x, one_logit)
    if found == activations.LOG_SIGMOID:
        metrics.check_labels(metric, model, params, x, y)
    return "probabilities" if found in (activations.SIGMOID, activations.SOFTMAX) else "logits"
