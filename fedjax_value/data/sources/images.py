"""Encoded images, from class folders or from records, decoded into one array."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedjax_value.core.checks import InputError, ValuationWarning
from fedjax_value.data.dataset import TEST_SPLITS, Dataset, annotate, split_note
from fedjax_value.data.reading import check_expansion, check_size, reading, visible

# Files or encoded images, and their labels.
EncodedSplit = tuple[Sequence[Path | bytes], Sequence[str] | Sequence[int]]

RESIZED = 64
# The mean grey level from which a picture would vanish on white.
_WHITE = 230

# A large image that packs tighter than any PNG can has a false header, or is a blank fax page.
_LARGE, _PIXELS_PER_BYTE = 2**24, 8 * 1032
_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm"}


def dataset_from_images(
    name: str,
    train: EncodedSplit,
    test: EncodedSplit | None,
    class_names: Sequence[str] | None = None,
    owners: Sequence[str] | None = None,
    origins: dict[str, np.ndarray] | None = None,
) -> Dataset:
    """Decode both splits alike: grey if every image is grey, and resized if their sizes differ."""
    sources = [*train[0], *(test[0] if test else [])]
    sizes, modes, pixel_count = set(), set(), 0
    for source in sources:  # headers only
        with _open(source, name) as image:
            sizes.add(image.size)
            modes.add(image.mode)
            pixel_count += image.width * image.height
    resize = len(sizes) != 1
    width, height = (RESIZED, RESIZED) if resize else sizes.pop()
    mode, channels = ("L", 1) if modes <= {"1", "L", "LA"} else ("RGB", 3)
    check_size(name, len(sources) * height * width * channels)
    packed = sum(s.stat().st_size if isinstance(s, Path) else len(s) for s in sources)
    check_expansion(name, pixel_count * channels, packed)

    x = np.empty((len(sources), height, width, channels), np.uint8)
    for row, source in zip(x, sources, strict=True):
        with _open(source, name) as image:
            pixels = _opaque(image).convert(mode)
        pixels = ImageOps.fit(pixels, (width, height)) if resize else pixels
        row[:] = np.asarray(pixels).reshape(row.shape)
    count = len(train[0])
    return Dataset.from_arrays(
        annotate(name, f"cropped and resized to {RESIZED}x{RESIZED}" if resize else ""),
        (x[:count], train[1]),
        (x[count:], test[1]) if test else None,
        class_names=class_names,
        owners=owners,
        origins=origins,
    )


def _opaque(image: Image.Image) -> Image.Image:
    """What is transparent becomes white, or black if what can be seen is itself white."""
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    grey, alpha = np.moveaxis(np.asarray(image.convert("LA"), float), -1, 0)
    if not alpha.any():  # The channel is unused.
        return image
    ground = "black" if (grey * alpha).sum() > _WHITE * alpha.sum() else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image)


@contextlib.contextmanager
def _open(source: Path | bytes, name: str) -> Iterator[Image.Image]:
    where = source if isinstance(source, Path) else f"an image of {name}"
    # Each of Pillow's decoders has its own errors. Its warnings are of metadata, which is not used.
    with reading(where, Exception), warnings.catch_warnings(action="ignore"):
        # From memory, since reading a file allocates whatever length a chunk claims.
        data = source.read_bytes() if isinstance(source, Path) else source
        try:
            image = Image.open(io.BytesIO(data))
        except UnidentifiedImageError:
            raise InputError(f"cannot read {where}: it is damaged, or is no image") from None
        most = max(_LARGE, len(data) * _PIXELS_PER_BYTE)
        if image.width * image.height > most and image.mode != "1":
            raise InputError(
                f"{where} is truncated or corrupt: it claims {image.width}x{image.height} pixels "
                f"in {len(data)} bytes"
            )
        if image.mode.startswith(("I", "F")):
            raise InputError(f"{where} has more than 8 bits a pixel: save the data set as .npz")
        yield image


def has_class_folders(folder: Path) -> bool:
    """Whether `folder` holds `train/`, or else class folders or clients' folders of those."""
    subfolders = _subfolders(folder)
    return any(sub.name.lower() == "train" for sub in subfolders) or bool(_files(subfolders))


def load_folders(folder: Path, name: str) -> Dataset:
    """Load `{train,test}/CLASS/IMAGE`, or `CLASS/IMAGE` with a share held out.

    For a natural split, the training images are a level deeper: `CLIENT/CLASS/IMAGE`.
    """
    splits = {sub.name.lower(): sub for sub in _subfolders(folder)}
    root = splits.get("train", folder)
    split = next((s for s in TEST_SPLITS if s in splits and _files(_subfolders(splits[s]))), None)
    # Beside clients' folders, test/ holds class folders, and is no client.
    groups = [sub for sub in _subfolders(root) if sub != splits.get(split or "")]
    if not (files := _files(groups)):
        raise InputError(f"{root} has no class folders with images in them")
    owners = None if files[0].parent in groups else [file.parts[-3] for file in files]
    used = {root / file.relative_to(root).parts[0] for file in files}
    if unused := [group.name for group in groups if group not in used]:
        depth = "CLIENT/CLASS/IMAGE" if owners else "CLASS/IMAGE"
        message = f"{root}: left out, for having no images as {depth}: {', '.join(unused)}"
        warnings.warn(message, ValuationWarning, stacklevel=2)
    test = _labelled(_files(_subfolders(splits[split]))) if split else None
    noted = annotate(name, split_note(split))
    origins = {"id": np.array([file.relative_to(folder).as_posix() for file in files], object)}
    return dataset_from_images(noted, _labelled(files), test, owners=owners, origins=origins)


def _files(subfolders: list[Path]) -> list[Path]:
    """The images in these folders, or if there are none, in their subfolders."""
    return [file for sub in subfolders for file in _images(sub)] or [
        file for client in subfolders for sub in _subfolders(client) for file in _images(sub)
    ]


def _labelled(files: list[Path]) -> tuple[list[Path], list[str]]:
    return files, [file.parent.name for file in files]


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def _images(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.suffix.lower() in _SUFFIXES]
