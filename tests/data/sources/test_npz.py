import zipfile

import numpy as np
import pytest

from fedjax_value.data.sources import load_dataset


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.npz"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("case", [str.lower, str.capitalize])
def test_the_keras_layout_loads(save, case, arrays, file):
    save(file, **{case(key): array for key, array in arrays.items()})
    data = load_dataset(str(file))
    assert (data.name, data.x_train.dtype) == (str(file), np.uint8)
    for key, array in arrays.items():
        np.testing.assert_array_equal(getattr(data, key).squeeze(), array)


def test_stand_ins_for_the_test_split(arrays, file):
    x, y = arrays.pop("x_test"), arrays.pop("y_test")
    np.savez(file, **arrays, x_val=x, y_val=y, class_names=["no", "yes"])
    data = load_dataset(file)
    assert data.name == f"{file}, tested on its val split"
    assert (data.y_test.tolist(), data.class_names) == (y.tolist(), ("no", "yes"))
    np.savez(file, **arrays)
    assert "held out" in load_dataset(file).name


def test_a_missing_array_is_named(arrays, file, refusal):
    del arrays["y_test"]
    np.savez(file, **arrays)
    assert refusal(file) == f"{file} has no array y_test; it holds {list(arrays)}"


def test_pickles_are_refused(arrays, file, refusal):
    np.savez(file, **arrays | {"y_train": arrays["y_train"].astype(object)})
    assert f"y_train in {file} holds pickled objects" in refusal(file)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_named(save, arrays, file, refusal):
    save(file, **arrays)
    whole = file.read_bytes()
    for damaged in (b"", whole[:-30], whole[:200] + bytes(20) + whole[220:]):
        file.write_bytes(damaged)
        assert f"cannot read {file}" in refusal(file)


@pytest.mark.parametrize(("rows", "cause"), [(10**12, "over the limit"), (10**6, "is truncated")])
def test_a_false_header_is_refused(rows, cause, file, refusal):
    header = {"descr": "|u1", "fortran_order": False, "shape": (rows, 28, 28)}
    with zipfile.ZipFile(file, "w") as archive, archive.open("x_train.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    assert cause in refusal(file)
