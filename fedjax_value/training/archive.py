"""A folder of finished trainings: their settings in `trainings.json`, and an .npz for each."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_value.core.checks import InputError
from fedjax_value.data.reading import reading
from fedjax_value.data.sources.arrays import read_arrays
from fedjax_value.training.storage import as_json, check_version, difference, read_json, write_json

FORMAT_VERSION = 1


def claim(folder: Path, config: Mapping[str, Any]) -> None:
    """Make the folder, or raise if it was made for other settings."""
    if (path := folder / "trainings.json").exists():
        check_version(path, record := read_json(path), FORMAT_VERSION)
        if found := difference(record["config"], config):
            raise InputError(f"{folder} was saved by a run with {found:.300}")
        for killed in folder.glob(".partial-training-*.npz") if jax.process_index() == 0 else ():
            killed.unlink(missing_ok=True)
    elif jax.process_index() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(path, {"format_version": FORMAT_VERSION, "config": as_json(config)})


def save(folder: Path, members: np.ndarray, seed: int, **arrays: Any) -> None:
    """Add one training, whole or not at all. Of several processes, only the first writes."""
    if jax.process_index():
        return
    name = f"training-{seed}-{hashlib.sha256(members.tobytes()).hexdigest()[:16]}.npz"
    partial = folder / f".partial-{name}"
    np.savez(partial, members=members, seed=seed, **arrays)
    partial.replace(folder / name)


def load(folder: Path, *names: str) -> Iterator[tuple[Any, ...]]:
    """The members, the seed and the named arrays of each training."""
    for path in sorted(folder.glob("training-*.npz")):
        with reading(path, KeyError):
            arrays = read_arrays(path)  # Which verifies each array's checksum.
            found = arrays["members"], int(arrays["seed"]), *(arrays[name] for name in names)
        yield found
