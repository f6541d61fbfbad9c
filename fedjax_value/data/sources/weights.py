"""Model files, as flat dicts of arrays. Nothing is ever unpickled."""

from pathlib import Path

import numpy as np

from fedjax_value.core.checks import InputError
from fedjax_value.data.sources.files import check_size, reading
from fedjax_value.data.sources.npz import read_arrays

SUFFIXES = (".npz", ".safetensors")
PICKLES = (".pt", ".pth", ".bin", ".pkl", ".pickle", ".ckpt")


def load_weights(path: Path, like: dict[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
    """Read an .npz or safetensors file, which must have the keys and shapes of `like`."""
    if path.suffix.lower() not in SUFFIXES:
        pickled = path.suffix.lower() in PICKLES
        why = "is a pickle, which is unsafe to load" if pickled else "is no model"
        raise InputError(f"{path} {why}: save the model as .npz or .safetensors")
    arrays = read_arrays(path) if path.suffix.lower() == ".npz" else _read_safetensors(path)
    with reading(path):
        for key, array in arrays.items():
            if array.dtype.kind not in "buif" and "float" not in array.dtype.name:
                raise InputError(f"{path}: {key} holds {array.dtype}, not real numbers")
        if like is not None:
            check_alike(path, arrays, like)
    return arrays


def check_alike(source: object, arrays: dict[str, np.ndarray], like: dict[str, np.ndarray]) -> None:
    """Raise for a missing key, a further key or a wrong shape."""
    for key, expected in like.items():
        if key not in arrays:
            raise InputError(f"{source} lacks the key {key}, which the global model has")
        if arrays[key].shape != expected.shape:
            raise InputError(
                f"{source}: {key} has shape {arrays[key].shape}, "
                f"but the global model's has {expected.shape}"
            )
    for key in arrays.keys() - like.keys():
        raise InputError(f"{source} has the key {key}, which the global model lacks")


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    import safetensors

    # The library holds a header against the file's length before it allocates.
    with reading(path, safetensors.SafetensorError, TypeError, AttributeError):
        check_size(path, path.stat().st_size)
        with safetensors.safe_open(path, "numpy") as file:
            types = {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
            for key, name in types.items():
                if name.startswith(("F4", "F6_", "F8_")):
                    raise InputError(f"{path}: {key} holds {name}: save it with 16 bits or more")
            return {key: file.get_tensor(key) for key in types}
