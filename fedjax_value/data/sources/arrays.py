"""Files of plain arrays: NumPy archives, IDX and CIFAR's batches. Nothing is ever unpickled."""

import contextlib
import gzip
import lzma
import math
import re
import struct
import sys
import tokenize
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from fedjax_value.core.checks import InputError
from fedjax_value.data.dataset import TEST_SPLITS, Dataset, Split, annotate, split_note
from fedjax_value.data.reading import check_expansion, check_size, reading, visible

_OWNER_KEYS = ("client_train", "clients_train", "client", "clients", "client_id", "client_ids")
# How many bytes one byte of an archive can unpack to.
_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
# What zipfile raises for an unknown method or a password, and NumPy for a garbled header.
_DAMAGE = (RuntimeError, lzma.LZMAError, tokenize.TokenError, SyntaxError, LookupError, TypeError)
IDX_NAME = re.compile(
    r"(?P<prefix>.*)(?P<split>train|t10k|test)-(?P<part>images|labels)[-.]idx\d-ubyte(\.gz)?",
    re.IGNORECASE,
)
CIFAR_NAME = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin")
PICKLED_CIFAR_NAME = re.compile(r"data_batch_\d+|test_batch|batches\.meta|meta")

_PIXELS = 3 * 32 * 32


def load_npz(path: Path, name: str) -> Dataset:
    """Load `x_train` and `y_train`, and any `x_test`, `y_test`, `class_names` and client ids."""
    with _open(path) as archive:
        members = {m.filename.lower().removesuffix(".npy"): m for m in archive.infolist()}

        def read(key: str) -> np.ndarray:
            if key not in members:
                raise InputError(f"{path} has no array {key}; it holds {list(members)}")
            return _read_array(archive, members[key], f"{key} in {path}")

        def split(which: str) -> Split:
            return read(f"x_{which}"), read(f"y_{which}")

        test = next((s for s in TEST_SPLITS if {f"x_{s}", f"y_{s}"} & members.keys()), None)
        names = list(read("class_names").astype(str).flat) if "class_names" in members else None
        owners = next((read(key) for key in _OWNER_KEYS if key in members), None)
        return Dataset.from_arrays(
            annotate(name, split_note(test)),
            split("train"),
            split(test) if test else None,
            class_names=names,
            owners=owners,
        )


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Every array in the archive, by name."""
    with _open(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        check_size(path, sum(member.file_size for member in members.values()))
        return {key: _read_array(archive, m, f"{key} in {path}") for key, m in members.items()}


@contextlib.contextmanager
def _open(path: Path) -> Iterator[zipfile.ZipFile]:
    """An archive with a sound index. The index has no checksum, and damage can hide an array."""
    with reading(path, OverflowError, *_DAMAGE), zipfile.ZipFile(path) as archive:
        length = path.stat().st_size
        for member in archive.infolist():
            most = member.compress_size * _EXPANSION.get(member.compress_type, math.inf)
            swallowed = b"PK\x01\x02" in member.comment  # The start of the next entry.
            if member.compress_size > length or member.file_size > most or swallowed:
                raise InputError(f"cannot read {path}: its index is corrupt at {member.filename}")
            archive.open(member).close()  # Which compares the name with its second copy.
        check_expansion(path, sum(member.file_size for member in archive.infolist()), length)
        yield archive


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, where: str) -> np.ndarray:
    """Read one array, having checked its header: NumPy allocates whatever a header claims."""
    with archive.open(member) as stream:
        old = npy.read_magic(stream) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
        if dtype.hasobject:
            raise InputError(f"{where} holds pickled objects: save it as numbers or strings")
        size = math.prod(shape) * dtype.itemsize
        check_size(where, size)
        # Exactly, because the checksum is verified only once the last byte is read.
        if size != (held := member.file_size - stream.tell()) or not dtype.itemsize:
            raise InputError(
                f"{where} is truncated or corrupt: its header promises {dtype} of shape {shape}, "
                f"and it holds {held} bytes"
            )
        stream.seek(0)
        array = npy.read_array(stream, allow_pickle=False)
    if dtype.kind == "U" and (array.ravel().view(f"{dtype.byteorder}u4") > sys.maxunicode).any():
        raise InputError(f"{where} is corrupt: its strings are not text")
    return array


def load_idx(path: Path, name: str) -> Dataset:
    """Load the IDX files in a folder, or those that belong with the file at `path`."""
    folder = path if path.is_dir() else path.parent
    sets: dict[str, dict[tuple[bool, str], Path]] = {}
    for file in visible(folder):  # so a plain file comes before its gzipped copy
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
