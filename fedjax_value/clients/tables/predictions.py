"""A folder with the validation outputs of models that any tool trained."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from fedjax_value.clients.whole_run.study import TrainingError, WholeRunStudy, check_study
from fedjax_value.core.checks import InputError
from fedjax_value.core.metrics import METRICS
from fedjax_value.data.tables.formats import read_table
from fedjax_value.data.tables.load import others_in, read_sizes, tables_in
from fedjax_value.data.tables.outputs import ValidationLabels
from fedjax_value.data.tables.table import check_clients, key_of
from fedjax_value.training.checkpoint import fingerprint

_JOINT = ("joint", "all", "everybody")
# Without --trainings, coalitions are named for so many more.
_MORE_TRAININGS = 3
_LONGEST_NAME = 200


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """The folder's contents. `outputs` has each file's members and outputs."""

    name: str
    sizes: dict[str, int]
    y: np.ndarray
    class_names: tuple[str, ...]
    kind: str
    outputs: dict[Path, tuple[np.ndarray, np.ndarray]]
    notes: tuple[str, ...]

    @functools.cached_property
    def digest(self) -> str:
        text = repr([self.sizes, self.kind, fingerprint([self.y, *self.outputs.values()])])
        return hashlib.sha256(text.encode()).hexdigest()

    def warnings(self) -> list[str]:
        """What may have cost a client its pay."""
        empty = (name for name, size in self.sizes.items() if not size)
        return [f"the client {name!r} is excluded for having no samples" for name in empty]

    def study(self, options: Any) -> WholeRunStudy:
        """A study that holds all these outputs, and has some budget left."""
        sizes = np.array([*self.sizes.values()])
        spent = sum(members @ sizes for members, _ in self.outputs.values()) / sizes.sum()
        trainings = options.trainings or spent + _MORE_TRAININGS
        check_study(int(np.count_nonzero(sizes)), trainings, "--trainings")
        shift = self.y.mean() if self.kind == "values" else 0  # As for a table.
        settings = {"trainings": trainings, "outputs": self.kind, "baseline": options.baseline}
        settings |= {"metric": METRICS[options.metric].metric, "ids": [*self.sizes]}
        study = WholeRunStudy(sizes, self.y - shift, jax.random.key(options.seed), **settings)
        for path, (members, outputs) in self.outputs.items():
            try:
                study.tell(members, outputs - shift)
            except TrainingError as error:
                raise InputError(f"{path}: {error.cause}") from None
        return study


def read(options: Any) -> Predictions:
    """Read the folder `options.predictions`."""
    if not (folder := options.predictions).is_dir():
        raise InputError(f"no such folder: {folder}")
    files = tables_in(folder)
    notes = [note[0].upper() + note[1:] for note in others_in(folder, files.values())[0]]
    files = {key_of(name): path for name, path in files.items()}
    labels = files.get("labels") if options.validation is None else options.validation
    if not isinstance(labels, Path) or "sizes" not in files:
        raise InputError(
            f"{folder} needs the tables labels, with the column {options.label_column}, and sizes, "
            "with the columns client and samples"
        )
    answers = ValidationLabels(labels, options.label_column, options)
    sizes, of_sizes = read_sizes(files["sizes"], options)
    check_clients(files["sizes"], sizes := dict(sorted(sizes.items())))
    if not any(sizes.values()):
        raise InputError(f"{files['sizes']}: no client has any samples")
    listed = _listed(files["coalitions"], options) if "coalitions" in files else {}
    coalitions: dict[bytes, tuple[Path, np.ndarray]] = {}
    for name, path in files.items():
        if name in ("labels", "sizes", "coalitions") or path.samefile(labels):
            continue
        members = _members(path, listed.get(name, name), sizes)
        if members.any():
            other = coalitions.setdefault(members.tobytes(), (path, members))[0]
            if other != path:
                raise InputError(f"{other} and {path} are for the same clients")
    counted = np.array([*sizes.values()]) > 0
    needed = zip([*sizes, "joint"], [*np.diag(counted), counted], strict=True)
    lacking = [name for name, mask in needed if mask.any() and mask.tobytes() not in coalitions]
    if lacking:
        raise InputError(
            f"{folder} has no predictions named {', '.join(lacking)}: the values need each "
            "client's own model, and the joint one"
        )
    kind, found, guesses = answers.outputs(
        [path for path, _ in coalitions.values()], options.outputs
    )
    outputs = {path: (members, found[path]) for path, members in coalitions.values()}
    notes = *answers.notes, *guesses, *of_sizes, *notes
    return Predictions(str(folder), sizes, answers.y, answers.class_names, kind, outputs, notes)


def next_coalitions(study: WholeRunStudy) -> pd.DataFrame:
    """The table of `next.csv`: the coalitions that are most worth training."""
    wanted = study.ask()
    members = ["+".join(np.array(study.ids)[mask]) for mask in wanted]
    costs = wanted @ study.sizes / study.sizes.sum()
    return pd.DataFrame({"file": [*map(_file_name, members)], "members": members, "cost": costs})


def _file_name(members: str) -> str:
    if len(members.encode()) <= _LONGEST_NAME and not set(members) & set('/\\:*?"<>|'):
        return f"{members}.csv"
    return f"coalition-{hashlib.sha256(members.encode()).hexdigest()[:8]}.csv"


def _listed(path: Path, options: Any) -> dict[str, str]:
    """The members of the files whose names cannot hold them, by those names without a suffix."""
    table = read_table(path, ("file", "members"), options)
    stems = (key_of(name).removesuffix(".gz").rsplit(".", 1)[0] for name in table.text("file"))
    return dict(zip(stems, map(key_of, table.text("members")), strict=True))


def _members(path: Path, name: str, sizes: dict[str, int]) -> np.ndarray:
    """Who trained a file's model, of those with samples. A client's own name may hold a +."""
    clients, counted = [*map(key_of, sizes)], np.array([*sizes.values()]) > 0
    if name in _JOINT and name not in clients:
        return counted
    members, pending = np.zeros(len(clients), bool), []
    for part in [name] if name in clients else name.split("+"):
        if (client := "+".join(pending := [*pending, part]).strip()) in clients:
            members[clients.index(client)], pending = True, []
    if pending:
        raise InputError(
            f"{path} is not named joint, nor for clients as in A+B: the sizes list no "
            f"{pending[0].strip()!r}"
        )
    return members & counted
