"""Damaged files either load or get one line that names them, and a false header costs no memory."""

import gzip
import io
import json
import random
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save

from fedjax_value.cli.inputs import samples
from fedjax_value.core.checks import InputError
from fedjax_value.data.sources import load_dataset
from fedjax_value.data.sources.weights import load_weights
from fedjax_value.data.tables.formats import read_table
from fedjax_value.reports import tables
from fedjax_value.training.storage import read_json

X = np.random.default_rng(0).integers(0, 256, (10, 4, 5), dtype=np.uint8)
Y = np.arange(10, dtype=np.uint8) % 2
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
IMAGE_TYPES = {"png": "PNG", "jpg": "JPEG", "bmp": "BMP", "gif": "GIF", "tif": "TIFF"}
HISTORY = b"round,client,value\n0,a,0.5\n0,b,0.25\n1,a,-1.0\n"


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def npz(save=np.savez, **arrays):
    return written(lambda file: save(file, **arrays))


def image(kind):
    return written(lambda file: Image.fromarray(X[0]).convert("RGB").save(file, kind))


def data_set(file):
    data = load_dataset(file.parents[2] if file.parent.name == "b" else file)
    return data.digest, data.class_names


def weights(file):
    return {key: array.tolist() for key, array in load_weights(file).items()}


def history(file):
    return tables.read(file, "round", "client", "value").to_csv()


DATA = {"x_train": X, "y_train": Y, "class_names": ["no", "yes"], "client_train": Y}
TABLE = "label,size,client\n" + "".join(f"{i % 2},{i / 4},{'xyz'[i % 3]}\n" for i in range(10))
FILES = {
    IMAGES: (idx(X), data_set),
    f"{IMAGES}.gz": (gzip.compress(idx(X), mtime=0), data_set),
    "data_batch_1.bin": (np.c_[Y, np.zeros((10, 3072), np.uint8)].tobytes(), data_set),
    "data.npz": (npz(**DATA), data_set),
    "packed.npz": (npz(np.savez_compressed, **DATA), data_set),
    "model.npz": (npz(w=np.arange(1000.0), b=Y), weights),
    "validation.npz": (npz(x=X, y=Y), lambda file: [a.tolist() for a in samples(file)]),
    "model.safetensors": (save({"w": np.ones((3, 2), "f4"), "b": Y}), weights),
    "data.csv": (TABLE.encode(), data_set),
    "sizes.csv": (
        b"client,samples\na,10\nb,200\n",
        lambda file: read_table(file, ["client", "samples"]).counts("samples").tolist(),
    ),
    "history.csv": (HISTORY, history),
    "run.json": (b'{"format_version": 1, "config": {"seed": 0}}', read_json),
    **{f"train/b/0.{end}": (image(kind), data_set) for end, kind in IMAGE_TYPES.items()},
}


@pytest.fixture
def read(tmp_path):
    """Read these bytes as that file of `FILES`, beside the sound files that it needs."""

    def read(name, data):
        files = {name: data}
        if name.startswith(IMAGES):
            files[LABELS] = idx(Y)
        elif "/" in name:
            files |= dict.fromkeys(["train/a/0.png", "test/a/0.png"], FILES["train/b/0.png"][0])
        for path, content in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_bytes(content)
        return FILES[name][1](tmp_path / name)

    return read


def damaged(data, rng):
    """Cut, or with a bit flipped or a few bytes replaced, mostly near an end, where headers are."""
    near = rng.randrange(min(len(data), 200))
    at = rng.choice([near, len(data) - 1 - near, rng.randrange(len(data))])
    flipped = bytes([data[at] ^ 1 << rng.randrange(8)])
    new = rng.choice([flipped] * 6 + [b"\xff\xff\xff\x7f", bytes(4), b'"', b"\n", b",", b"9"])
    return data[:at] if rng.random() < 0.2 else data[:at] + new + data[at + len(new) :]


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_random_damage(name, read, tmp_path):
    whole, rng, refused = FILES[name][0], random.Random(0), 0
    expected = read(name, whole)
    for _ in range(100):
        try:
            found = read(name, damaged(whole, rng))
        except InputError as error:
            (line,) = str(error).splitlines()
            assert str(tmp_path) in line and not isinstance(error.__cause__, MemoryError)
            refused += 1
        else:  # Only these have checksums.
            assert found == expected or not name.endswith((".npz", ".gz"))
    assert refused


def false_npz(shape, descr="|u1", claimed=None, method=zipfile.ZIP_STORED, body=bytes(8)):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    start = written(lambda file: np.lib.format.write_array_header_1_0(file, header))
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("w.npy", start + body)
        if claimed:
            archive.infolist()[0].file_size = len(start) + claimed
    return file.getvalue()


def false_png(side):
    png = image("PNG")
    header = b"IHDR" + struct.pack(">2I", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def false_safetensors(size):
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    return struct.pack("<Q", len(header)) + header.encode() + bytes(8)


FALSE = [
    (IMAGES, struct.pack(">4I", 0x803, 2**10, 2**10, 2**10), "it holds 0"),
    (f"{IMAGES}.gz", gzip.compress(idx(X)) + gzip.compress(bytes(2**20)) * 64, "holds more"),
    ("model.npz", false_npz((2**30,)), "holds 8 bytes"),
    ("model.npz", false_npz((4,)), "holds 8 bytes"),
    ("model.npz", false_npz((2**30,), claimed=2**30), "index is corrupt"),
    ("model.npz", false_npz((2**30,), claimed=2**30, method=zipfile.ZIP_DEFLATED), "is corrupt"),
    ("model.npz", false_npz((2**30,), "<U0", body=b""), "truncated or corrupt"),
    ("model.npz", false_npz((1,), "<U1", body=b"\xff" * 4), "not text"),
    ("model.npz", false_npz((1,), ()), "cannot read"),
    ("model.safetensors", false_safetensors(2**30), "cannot read"),
    ("train/b/0.png", false_png(9000), "claims 9000x9000 pixels"),
    ("history.csv", HISTORY[:-2], "is truncated"),
    ("history.csv", HISTORY + b"1,a,2\n", "two rows for the same round and client"),
    ("history.csv", HISTORY.replace(b"0.5", b"0,5"), "cannot read"),
    ("run.json", b"[" * 10**5, "cannot read"),
]


@pytest.mark.parametrize("name, data, cause", FALSE, ids=[name for name, *_ in FALSE])
def test_a_false_file_is_refused_before_memory_is_spent(name, data, cause, read):
    read(name, FILES[name][0])  # Imports are not counted.
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            read(name, data)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rows, cause", [("", "no rows"), ("0,x\n", "no column test_accuracy")])
def test_damaged_rounds(rows, cause, tmp_path):
    (tmp_path / "rounds.csv").write_text(f"round,test_accuracy\n{rows}")
    with pytest.raises(InputError, match=cause):
        tables.read(tmp_path / "rounds.csv", "round")
