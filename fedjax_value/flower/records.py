"""Reading the records of Flower's messages."""

import contextlib
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message

from fedjax_value.core.checks import InputError
from fedjax_value.core.names import renamed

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
