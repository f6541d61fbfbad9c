"""Folders of images, one folder to a class."""

from pathlib import Path

from fedjax_value.core.checks import InputError
from fedjax_value.data.sources.dataset import Dataset
from fedjax_value.data.sources.files import TEST_SPLITS, annotate, split_note

_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm"}


def has_class_folders(folder: Path) -> bool:
    """Whether `folder` holds `train/`, or else class folders with images in them."""
    return any(sub.name.lower() == "train" or _images(sub) for sub in _subfolders(folder))


def load_folders(folder: Path, name: str) -> Dataset:
    """Load `{train,test}/CLASS/IMAGE`, or `CLASS/IMAGE` with a share held out."""
    from fedjax_value.data.sources.images import dataset_from_images  # imports Pillow

    splits = {sub.name.lower(): sub for sub in _subfolders(folder)}
    train = _labelled(splits.get("train", folder))
    if not train[0]:
        raise InputError(f"{splits['train']} has no class folders with images in them")
    for split in TEST_SPLITS:
        if split in splits and (test := _labelled(splits[split]))[0]:
            return dataset_from_images(annotate(name, split_note(split)), train, test)
    return dataset_from_images(name, train, None)


def _labelled(folder: Path) -> tuple[list[Path], list[str]]:
    files = [file for sub in _subfolders(folder) for file in _images(sub)]
    return files, [file.parent.name for file in files]


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_dir()]


def _images(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.suffix.lower() in _SUFFIXES]


def _visible(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(paths, key=lambda path: path.name)
