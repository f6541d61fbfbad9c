import gzip
import struct

import numpy as np
import pytest

from fedjax_value.data import reading
from fedjax_value.data.sources import load_dataset

FILES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}


def write(folder, arrays, rename=str):
    for key, array in arrays.items():
        data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        file = folder / rename(FILES[key])
        file.write_bytes(gzip.compress(data) if file.suffix.lower() == ".gz" else data)


@pytest.mark.parametrize(
    "rename",
    [str, "{}.gz".format, lambda n: n.replace("-idx", ".idx"), lambda n: f"{n}.gz".upper()],
)
def test_a_folder_or_any_of_its_files_loads(rename, arrays, tmp_path):
    write(tmp_path, arrays, rename)
    for source in (tmp_path, *tmp_path.iterdir()):
        data = load_dataset(source)
        assert data.name == str(source)
        for key, array in arrays.items():
            np.testing.assert_array_equal(getattr(data, key).squeeze(), array)


def test_a_file_chooses_among_sets(arrays, tmp_path, refusal):
    write(tmp_path, arrays, "digits-{}".format)
    write(tmp_path, arrays | {"y_test": 1 - arrays["y_test"]}, "letters-{}".format)
    assert "2 sets of IDX files" in refusal(tmp_path)
    assert load_dataset(tmp_path / f"letters-{FILES['x_train']}").y_test.tolist() == [0, 0, 1, 0]


def test_missing_files(arrays, tmp_path, refusal):
    write(tmp_path, arrays)
    (tmp_path / FILES["y_test"]).unlink()
    assert f"lacks the IDX file {FILES['y_test']}" in refusal(tmp_path)
    (tmp_path / FILES["x_test"]).unlink()
    np.testing.assert_array_equal(load_dataset(tmp_path).x_test[..., 0], arrays["x_train"][8:])


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("keep", [0, 3, 12, 100, -1])
def test_a_truncated_file_is_named(suffix, keep, arrays, tmp_path, refusal):
    write(tmp_path, arrays, lambda name: name + suffix)
    file = tmp_path / (FILES["x_train"] + suffix)
    file.write_bytes(file.read_bytes()[:keep])
    assert str(file) in refusal(tmp_path)


def test_a_file_that_expands_is_refused_as_it_is_unpacked(arrays, tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(reading, "SMALL_BYTES", 2**20)
    arrays["x_train"] = np.zeros((2**17, 6, 5), np.uint8)
    arrays["y_train"] = np.resize(arrays["y_train"], 2**17)
    write(tmp_path, arrays, "{}.gz".format)
    assert f"{FILES['x_train']}.gz expands" in refusal(tmp_path)
    write(tmp_path, arrays)
    assert len(load_dataset(tmp_path).x_train) == 2**17


def test_a_huge_header_is_refused(arrays, tmp_path, refusal):
    write(tmp_path, arrays)
    (tmp_path / FILES["x_test"]).write_bytes(struct.pack(">4I", 0x803, *[2**32 - 1] * 3))
    assert "over the limit of 8 GiB" in refusal(tmp_path)
