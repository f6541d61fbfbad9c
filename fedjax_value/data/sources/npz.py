"""NumPy archives in the Keras layout. Nothing is ever unpickled."""

import contextlib
import lzma
import math
import sys
import tokenize
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from fedjax_value.core.checks import InputError
from fedjax_value.data.sources.dataset import Dataset, Split
from fedjax_value.data.sources.files import (
    TEST_SPLITS,
    annotate,
    check_expansion,
    check_size,
    reading,
    split_note,
)

_OWNER_KEYS = ("client_train", "clients_train", "client", "clients", "client_id", "client_ids")
# How many bytes one byte of an archive can unpack to.
_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
# What zipfile raises for an unknown method or a password, and NumPy for a garbled header.
_DAMAGE = (RuntimeError, lzma.LZMAError, tokenize.TokenError, SyntaxError, LookupError, TypeError)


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
