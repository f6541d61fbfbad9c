import numpy as np
import pytest

from fedjax_value.data.sources import load_dataset

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), dtype=np.uint8)


def record(image, *labels):
    return bytes(labels) + b"".join(image[..., channel].tobytes() for channel in range(3))


@pytest.fixture
def cifar10(tmp_path):
    for i in range(5):
        (tmp_path / f"data_batch_{i + 1}.bin").write_bytes(record(IMAGES[i], 9 - i))
    (tmp_path / "test_batch.bin").write_bytes(record(IMAGES[5], 7))
    (tmp_path / "batches.meta.txt").write_text("\n".join("abcdefghij") + "\n\n")
    return tmp_path


def test_cifar10(cifar10):
    data = load_dataset(cifar10)
    np.testing.assert_array_equal(np.concatenate([data.x_train, data.x_test]), IMAGES)
    assert (data.y_train.tolist(), data.y_test.tolist()) == ([9, 8, 7, 6, 5], [7])
    assert (data.name, data.class_names) == (str(cifar10), tuple("abcdefghij"))
    assert load_dataset(cifar10 / "test_batch.bin").digest == data.digest


def test_cifar100_has_its_fine_labels(tmp_path):
    (tmp_path / "train.bin").write_bytes(record(IMAGES[0], 19, 99) + record(IMAGES[1], 2, 40))
    (tmp_path / "test.bin").write_bytes(record(IMAGES[2], 2, 40))
    data = load_dataset(tmp_path)
    np.testing.assert_array_equal(data.x_train, IMAGES[:2])
    assert (data.y_train.tolist(), data.num_classes) == ([99, 40], 100)


def test_a_missing_batch_shows_in_the_name(cifar10):
    (cifar10 / "data_batch_1.bin").unlink()
    assert load_dataset(cifar10).name == f"{cifar10}, 4 of the 5 training batches"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "data_batch_2.bin is truncated"),
        (record(IMAGES[0], 1)[:-1], "data_batch_2.bin is truncated"),
        (record(IMAGES[0], 10), "label 10 is out of range for 10 classes"),
    ],
    ids=["empty", "short", "label"],
)
def test_a_damaged_batch(content, cause, cifar10, refusal):
    (cifar10 / "data_batch_2.bin").write_bytes(content)
    assert cause in refusal(cifar10)


@pytest.mark.parametrize("files", [("data_batch_1", "test_batch"), ("train", "test", "meta")])
def test_the_pickled_version_is_refused(files, tmp_path, refusal):
    for file in files:
        (tmp_path / file).touch()
    assert "use the binary version" in refusal(tmp_path)
