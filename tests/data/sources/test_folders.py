import numpy as np
import pytest
from PIL import Image

from fedjax_value.data import reading
from fedjax_value.data.sources import load_dataset


def save(file, colour, mode="L", size=(5, 6)):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(file)


@pytest.fixture
def pets(tmp_path):
    save(tmp_path / "train/dog/a.png", 30)
    save(tmp_path / "train/cat/b.PNG", 20)
    save(tmp_path / "train/cat/a.png", 10)
    save(tmp_path / "test/dog/a.jpg", 128)
    return tmp_path


def test_class_folders_load_in_sorted_order_without_litter(pets):
    for litter in ("Thumbs.db", "train/.DS_Store", "train/cat/._a.png", "train/cat/Thumbs.db"):
        (pets / litter).write_text("litter")
    save(pets / "train/.ipynb_checkpoints/a.png", 0)
    data = load_dataset(pets)
    assert (data.name, data.class_names) == (str(pets), ("cat", "dog"))
    assert (data.x_train.shape, data.x_train[:, 0, 0, 0].tolist()) == ((3, 6, 5, 1), [10, 20, 30])
    assert (data.y_train.tolist(), data.y_test.tolist()) == ([0, 0, 1], [1])
    assert (data.x_test == 128).all()


def test_one_colour_image_makes_all_rgb(pets):
    save(pets / "test/dog/b.png", (1, 2, 3, 0), "RGBA")
    palette = Image.new("P", (5, 6), 1)
    palette.putpalette([0, 0, 0, 7, 8, 9])
    palette.save(pets / "test/dog/c.png", transparency=bytes([10, 255]))
    data = load_dataset(pets)
    assert data.x_train[0, 0, 0].tolist() == [10, 10, 10]
    assert data.x_test[1:, 0, 0].tolist() == [[1, 2, 3], [7, 8, 9]]


def test_differing_sizes_are_cropped_and_resized(pets):
    wide = np.zeros((64, 192), np.uint8)
    wide[:, 48:144] = 200
    Image.fromarray(wide).save(pets / "test/dog/b.png")
    data = load_dataset(pets)
    assert data.name == f"{pets}, cropped and resized to 64x64"
    assert data.x_train.shape == (3, 64, 64, 1)
    assert (data.x_test[1] == 200).all()


def test_val_stands_in_for_an_unlabelled_test_folder(pets):
    (pets / "test").rename(pets / "Val")
    save(pets / "test/a.png", 0)
    data = load_dataset(pets)
    assert (data.name, data.y_test.tolist()) == (f"{pets}, tested on its val split", [1])


def test_bare_class_folders_get_a_held_out_share(tmp_path):
    for i in range(10):
        save(tmp_path / f"{i % 2}/{i}.png", i)
    data = load_dataset(tmp_path)
    assert data.x_test[:, 0, 0, 0].tolist() == [8, 9]
    assert "held out" in data.name


def test_a_test_class_absent_from_training(pets, refusal):
    save(pets / "test/emu/a.png", 0)
    assert "test label emu is absent" in refusal(pets)


def test_train_without_class_folders(tmp_path, refusal):
    save(tmp_path / "train/cat.1.png", 0)
    assert "train has no class folders" in refusal(tmp_path)


@pytest.mark.parametrize("keep", [0, 20, 45])
def test_a_truncated_image_is_named(keep, pets, refusal):
    file = pets / "train/dog/a.png"
    file.write_bytes(file.read_bytes()[:keep])
    assert f"cannot read {file}" in refusal(pets)


def test_deep_pixels_are_not_clipped(pets, refusal):
    save(pets / "train/dog/deep.png", 40000, "I;16")
    assert "deep.png has more than 8 bits" in refusal(pets)


def test_images_that_expand_are_refused_before_they_are_decoded(pets, refusal, monkeypatch):
    save(file := pets / "train/dog/blank.png", 0, "1", (4000, 4000))
    for number in range(20):  # 320 million pixels, in 50 kB.
        file.with_stem(f"copy {number}").write_bytes(file.read_bytes())
    monkeypatch.setattr(Image.Image, "convert", None)
    assert "expands" in refusal(pets)


def test_the_size_limit(pets, refusal, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 4 * 6 * 5 - 1)
    assert "over the limit" in refusal(pets)


@pytest.mark.parametrize("ink", [0, 255])
def test_ink_on_a_transparent_ground_is_seen(pets, ink):
    pixels = np.full((6, 5, 4), ink, np.uint8)
    pixels[..., 3], pixels[2, :, 3] = 0, 255
    Image.fromarray(pixels).save(pets / "train/cat/a.png")
    assert load_dataset(pets).x_train[0, :, 0, 0].tolist() == [
        ink if row == 2 else 255 - ink for row in range(6)
    ]
