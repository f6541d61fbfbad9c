"""A classification data set from a CSV table."""

import dataclasses
from pathlib import Path

import numpy as np

from fedjax_value.core.checks import InputError
from fedjax_value.data.sources.dataset import Dataset
from fedjax_value.data.sources.files import TEST_SPLITS, annotate
from fedjax_value.data.sources.table import Table, composed, read_table


def load_csv(path: Path, name: str, label: str, client: str | None) -> Dataset:
    """Every column is a feature, apart from the label, the client and an optional `split`.

    Without a given `client` column, one named "client" is used if there is one.
    """
    label, client = composed(label), composed(client or "")
    table = read_table(path, [label, *filter(None, [client])])
    label, client = label.casefold(), (client or "client").casefold()
    features = [column for column in table.columns if column not in (label, client, "split")]
    if not features:
        raise InputError(f"{path} has no column of features")
    x, y = np.stack([table.numbers(column) for column in features], 1), _labels(table, label)
    tested = np.zeros(len(y), bool)
    for row, split in enumerate(table.columns.get("split", ())):
        if split.casefold() not in ("train", *TEST_SPLITS):
            raise table.refuse("split", row, "is neither train nor test")
        tested[row] = split.casefold() != "train"
    owners = None
    if client in table.columns:  # A test row needs no client.
        trained = np.flatnonzero(~tested)
        cells = [table.columns[client][row] for row in trained]
        owners = Table(path, {client: cells}, [table.lines[row] for row in trained]).names(client)
    data = Dataset.from_arrays(
        annotate(name, "features standardised"),
        (x[~tested], y[~tested]),
        (x[tested], y[tested]) if tested.any() else None,
        owners=owners,
    )
    mean, spread = data.x_train.mean(0, float), data.x_train.std(0, float)
    with np.errstate(over="ignore"):
        train, test = (
            ((part - mean) / np.where(spread > 0, spread, 1)).astype(np.float32)
            for part in (data.x_train, data.x_test)
        )
    for column in np.flatnonzero(np.isinf(test).any(0))[:1]:
        raise InputError(f"{path}: a test row's {features[column]} is too large to standardise")
    return dataclasses.replace(data, x_train=train, x_test=test)


def _labels(table: Table, column: str) -> np.ndarray:
    """Whole numbers if all are, so that 1 and 1.0 are one class; otherwise names."""
    try:
        numbers = table.numbers(column)
    except InputError:
        return np.array(table.names(column))
    for row in np.flatnonzero((numbers % 1 != 0) | (np.abs(numbers) > 2**53))[:1]:
        raise table.refuse(column, row, "is no class: the scripts classify, and do not regress")
    return numbers if numbers.min() >= 0 else numbers.astype(np.int64).astype(str)
