"""The binary versions of CIFAR-10 and CIFAR-100."""

import re
from pathlib import Path

import numpy as np

from fedjax_value.core.checks import InputError
from fedjax_value.data.sources.dataset import Dataset, Split
from fedjax_value.data.sources.files import annotate, check_size, reading

CIFAR_NAME = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin")
PICKLED_CIFAR_NAME = re.compile(r"data_batch_\d+|test_batch|batches\.meta|meta")

_PIXELS = 3 * 32 * 32


def load_cifar(folder: Path, name: str) -> Dataset:
    """Load a folder of binary batches. CIFAR-100 gets its 100 fine labels."""
    if train := sorted(folder.glob("data_batch_*.bin")):
        test, names, label_bytes, classes = "test_batch.bin", "batches.meta.txt", 1, 10
        if len(train) < 5:
            name = annotate(name, f"{len(train)} of the 5 training batches")
    elif train := list(folder.glob("train.bin")):
        test, names, label_bytes, classes = "test.bin", "fine_label_names.txt", 2, 100
    else:
        raise InputError(f"{folder} has no CIFAR training batches (data_batch_*.bin or train.bin)")
    test, names = folder / test, folder / names
    with reading(names):
        class_names = names.read_text("utf-8").split() if names.exists() else range(classes)
    return Dataset.from_arrays(
        name,
        _read_batches(train, label_bytes),
        _read_batches([test], label_bytes) if test.exists() else None,
        class_names=list(map(str, class_names)),
    )


def _read_batches(files: list[Path], label_bytes: int) -> Split:
    """A record is its labels, the finest last, then the red, green and blue planes."""
    width = label_bytes + _PIXELS
    sizes = [file.stat().st_size for file in files]
    check_size(files[0].parent, sum(sizes))
    for file, size in zip(files, sizes, strict=True):
        if size == 0 or size % width:
            raise InputError(
                f"{file} is truncated or corrupt: {size} bytes is not a run of {width}-byte records"
            )
    records = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, width)
    images = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return images, records[:, label_bytes - 1]
