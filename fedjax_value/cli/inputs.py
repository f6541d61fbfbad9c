"""The files of a run that was trained elsewhere, as `score` and `samples` read them."""

import dataclasses
import hashlib
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_value.cli import console, user_models
from fedjax_value.core.checks import InputError, check_samples
from fedjax_value.data.reading import visible
from fedjax_value.data.sources.arrays import read_arrays
from fedjax_value.data.sources.weights import (
    PICKLES,
    PYTORCH,
    SUFFIXES,
    is_model,
    load_weights,
    model_files,
)
from fedjax_value.data.tables import Reading
from fedjax_value.data.tables.formats import read_table
from fedjax_value.data.tables.load import read_sizes
from fedjax_value.data.tables.table import composed

_DATA = (".npz", ".txt")
_OTHER_DATA = (".npy", ".csv", ".tsv", ".parquet", ".jsonl", ".xlsx", ".pt", ".pkl", ".gz", ".h5")


@dataclasses.dataclass(frozen=True)
class RoundFiles:
    """One round: the model that it started from, and each client's file and size, by name.

    `listed` has every client of the table of sizes.
    """

    name: str
    start: Path
    clients: dict[str, Path]
    sizes: dict[str, int]
    listed: tuple[str, ...] = ()


def find_rounds(
    rounds: Path | None,
    start: Path | None,
    clients: Path | None,
    sizes: Path | None,
    encoding: str = "utf-8",
) -> list[RoundFiles]:
    """The rounds that the flags name, in order. No model is read yet."""
    (reading := Reading(encoding=encoding)).check_reading()
    if rounds is None and start and clients:
        return _with_absent_named([_round(str(clients), start, clients, sizes, reading)])
    if rounds is None or start or clients:
        raise InputError("pass either --global-model and --clients, or --rounds")
    found = []
    for folder in filter(Path.is_dir, visible(rounds, numbered=True)):
        inside = {path.name.lower(): path for path in visible(folder, numbered=True)}
        starts = [inside[name] for suffix in SUFFIXES if (name := f"global{suffix}") in inside]
        # The same model may be there in PyTorch's form too.
        starts = [start for start in starts if start.suffix.lower() not in PYTORCH] or starts
        starts = starts or [inside[name] for name in ["global"] if name in inside]
        if len(starts) != 1 or "clients" not in inside:
            raise InputError(f"{folder} must hold clients/, and one model named global")
        found.append(
            _round(
                folder.name, starts[0], inside["clients"], inside.get("sizes.csv", sizes), reading
            )
        )
    if not found:
        raise InputError(f"--rounds {rounds} has no subfolders")
    return _with_absent_named(found)


def _with_absent_named(rounds: list[RoundFiles]) -> list[RoundFiles]:
    present = {client.casefold() for round in rounds for client in round.clients}
    listed = dict.fromkeys(client for round in rounds for client in round.listed)
    if absent := [repr(client) for client in listed if client.casefold() not in present]:
        names = ", ".join(absent)
        console.say(f"warning: the sizes list {names}, for whom there is no model", error=True)
    return rounds


def validation(path: Path) -> tuple[Any, np.ndarray]:
    """`x` and `y` of an .npz. With no `x`, the other arrays are a dict; `labels` may be `y`."""
    arrays = read_arrays(path)
    keys = {key.lower(): key for key in arrays}
    if not (label := keys.get("y", keys.get("labels"))):
        raise InputError(f"{path} has no array y; it holds {list(arrays)}")
    inputs = [keys["x"]] if "x" in keys else [key for key in arrays if key != label]
    if not inputs:
        raise InputError(f"{path} has no array x; it holds {list(arrays)}")
    for key in (*inputs, label):
        if arrays[key].dtype.kind not in "buif" or not np.isfinite(arrays[key]).all():
            raise InputError(f"{path}: {key} must hold finite numbers")
    if unused := [key for key in arrays if key not in (*inputs, label)]:
        text = f"{path}: the model is given x alone, and not {', '.join(unused)}"
        if any("mask" in key.lower() or key == "token_type_ids" for key in unused):
            raise InputError(f"{text}: rename x to give it a dict of them all, or leave those out")
        console.say(f"warning: {text}; rename x to give it a dict of them all", error=True)
    x = arrays[keys["x"]] if "x" in keys else {key: arrays[key] for key in inputs}
    check_samples(str(path), x, arrays[label])
    return x, arrays[label]


def describe_rounds(name: object, rounds: Sequence[RoundFiles], validation: Path) -> Any:
    """The `name` and `digest` of the whole input, for `run.json`."""
    sha = hashlib.sha256(repr([round.sizes for round in rounds]).encode())
    models = (model for round in rounds for model in (round.start, *round.clients.values()))
    for path in [validation, *(file for model in models for file in model_files(model))]:
        with path.open("rb") as file:
            sha.update(hashlib.file_digest(file, "sha256").digest())
    return types.SimpleNamespace(name=str(name), digest=sha.hexdigest())


def _round(
    name: str, start: Path, folder: Path, sizes: Path | None, reading: Reading
) -> RoundFiles:
    if sizes is None:
        raise InputError(f"the clients in {folder} have no sizes: pass --sizes")
    counts, clients, others = read_sizes(sizes, reading)[0], {}, {}
    known = {client.casefold() for client in counts}
    for path in visible(folder, numbered=True):
        client = composed(path.name if path.is_dir() else path.stem)
        if path.samefile(start) or path.samefile(sizes):
            continue
        if path.is_dir() and client.casefold() not in known and not _holds_a_model(path):
            console.say(f"warning: {path} is left out: it holds no model", error=True)
        elif not path.is_dir() and path.suffix.lower() not in (*SUFFIXES, *PICKLES):
            others.setdefault(client.casefold(), path)
        elif clients.setdefault(client, path) != path:
            raise InputError(f"{folder} has two models for the client {client!r}")
    for client in sorted(others.keys() - set(map(str.casefold, clients))):
        if client in known:
            load_weights(others[client])  # Which refuses it, and says why.
        console.say(f"warning: {others[client]} is left out: it is no model", error=True)
    if not clients:
        raise InputError(f"{folder} holds no model: no folder, and no {', '.join(SUFFIXES)} file")
    loose: dict[str, list[str]] = {}
    for client in counts:
        loose.setdefault(client.casefold(), []).append(client)

    def size(client: str) -> int:
        names = [client] if client in counts else loose.get(client.casefold(), [])
        if len(names) != 1 or (client not in counts and names[0] in clients):
            raise InputError(f"{sizes} has no row for the client {client!r} of {clients[client]}")
        return counts[names[0]]

    found = {client: size(client) for client in clients}
    return RoundFiles(name, start, clients, found, tuple(counts))


def _holds_a_model(folder: Path) -> bool:
    return any(path.suffix.lower() in SUFFIXES for path in visible(folder, numbered=True))


class Reader:
    """Reads `(x, y)`. `name` is that of a Hugging Face model, which may be given text.

    Attributes:
        text: Once text was read, what turns a sample back into it.
    """

    def __init__(self, name: str | None, module: Any) -> None:
        self.name, self.module = name, module
        self.text: Callable[[Any], str] | None = None

    def read(self, path: Path) -> tuple[Any, np.ndarray]:
        """An .npz, or lines of text."""
        if path.suffix.lower() != ".txt":
            return validation(path)
        if self.name is None:
            raise InputError(f"{path} is text, which needs a Hugging Face --model: give an .npz")
        data, self.text = user_models.lines(self.name, self.module, path)
        return data


def clients_in(path: Path) -> dict[str, Path]:
    """By name, each client's file of samples."""
    found: dict[str, Path] = {}
    for file in [path] if path.is_file() else visible(path, numbered=True):
        if file.suffix.lower() in _OTHER_DATA:  # Without its client, all values would be wrong.
            raise InputError(f"{file} is no .npz or .txt: convert it, or move it away")
        if file.suffix.lower() not in _DATA:
            console.say(f"warning: {file} is left out: it is no .npz or .txt", error=True)
        elif found.setdefault(composed(file.stem), file) != file:
            raise InputError(f"{path} has two files for the client {file.stem!r}")
    if not found:
        raise InputError(f"--clients {path} has no .npz or .txt file")
    return found


def sizes(path: Path) -> dict[str, int]:
    """By name, each client's number of samples."""
    return read_sizes(path, Reading())[0]


def cohorts(path: Path, rounds: int) -> list[list[str]]:
    """For each round, who trained."""
    table = read_table(path, ("round", "client"), Reading())
    numbers, names = table.counts("round"), np.asarray(table.text("client"))
    for row in np.flatnonzero(numbers >= rounds):
        raise table.refuse("round", int(row), f"is past the checkpoints' last round, {rounds - 1}")
    for number in sorted(set(range(rounds)) - set(numbers.tolist())):
        raise InputError(f"{path} has nobody in round {number}; rounds count from 0")
    return [names[numbers == number].tolist() for number in range(rounds)]


def client_models(folder: Path) -> list[dict[str, Path]]:
    """Each subfolder's models by name. They may lie in `clients/`, as for `score`."""
    found = []
    for round in filter(Path.is_dir, visible(folder, numbered=True)):
        round = round / "clients" if (round / "clients").is_dir() else round
        models = filter(is_model, visible(round, numbered=True))
        found.append({composed(path.name if path.is_dir() else path.stem): path for path in models})
    if not found:
        raise InputError(f"--client-models {folder} has no subfolders")
    return found


def groups(path: Path) -> dict[str, np.ndarray]:
    """By name, each group's validation rows."""
    table = read_table(path, ("row", "group"), Reading())
    rows, names = table.counts("row").astype(int), np.asarray(table.text("group"))
    return {name: rows[names == name] for name in dict.fromkeys(names.tolist())}


def describe_samples(name: object, paths: Sequence[Path]) -> Any:
    """The `name` and `digest` of the input, for `run.json`."""
    sha = hashlib.sha256()
    for path in (file for given in paths for file in model_files(given)):
        with path.open("rb") as file:
            sha.update(hashlib.file_digest(file, "sha256").digest())
    return types.SimpleNamespace(name=str(name), digest=sha.hexdigest())
