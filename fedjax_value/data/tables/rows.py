"""A consortium's labelled rows: whose each is, where it came from, and which were left out."""

import dataclasses
import functools
import hashlib
import json
from typing import Any

import numpy as np
import pandas as pd

from fedjax_value.data.sources.dataset import Dataset
from fedjax_value.data.tables import duplicates
from fedjax_value.data.tables.columns import Column
from fedjax_value.data.tables.reading import Reading

ORIGINS = ["file", "line", "id", "client"]
"""The columns that say which row of the user's is meant."""
NO_LABEL = "has no label"


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """N rows.

    Attributes:
        x: A table's numbers in float64, with NaN for no value; or images.
        categories: Its categories' level numbers, as [N, c].
        labels: The classes, as whole numbers or names; or a regression's targets, as floats.
        held: Which rows the user set aside for validation.
        groups: A number for each row, the same for rows that have the same person's id.
        origins: `ORIGINS` for each row. A held row has no client.
        clients: Their sorted names, with those that have no row left.
        columns: What became of a table's columns.
        left_out: `ORIGINS` of the rows that are gone, `why`, and which row each is the `same_as`.
        notes: What else was done in reading, in sentences.
        skipped: A sentence on the folder's files that were not read, if there are any.
        unread: Those of them that may be a client's table.
    """

    name: str
    x: np.ndarray
    categories: np.ndarray
    labels: np.ndarray
    held: np.ndarray
    groups: np.ndarray
    origins: pd.DataFrame
    clients: tuple[str, ...]
    columns: tuple[Column, ...] = ()
    left_out: pd.DataFrame = dataclasses.field(
        default_factory=lambda: pd.DataFrame(columns=[*ORIGINS, "why", "same_as"])
    )
    notes: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Dataset) -> "Rows":
        """A data set with its own clients. Its test split is the validation set."""
        counts = len(data.y_train), len(data.y_test)
        train, test = (pd.DataFrame({"line": range(count), "id": ""}) for count in counts)
        train = train.assign(file="train", client=np.asarray(data.owners).astype(str))
        train = train.assign(**(data.origins or {}))
        origins = pd.concat([train, test.assign(file="test", client="")], ignore_index=True)
        x = data.scale(np.concatenate([data.x_train, data.x_test]))
        labels = np.array(data.class_names)[np.concatenate([data.y_train, data.y_test])]
        held, clients = np.repeat([False, True], counts), tuple(sorted(set(train["client"])))
        parts = x, np.zeros((len(x), 0), int), labels, held, np.arange(len(x))
        return cls(data.name, *parts, origins[ORIGINS], clients)

    @property
    def regression(self) -> bool:
        return self.labels.dtype.kind == "f"

    @functools.cached_property
    def class_names(self) -> tuple[str, ...]:
        return () if self.regression else tuple(map(str, np.unique(self.labels)))

    @functools.cached_property
    def y(self) -> np.ndarray:
        """Class numbers, or targets."""
        return self.labels if self.regression else np.unique(self.labels, return_inverse=True)[1]

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """Each row's position in `clients`, or -1."""
        return pd.Index(self.clients, dtype=object).get_indexer(pd.Index(self.origins["client"]))

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of all that training and valuation see, in hex."""
        ids = self.origins["id"].tolist()
        sha = hashlib.sha256(json.dumps([self.clients, self.class_names, ids]).encode())
        for array in (self.x, self.categories, self.y, self.owners, self.groups):
            sha.update(f"{array.dtype}{array.shape}".encode())
            sha.update(np.ascontiguousarray(array).ravel().data)
        return sha.hexdigest()

    def take(self, rows: np.ndarray) -> "Rows":
        """Those rows alone."""
        names = "x", "categories", "labels", "held", "groups"
        origins = self.origins.iloc[rows].reset_index(drop=True)
        return dataclasses.replace(self, origins=origins, **{n: vars(self)[n][rows] for n in names})

    def without(self, gone: np.ndarray, why: Any, same_as: Any = "") -> "Rows":
        """The same, with the marked rows moved to `left_out`."""
        if not gone.any():
            return self
        new = self.origins[gone].assign(why=why, same_as=same_as)
        left_out = pd.concat([self.left_out, new] if len(self.left_out) else [new])
        return dataclasses.replace(self.take(np.flatnonzero(~gone)), left_out=left_out)

    def distinct(self, reading: Reading) -> "Rows":
        """The same without the copies."""
        if reading.duplicates == "keep":
            return self
        parts = self.x.reshape(len(self.x), -1), self.categories, self.y[:, None]
        who, ids = (self.origins[name].to_numpy(object) for name in ("client", "id"))
        rules = {"every": reading.duplicates == "drop", "first": reading.shared_rows == "first"}
        why, twins, ordinary = duplicates.find(parts, who, ids, **rules)
        twins = self.origins.iloc[twins[gone := why != ""]]
        places = [f"{f}, line {n}" for f, n in zip(twins["file"], twins["line"], strict=True)]
        note = (
            f"{ordinary:,} rows equal another, as chance explains with such columns, and are kept; "
            "--duplicates drop leaves them out"
        )
        kept = self.without(gone, why[gone], places)
        return dataclasses.replace(kept, notes=self.notes + (note,) * bool(ordinary))

    def warnings(self) -> list[str]:
        """What may have cost a client its pay."""
        gone = (
            self.clients[place] for place in np.setdiff1d(range(len(self.clients)), self.owners)
        )
        return [*self.skipped, *(f"the client {name!r} has no row left" for name in gone)]

    def left_out_notes(self) -> list[str]:
        """A sentence for each reason for which rows were left out, with their clients."""
        found = []
        for why, gone in self.left_out.groupby("why", sort=False):
            counts = gone["client"].replace("", "the validation set").value_counts()
            whose = ", ".join(f"{count:,} of {name}" for name, count in counts.head(10).items())
            rows = (
                f"{len(gone):,} rows are left out, as each"
                if len(gone) > 1
                else "A row is left out, as it"
            )
            found.append(
                f"{rows} {why}{f': {whose}' * bool(self.clients)}{', …' * (len(counts) > 10)}"
            )
        return found
