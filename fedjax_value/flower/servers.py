"""What is read of Flower: its messages' records, and its server optimisers' steps.

The formulas are those of Reddi et al. (2021) and Hsu et al. (2019), in the form that Flower uses.
Each round's real step is checked against them.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from flwr.app import ArrayRecord, Message
from flwr.serverapp import strategy as strategies
from jax.tree_util import Partial

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError
from fedjax_value.models.saved import renamed

Arrays = dict[str, np.ndarray]


def as_dict(record: ArrayRecord) -> Arrays:
    return {key: array.numpy() for key, array in record.items()}


def model_of(reply: Message) -> Arrays:
    record = only(reply.content.array_records)
    try:
        model = as_dict(record)
    except (EOFError, TypeError, ValueError) as error:
        raise InputError(f"its arrays cannot be read: {error}") from error
    if any(leaf.dtype.kind not in "biufc" for leaf in model.values()):
        raise InputError("its arrays must hold numbers")
    return model


def as_sent(params: Arrays, replies: list[Message]) -> Arrays:
    """Flower's mean makes floats of counters, such as BatchNorm's. They are still no weights."""
    records = [_named_as(params, only(reply.content.array_records)) for reply in replies]

    def is_counter(key: str) -> bool:
        return all(key in sent and np.dtype(sent[key].dtype).kind in "iu" for sent in records)

    return {
        key: leaf.round().astype(int) if leaf.dtype.kind == "f" and is_counter(key) else leaf
        for key, leaf in params.items()
    }


def align(replies: list[Message], params: Arrays) -> None:
    """If wrappers make the replies' arrays differ in name, give them those that `params` has."""
    held = [reply.content.array_records for reply in replies]
    if len({frozenset(record) for records in held for record in records.values()}) > 1:
        for reply in replies:
            for name, record in [*reply.content.array_records.items()]:
                with contextlib.suppress(InputError):
                    reply.content[name] = ArrayRecord(_named_as(params, record))


def form_of(reply: Message, params: Arrays) -> tuple[Any, ...]:
    """The names of its records and of what they hold, which Flower needs all replies to share."""
    arrays = [(name, _named_as(params, own)) for name, own in reply.content.array_records.items()]
    records = *arrays, *reply.content.metric_records.items()
    return tuple((name, frozenset(record)) for name, record in records)


def _named_as(params: Arrays, record: ArrayRecord) -> dict[str, Any]:
    return renamed("its reply", record, params)


def only(records: Any) -> Any:
    if len(records) != 1:
        raise InputError("its reply must have exactly one ArrayRecord and one MetricRecord")
    return next(iter(records.values()))


def layers(strategy: Any) -> Iterator[Any]:
    """The strategy, and those that it wraps."""
    while strategy is not None:
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def check_strategy(strategy: Any) -> None:
    """Refuse one of Flower's older kind."""
    if not hasattr(strategy, "aggregate_train"):
        raise InputError(
            f"{type(strategy).__name__} is no strategy of Flower's message API: take one from "
            "flwr.serverapp.strategy, not from flwr.server.strategy"
        )


def takes_mean(strategy: Any) -> bool:
    """Whether Flower's own code averages the replies, so that a bad one ends or spoils the run."""
    *wrappers, inner = map(type, layers(strategy))
    means = [
        kind.aggregate_train for kind in (strategies.FedAvg, strategies.FedAvgM, *_SECOND_MOMENTS)
    ]
    own = all(kind.__module__.startswith("flwr.") for kind in wrappers)
    return own and getattr(inner, "aggregate_train", None) in means


def size_key(strategy: Any) -> str:
    """The metric by which it weighs the replies."""
    keys = (getattr(inner, "weighted_by_key", None) for inner in layers(strategy))
    return next(filter(None, keys), "num-examples")


def is_private(strategy: Any) -> bool:
    """Whether it adds noise for differential privacy, by one of Flower's own wrappers."""
    kinds = (kind for inner in layers(strategy) for kind in type(inner).__mro__)
    return any(kind.__name__.startswith("DifferentialPrivacy") for kind in kinds)


def next_step(strategy: Any, params: Arrays, server_round: int) -> Partial | None:
    """The step that the strategy is about to take; None if it has no optimiser that we know."""
    floats = {key: leaf for key, leaf in params.items() if trees.is_float(leaf)}

    def moments(held: Any) -> Arrays:
        held = renamed("the server's optimiser", held, params) if held else {}
        return {key: held.get(key, np.zeros_like(leaf)) for key, leaf in floats.items()}

    for inner in layers(strategy):
        if isinstance(inner, strategies.FedAvgM) and inner.server_opt:
            held = dict(zip(inner.current_arrays or (), inner.momentum_vector or (), strict=False))
            rates = inner.server_learning_rate, inner.server_momentum
            return Partial(_each, Partial(_momentum, *rates), moments(held), moments(held))
        if isinstance(inner, strategies.FedAdam | strategies.FedYogi | strategies.FedAdagrad):
            eta, beta_1, beta_2, steps = inner.eta, inner.beta_1, inner.beta_2, server_round + 1
            if isinstance(inner, strategies.FedAdam):
                eta *= (1 - beta_2**steps) ** 0.5 / (1 - beta_1**steps)
            second = next(fn for kind, fn in _SECOND_MOMENTS.items() if isinstance(inner, kind))
            rule = Partial(_adaptive, Partial(second, beta_2), eta, beta_1, inner.tau)
            return Partial(_each, rule, moments(inner.m_t), moments(inner.v_t))
    return None


_SECOND_MOMENTS: dict[Any, Callable] = {
    strategies.FedAdam: lambda beta, v, square: beta * v + (1 - beta) * square,
    strategies.FedYogi: lambda beta, v, square: v - (1 - beta) * square * jnp.sign(v - square),
    strategies.FedAdagrad: lambda beta, v, square: v + square,
}


def _each(rule: Callable, first: Arrays, second: Arrays, mean: dict[str, Any]) -> dict[str, Any]:
    """Momentum moves a leaf even in a round in which no client changed it."""
    return mean | {
        key: rule(first[key], second[key], 0 if mean[key] is None else mean[key]) for key in first
    }


def _momentum(rate: Any, momentum: Any, m: Any, _: Any, delta: Any) -> Any:
    return rate * (delta - momentum * m)  # Flower keeps the momentum of minus the updates.


def _adaptive(second: Callable, eta: Any, beta: Any, tau: Any, m: Any, v: Any, delta: Any) -> Any:
    return eta * (beta * m + (1 - beta) * delta) / (jnp.sqrt(second(v, delta**2)) + tau)
