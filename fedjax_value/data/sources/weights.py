"""Model files and folders, as flat dicts of arrays. No general pickle is ever loaded."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError
from fedjax_value.data.reading import by_number, check_size, reading, visible
from fedjax_value.data.sources.arrays import read_arrays

PYTORCH = (".pt", ".pth", ".bin", ".ckpt")
SUFFIXES = (".npz", ".safetensors", *PYTORCH)
PICKLES = (".pkl", ".pickle")

# Where training loops put the model in a checkpoint that holds more.
_INNER = ("state_dict", "model_state_dict", "model")
# What Hugging Face's Trainer saves beside the model.
_NOT_MODELS = re.compile(r"(optimizer|scheduler|scaler|training_args|rng_state(_\d+)?)\.\w+")
_SHARD = re.compile(r"-\d+-of-(\d+)$")


class Adapters(dict[str, np.ndarray]):
    """peft's arrays. By the name of each second factor, `scales` has its product's multiplier."""

    scales: dict[str, float]


def load_weights(path: Path) -> dict[str, np.ndarray]:
    """Read a model's file, or its folder."""
    arrays: dict[str, np.ndarray] = {}
    for file in model_files(path):
        arrays |= _read(file)
    with reading(path):
        for key, array in arrays.items():
            if array.dtype.kind not in "buif" and "float" not in array.dtype.name:
                raise InputError(f"{path}: {key} holds {array.dtype}, not real numbers")
    folder = path if path.is_dir() else path.parent
    # Beside a file of another name, the settings may be another model's.
    is_peft = path.is_dir() or path.stem == "adapter_model"
    if is_peft and (config := folder / "adapter_config.json").is_file():
        with reading(config, KeyError, TypeError, AttributeError, ZeroDivisionError, re.error):
            arrays = Adapters(arrays)
            arrays.scales = _scales(json.loads(config.read_bytes()), arrays)
    return arrays


def _scales(config: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, float]:
    """As peft has them: alpha over the rank, or for rsLoRA over its root."""
    scales, power = {}, 0.5 if config.get("use_rslora") else 1
    for name in arrays if config.get("peft_type", "LORA") == "LORA" else ():
        if found := re.fullmatch(r"(?:base_model\.model\.)?(.*)\.lora_(?:embedding_)?B\b.*", name):
            patterns = (config.get("alpha_pattern") or {}).items()
            alphas = (a for key, a in patterns if re.match(rf"(.*\.)?({key})$", found[1]))
            rank = arrays[re.sub(r"\.bias$", ".weight", name)].shape[1]
            scales[name] = next(alphas, config["lora_alpha"]) / rank**power
    return scales


def is_model(path: Path) -> bool:
    """Whether it looks like one. A pickle does, so that it is refused with the reason."""
    return path.is_dir() or path.suffix.lower() in (*SUFFIXES, *PICKLES)


def model_files(path: Path) -> list[Path]:
    """The file itself; or a folder's one model, which may be in shards. Safetensors come first."""
    if not path.is_dir():
        return [path]
    found = [file for file in visible(path) if file.suffix.lower() in SUFFIXES]
    found = [file for file in found if not _NOT_MODELS.fullmatch(file.name)]
    found = [file for file in found if file.suffix.lower() == ".safetensors"] or found
    if len({_SHARD.sub("", file.stem) + file.suffix for file in found}) != 1:
        held = ", ".join(file.name for file in found) or "none"
        raise InputError(f"{path} must hold one model, whole or in shards, but holds {held}")
    if (shard := _SHARD.search(found[0].stem)) and int(shard[1]) != len(found):
        raise InputError(f"{path} holds {len(found)} of the model's {int(shard[1])} shards")
    return found


def _read(path: Path) -> dict[str, np.ndarray]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        why = "is a pickle, which is unsafe to load" if suffix in PICKLES else "is no model"
        raise InputError(f"{path} {why}: save the model as .npz, .safetensors or .pt")
    if suffix in PYTORCH:
        return _read_pytorch(path)
    return read_arrays(path) if suffix == ".npz" else _read_safetensors(path)


def _read_pytorch(path: Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError:
        raise InputError(f'{path} needs PyTorch: run pip install ".[torch]"') from None
    if torch.__version__ < "2.6":  # CVE-2025-32434
        raise InputError(f"{path} needs PyTorch 2.6 or later, whose weights_only is safe")
    with reading(path):
        check_size(path, path.stat().st_size)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Its own message advises the unsafe way.
        raise InputError(
            f"{path} is damaged, or is a pickle of more than tensors, which is unsafe to load: "
            "save it by torch.save(model.state_dict(), ...)"
        ) from error
    if isinstance(saved, Mapping):
        saved = next((saved[key] for key in _INNER if isinstance(saved.get(key), Mapping)), saved)
    if not isinstance(saved, Mapping) or not all(map(torch.is_tensor, saved.values())):
        raise InputError(f"{path} is no state dict, and has none under {' or '.join(_INNER)}")
    with reading(path, TypeError):
        return {str(key): trees.as_numpy(tensor) for key, tensor in saved.items()}


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """The format keeps no order, so the keys are sorted, with numbers taken by value."""
    import safetensors

    # The library holds a header against the file's length before it allocates.
    with reading(path, safetensors.SafetensorError, TypeError, AttributeError):
        check_size(path, path.stat().st_size)
        with safetensors.safe_open(path, "numpy") as file:
            types = {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
            for key, name in types.items():
                if name.startswith(("F4", "F6_", "F8_")):
                    raise InputError(f"{path}: {key} holds {name}: save it with 16 bits or more")
            return {key: file.get_tensor(key) for key in sorted(types, key=by_number)}
