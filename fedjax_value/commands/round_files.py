"""The files of rounds that were trained elsewhere."""

import dataclasses
import hashlib
import re
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_value.core.checks import InputError, check_samples
from fedjax_value.data.sources.npz import read_arrays
from fedjax_value.data.sources.table import composed, read_table
from fedjax_value.data.sources.weights import PICKLES, SUFFIXES, load_weights


@dataclasses.dataclass(frozen=True)
class RoundFiles:
    """One round: the model that it started from, and each client's file and size, by name."""

    name: str
    start: Path
    clients: dict[str, Path]
    sizes: dict[str, int]


def find(
    rounds: Path | None, start: Path | None, clients: Path | None, sizes: Path | None
) -> list[RoundFiles]:
    """The rounds that the flags name, in order. No model is read yet."""
    if rounds is None and start and clients:
        return [_round(str(clients), start, clients, sizes)]
    if rounds is None or start or clients:
        raise InputError("pass either --global-model and --clients, or --rounds")
    found = []
    for folder in filter(Path.is_dir, _listed(rounds)):
        inside = {path.name.lower(): path for path in _listed(folder)}
        starts = [inside[name] for suffix in SUFFIXES if (name := f"global{suffix}") in inside]
        if len(starts) != 1 or "clients" not in inside:
            raise InputError(f"{folder} must hold clients/, and global.npz or global.safetensors")
        found.append(
            _round(folder.name, starts[0], inside["clients"], inside.get("sizes.csv", sizes))
        )
    if not found:
        raise InputError(f"--rounds {rounds} has no subfolders")
    return found


def validation(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The arrays `x` and `y` of an .npz."""
    arrays = {key.lower(): array for key, array in read_arrays(path).items()}
    for key in "xy":
        if key not in arrays:
            raise InputError(f"{path} has no array {key}; it holds {list(arrays)}")
        if arrays[key].dtype.kind not in "buif" or not np.isfinite(arrays[key]).all():
            raise InputError(f"{path}: {key} must hold finite numbers")
    check_samples(str(path), arrays["x"], arrays["y"])
    return arrays["x"], arrays["y"]


def describe(name: object, rounds: Sequence[RoundFiles], validation: Path) -> Any:
    """The `name` and `digest` of the whole input, for `run.json`."""
    sha = hashlib.sha256(repr([round.sizes for round in rounds]).encode())
    for path in [
        validation,
        *(p for round in rounds for p in (round.start, *round.clients.values())),
    ]:
        with path.open("rb") as file:
            sha.update(hashlib.file_digest(file, "sha256").digest())
    return types.SimpleNamespace(name=str(name), digest=sha.hexdigest())


def _round(name: str, start: Path, folder: Path, sizes: Path | None) -> RoundFiles:
    if sizes is None:
        raise InputError(f"the clients in {folder} have no sizes: pass --sizes")
    table, clients = read_table(sizes, ("client", "samples")), {}
    for path in _listed(folder):
        if path.suffix.lower() in PICKLES:
            load_weights(path)  # Which refuses it, and says why.
        if path.suffix.lower() not in SUFFIXES or path.samefile(start):
            continue
        if clients.setdefault(composed(path.stem), path) != path:
            raise InputError(f"{folder} has two files for the client {path.stem!r}")
    if not clients:
        raise InputError(f"{folder} holds no .npz or .safetensors file")
    listed, counts = table.columns["client"], table.counts("samples")
    exact, loose = {}, {}
    for row, client in enumerate(listed):
        if exact.setdefault(client, row) != row:
            raise table.refuse("client", row, "is listed twice")
        loose.setdefault(client.casefold(), []).append(row)

    def size(client: str) -> int:
        rows = [exact[client]] if client in exact else loose.get(client.casefold(), [])
        if len(rows) != 1 or (client not in exact and listed[rows[0]] in clients):
            raise InputError(f"{sizes} has no row for the client {client!r} of {clients[client]}")
        return int(counts[rows[0]])

    return RoundFiles(name, start, clients, {client: size(client) for client in clients})


def _listed(folder: Path) -> list[Path]:
    """What is not hidden, with numbers in names taken by value: round_2 comes before round_10."""
    if not folder.is_dir():
        raise InputError(f"no such folder: {folder}")

    def order(path: Path) -> tuple[list[Any], str]:
        parts = re.split(r"([0-9]+)", path.name)
        return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], path.name

    return sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=order)
