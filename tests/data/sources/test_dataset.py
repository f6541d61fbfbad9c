import numpy as np
import pytest

from fedjax_value.core.checks import InputError
from fedjax_value.data.sources import Dataset

X = np.arange(24, dtype=np.uint8).reshape(4, 3, 2)
Y = np.array([0, 1, 0, 1])


def make(x=X, y=Y, **options):
    return Dataset.from_arrays("mine", (x, y), (x, y), **options)


@pytest.mark.parametrize(
    ("labels", "numbers", "names"),
    [
        ([100, 3, 7, 3], [2, 0, 1, 0], ("3", "7", "100")),
        ([[1], [0], [1], [0]], [1, 0, 1, 0], ("0", "1")),
        ([2.0, 1.0, 1.0, 2.0], [1, 0, 0, 1], ("1", "2")),
        ([True, False, True, True], [1, 0, 1, 1], ("0", "1")),
        (["dog", "cat", "cat", "dog"], [1, 0, 0, 1], ("cat", "dog")),
        ([b"dog", b"cat", b"cat", b"dog"], [1, 0, 0, 1], ("cat", "dog")),
    ],
)
def test_labels_are_numbered_from_zero(labels, numbers, names):
    data = make(y=labels)
    assert data.y_train.tolist() == data.y_test.tolist() == numbers
    assert data.y_train.dtype == data.y_test.dtype == np.int32
    assert (data.class_names, data.num_classes) == (names, len(names))


def test_named_classes_keep_their_numbers():
    data = make(y=[0, 2, 0, 2], class_names=["a", "b", "c"])
    assert (data.y_train.tolist(), data.num_classes) == ([0, 2, 0, 2], 3)


@pytest.mark.parametrize(
    ("train", "test", "cause"),
    [
        ((X, Y[:3]), (X, Y), "training split has 4 samples but 3 labels"),
        ((X, Y), (X[:0], Y[:0]), "test split is empty"),
        ((X, np.eye(2)[Y]), (X, Y), "one-hot"),
        ((X, Y - 1), (X, Y), "negative label -1"),
        ((X, Y / 2), (X, Y), "0.5, which is not a whole number"),
        ((X, [0, 1, np.nan, 1]), (X, Y), "nan, which is not a whole number"),
        ((X, Y * 1j), (X, Y), "labels of type complex"),
        ((X, Y), (X, Y + 1), "test label 2 is absent"),
        ((X, Y), (X, Y.astype(str)), "strings"),
        ((X, Y * 0), (X, Y * 0), "every training sample has the label 0"),
        ((X, Y), (X[:, :2], Y), r"\(3, 2, 1\), but test samples are uint8 of shape \(2, 2, 1\)"),
        ((X, Y), (X / 255, Y), "but test samples are float32"),
        ((np.where(X == 13, np.nan, X), Y), (X, Y), "NaN or infinite value in sample 2"),
        ((X * 1e300, Y), (X, Y), "NaN or infinite value in sample 0"),
        ((X.astype(str), Y), (X, Y), "not real numbers"),
        ((Y, Y), (Y, Y), r"has shape \(4,\)"),
        ((X, Y), None, "no test split, and too few samples"),
    ],
)
def test_bad_arrays_are_refused(train, test, cause):
    with pytest.raises(InputError, match=f"^mine.*{cause}"):
        Dataset.from_arrays("mine", train, test)


def test_a_label_beyond_the_named_classes_is_refused():
    with pytest.raises(InputError, match="label 2 is out of range for 2 classes"):
        make(y=Y * 2, class_names=["a", "b"])


@pytest.mark.parametrize(
    ("given", "stored"),
    [((7,), (7,)), ((6, 5), (6, 5, 1)), ((6, 5, 3), (6, 5, 3)), ((3, 6, 3), (3, 6, 3))],
)
def test_shapes(given, stored):
    assert make(np.zeros((4, *given))).x_train.shape == (4, *stored)


def test_channels_first_is_transposed():
    x = np.random.default_rng(0).integers(0, 256, (4, 6, 5, 3), dtype=np.uint8)
    np.testing.assert_array_equal(make(np.moveaxis(x, 3, 1)).x_train, x)


def test_without_a_test_split_a_fifth_of_each_class_is_held_out():
    y = np.array([0] * 5 + [1, 0] * 5 + [2])
    data = Dataset.from_arrays("mine", (np.arange(16)[:, None], y))
    assert data.x_test.ravel().tolist() == [4, 13, 14]
    assert data.y_test.tolist() == [0, 1, 0]
    assert sorted([*data.x_train.ravel(), 4, 13, 14]) == list(range(16))
    assert "held out" in data.name


@pytest.mark.parametrize(
    ("pixels", "scaled"),
    [
        (np.uint8([0, 51, 255]), [-1, -0.6, 1]),
        ([0, 51, 255], [-1, -0.6, 1]),
        ([0.0, 0.2, 1.0], [-1, -0.6, 1]),
        ([-2.0, 0.2, 3.0], [-2, 0.2, 3]),
        ([0.0, 0.2, 300.0], [0, 0.2, 300]),
    ],
)
def test_scale(pixels, scaled):
    data = make(np.tile(pixels, (4, 1, 1)))
    assert data.scale(data.x_test).dtype == np.float32
    # The rule comes from the training split, so a part is scaled as the whole is.
    for column, expected in enumerate(scaled):
        np.testing.assert_allclose(data.scale(data.x_test[:, :, column]), expected, atol=1e-6)


def test_scale_leaves_flat_features_alone():
    data = make(X.reshape(4, 6) / 4)
    np.testing.assert_array_equal(data.scale(data.x_train), X.reshape(4, 6) / 4)


def test_digest_follows_values_and_shapes():
    assert make().digest == make(np.asfortranarray(X), Y.astype(np.uint8)).digest
    others = [make(), make(X + 1), make(y=1 - Y), make(X.reshape(4, 2, 3))]
    assert len({data.digest for data in others}) == 4
