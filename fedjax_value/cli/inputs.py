"""The files of a run that was trained elsewhere, as `score` and `samples` read them."""

import dataclasses
import hashlib
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_value.cli import console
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


def describe(name: object, paths: Iterable[Path], prefix: str = "") -> Any:
    """The `name` and `digest` of these files and models, for `run.json`."""
    sha = hashlib.sha256(prefix.encode())
    for path in (file for given in paths for file in model_files(given)):
        with path.open("rb") as file:
            sha.update(hashlib.file_digest(file, "sha256").digest())
    return types.SimpleNamespace(name=str(name), digest=sha.hexdigest())


def samples(path: Path) -> tuple[Any, np.ndarray]:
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
        console.warn(f"{text}; rename x to give it a dict of them all")
    x = arrays[keys["x"]] if "x" in keys else {key: arrays[key] for key in inputs}
    check_samples(str(path), x, arrays[label])
    return x, arrays[label]


def _listed(folder: Path) -> list[Path]:
    return visible(folder, numbered=True)


def _client_of(path: Path) -> str:
    return composed(path.name if path.is_dir() else path.stem)


@dataclasses.dataclass(frozen=True)
class RoundFiles:
    """One round: the model that it started from, and each client's file and size, by name.

    `listed` has every client of the table of sizes.
    """

    name: str
    start: Path
    clients: dict[str, Path]
    sizes: dict[str, int]
    listed: tuple[str, ...]


def find_rounds(options: Any) -> list[RoundFiles]:
    """The rounds that the flags of `score` name, in order. No model is read yet."""
    rounds, start, clients = options.rounds, options.global_model, options.clients
    sizes, reading = options.sizes, Reading(encoding=options.encoding)
    reading.check_reading()
    if rounds is None and start and clients:
        return _with_absent_named([_round(str(clients), start, clients, sizes, reading)])
    if rounds is None or start or clients:
        raise InputError("pass either --global-model and --clients, or --rounds")
    found = []
    for folder in filter(Path.is_dir, _listed(rounds)):
        inside = {path.name.lower(): path for path in _listed(folder)}
        starts = [inside[name] for suffix in SUFFIXES if (name := f"global{suffix}") in inside]
        # The same model may be there in PyTorch's form too.
        starts = [start for start in starts if start.suffix.lower() not in PYTORCH] or starts
        starts = starts or [inside[name] for name in ["global"] if name in inside]
        if len(starts) != 1 or "clients" not in inside:
            raise InputError(f"{folder} must hold clients/, and one model named global")
        counts = inside.get("sizes.csv", sizes)
        found.append(_round(folder.name, starts[0], inside["clients"], counts, reading))
    if not found:
        raise InputError(f"--rounds {rounds} has no subfolders")
    return _with_absent_named(found)


def _with_absent_named(rounds: list[RoundFiles]) -> list[RoundFiles]:
    present = {client.casefold() for round in rounds for client in round.clients}
    listed = dict.fromkeys(client for round in rounds for client in round.listed)
    if absent := [repr(client) for client in listed if client.casefold() not in present]:
        names = ", ".join(absent)
        console.warn(f"the sizes list {names}, for whom there is no model")
    return rounds


def _round(
    name: str, start: Path, folder: Path, sizes: Path | None, reading: Reading
) -> RoundFiles:
    if sizes is None:
        raise InputError(f"the clients in {folder} have no sizes: pass --sizes")
    counts, clients, others = read_sizes(sizes, reading)[0], {}, {}
    known: dict[str, list[str]] = {}  # A file's name may be in another letter case than its row.
    for client in counts:
        known.setdefault(client.casefold(), []).append(client)
    for path in _listed(folder):
        client = _client_of(path)
        if path.samefile(start) or path.samefile(sizes):
            continue
        if path.is_dir() and client.casefold() not in known and not _holds_a_model(path):
            console.warn(f"{path} is left out: it holds no model")
        elif not path.is_dir() and path.suffix.lower() not in (*SUFFIXES, *PICKLES):
            others.setdefault(client.casefold(), path)
        elif clients.setdefault(client, path) != path:
            raise InputError(f"{folder} has two models for the client {client!r}")
    for client in sorted(others.keys() - set(map(str.casefold, clients))):
        if client in known:
            load_weights(others[client])  # Which refuses it, and says why.
        console.warn(f"{others[client]} is left out: it is no model")
    if not clients:
        raise InputError(f"{folder} holds no model: no folder, and no {', '.join(SUFFIXES)} file")
    found = {}
    for client, path in clients.items():
        rows = [client] if client in counts else known.get(client.casefold(), [])
        if len(rows) != 1 or (client not in counts and rows[0] in clients):
            raise InputError(f"{sizes} has no row for the client {client!r} of {path}")
        found[client] = counts[rows[0]]
    return RoundFiles(name, start, clients, found, tuple(counts))


def _holds_a_model(folder: Path) -> bool:
    return any(path.suffix.lower() in SUFFIXES for path in _listed(folder))


def clients_in(path: Path) -> dict[str, Path]:
    """By name, each client's file of samples."""
    found: dict[str, Path] = {}
    for file in [path] if path.is_file() else _listed(path):
        if file.suffix.lower() in _OTHER_DATA:  # Without its client, all values would be wrong.
            raise InputError(f"{file} is no .npz or .txt: convert it, or move it away")
        if file.suffix.lower() not in _DATA:
            console.warn(f"{file} is left out: it is no .npz or .txt")
        elif found.setdefault(_client_of(file), file) != file:
            raise InputError(f"{path} has two files for the client {file.stem!r}")
    if not found:
        raise InputError(f"--clients {path} has no .npz or .txt file")
    return found


def cohorts(path: Path, rounds: int) -> list[list[str]]:
    """For each round, who trained."""
    table = read_table(path, ("round", "client"), Reading())
    numbers, names = table.counts("round"), np.asarray(table.text("client"))
    table.refuse("round", numbers >= rounds, f"is past the checkpoints' last round, {rounds - 1}")
    for number in sorted(set(range(rounds)) - set(numbers.tolist())):
        raise InputError(f"{path} has nobody in round {number}; rounds count from 0")
    return [names[numbers == number].tolist() for number in range(rounds)]


def client_models(folder: Path) -> list[dict[str, Path]]:
    """Each subfolder's models by name. They may lie in `clients/`, as for `score`."""
    found = []
    for round in filter(Path.is_dir, _listed(folder)):
        round = round / "clients" if (round / "clients").is_dir() else round
        found.append({_client_of(path): path for path in filter(is_model, _listed(round))})
    if not found:
        raise InputError(f"--client-models {folder} has no subfolders")
    return found


def groups(path: Path) -> dict[str, np.ndarray]:
    """By name, each group's validation rows."""
    table = read_table(path, ("row", "group"), Reading())
    rows, names = table.counts("row").astype(int), np.asarray(table.text("group"))
    return {name: rows[names == name] for name in dict.fromkeys(names.tolist())}
