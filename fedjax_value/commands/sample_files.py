"""The files that `fedjax-value samples` reads besides the checkpoints."""

import hashlib
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_value.commands import console, hugging_face, round_files
from fedjax_value.core.checks import InputError
from fedjax_value.data.sources.weights import is_model, model_files
from fedjax_value.data.tables.files import read_table
from fedjax_value.data.tables.load import read_sizes
from fedjax_value.data.tables.reading import Reading
from fedjax_value.data.tables.table import composed

_DATA = (".npz", ".txt")
_OTHER_DATA = (".npy", ".csv", ".tsv", ".parquet", ".jsonl", ".xlsx", ".pt", ".pkl", ".gz", ".h5")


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
            return round_files.validation(path)
        if self.name is None:
            raise InputError(f"{path} is text, which needs a Hugging Face --model: give an .npz")
        data, self.text = hugging_face.lines(self.name, self.module, path)
        return data


def clients_in(path: Path) -> dict[str, Path]:
    """By name, each client's file of samples."""
    found: dict[str, Path] = {}
    for file in [path] if path.is_file() else round_files.listed(path):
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
    for round in filter(Path.is_dir, round_files.listed(folder)):
        round = round / "clients" if (round / "clients").is_dir() else round
        models = filter(is_model, round_files.listed(round))
        found.append({composed(path.name if path.is_dir() else path.stem): path for path in models})
    if not found:
        raise InputError(f"--client-models {folder} has no subfolders")
    return found


def groups(path: Path) -> dict[str, np.ndarray]:
    """By name, each group's validation rows."""
    table = read_table(path, ("row", "group"), Reading())
    rows, names = table.counts("row").astype(int), np.asarray(table.text("group"))
    return {name: rows[names == name] for name in dict.fromkeys(names.tolist())}


def describe(name: object, paths: Sequence[Path]) -> Any:
    """The `name` and `digest` of the input, for `run.json`."""
    sha = hashlib.sha256()
    for path in (file for given in paths for file in model_files(given)):
        with path.open("rb") as file:
            sha.update(hashlib.file_digest(file, "sha256").digest())
    return types.SimpleNamespace(name=str(name), digest=sha.hexdigest())
