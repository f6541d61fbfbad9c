"""IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import re
import struct
from pathlib import Path

import numpy as np

from fedjax_value.core.checks import InputError
from fedjax_value.data.sources.dataset import Dataset, Split
from fedjax_value.data.sources.files import check_expansion, check_size, reading

IDX_NAME = re.compile(
    r"(?P<prefix>(?!\.).*)(?P<split>train|t10k|test)-(?P<part>images|labels)[-.]idx\d-ubyte(\.gz)?",
    re.IGNORECASE,
)


def load_idx(path: Path, name: str) -> Dataset:
    """Load the IDX files in a folder, or those that belong with the file at `path`."""
    folder = path if path.is_dir() else path.parent
    sets: dict[str, dict[tuple[bool, str], Path]] = {}
    for file in sorted(folder.iterdir()):  # so a plain file comes before its gzipped copy
        if (match := IDX_NAME.fullmatch(file.name.lower())) and file.is_file():
            role = (match["split"] == "train", match["part"])
            sets.setdefault(match["prefix"], {}).setdefault(role, file)
    if path.is_file() and (match := IDX_NAME.fullmatch(path.name.lower())):
        files = sets[match["prefix"]] | {(match["split"] == "train", match["part"]): path}
    elif len(sets) == 1:
        [files] = sets.values()
    else:
        raise InputError(f"{name} holds {len(sets)} sets of IDX files: pass a file of one of them")

    def split(train: bool) -> Split:
        for part, rank in (("images", 3), ("labels", 1)):
            if (train, part) not in files:
                missing = f"{'train' if train else 't10k'}-{part}-idx{rank}-ubyte"
                raise InputError(f"{folder} lacks the IDX file {missing}")
        return read_idx(files[train, "images"], 3), read_idx(files[train, "labels"], 1)

    has_test = any(not train for train, _ in files)
    return Dataset.from_arrays(name, split(True), split(False) if has_test else None)


def read_idx(file: Path, rank: int) -> np.ndarray:
    """Read an array of unsigned bytes with `rank` axes."""
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    with reading(file), opener(file, "rb") as stream:
        magic, sizes = stream.read(4), stream.read(4 * rank)
        if magic != bytes([0, 0, 8, rank]) or len(sizes) < 4 * rank:
            raise InputError(f"{file} lacks the header of a {rank}-D IDX array of unsigned bytes")
        shape = struct.unpack(f">{rank}I", sizes)
        check_size(file, size := math.prod(shape))
        # In pieces, so that memory follows the smaller of what is promised and what is there.
        data = bytearray()
        while len(data) <= size and (piece := stream.read(2**20)):
            data += piece
            check_expansion(file, len(data), file.stat().st_size)
        if len(data) != size:
            raise InputError(
                f"{file} is truncated or corrupt: its header promises {size} bytes "
                f"and it holds {len(data) if len(data) < size else 'more'}"
            )
        return np.frombuffer(data, np.uint8).reshape(shape)
