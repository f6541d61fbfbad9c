"""Image classification sets from tensorflow-datasets. Reading one needs no TensorFlow."""

import contextlib
import difflib
import functools
import importlib.util
import io
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core import naming, read_only_builder
from tensorflow_datasets.core.registered import DatasetNotFoundError
from tensorflow_datasets.proto import tf_example_pb2

from fedjax_value.core.checks import InputError
from fedjax_value.data.dataset import TEST_SPLITS, Dataset, annotate, split_note
from fedjax_value.data.reading import check_size, first_line
from fedjax_value.data.sources.images import dataset_from_images
from fedjax_value.data.sources.tfds_process import prepare, prepare_in_subprocess


def load_tfds_name(name: str) -> Dataset:
    """Load `name[/config][:version]` from `TFDS_DATA_DIR`, preparing it there if need be."""
    data_dir = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    with _quietly(f"cannot load {name} from {data_dir}"):
        try:
            builder = read_only_builder.builder_from_files(name, data_dir=data_dir)
        except DatasetNotFoundError:
            builder = _prepare(name, data_dir)
    return load_tfds_folder(Path(builder.data_dir))


def load_tfds_folder(folder: Path) -> Dataset:
    """Load a prepared version folder: the one that holds `dataset_info.json`."""
    with _quietly(f"cannot read {folder}"):
        builder = tfds.builder_from_directory(folder)
        info: Any = builder.info
        name = f"{info.full_name.rpartition('/')[0]} (tensorflow-datasets {info.version})"
        image, label = _feature_keys(info)
        if "train" not in info.splits:
            raise InputError(f"{name} has no train split, only {list(info.splits)}")
        # Other splits, such as an unlabelled one, are never read.
        tests = [split for split in TEST_SPLITS if split in info.splits]
        check_size(name, sum(info.splits[split].num_bytes for split in ("train", *tests)))
        class_names = info.features[label].names
        train = _read_split(builder, "train", image, label)
        for split in tests:
            test = _read_split(builder, split, image, label)
            if max(test[1], default=-1) >= 0:  # TFDS gives a withheld label as -1
                name = annotate(name, split_note(split))
                return dataset_from_images(name, train, test, class_names)
        return dataset_from_images(name, train, None, class_names)


@contextlib.contextmanager
def _quietly(failure: str) -> Iterator[None]:
    """Hold back TFDS's logs and banners, and cut whatever it raises to one line."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    except InputError:
        raise
    except Exception as error:  # TFDS's errors share no base class, and builders raise their own
        raise InputError(f"{failure}: {first_line(error)}") from error
    finally:
        logging.disable(level)


def _has_tensorflow() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def _has_array_record() -> bool:
    return importlib.util.find_spec("array_record") is not None


def _prepare(name: str, data_dir: Path) -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    needs_tensorflow = InputError(
        f"{name} is not prepared in {data_dir}, and preparing it needs TensorFlow: "
        'run pip install ".[tensorflow]" in the checkout, or pass a path to the data'
    )
    dataset, options = naming.parse_builder_name_kwargs(name)
    try:
        builder_class: Any = tfds.builder_cls(str(dataset))
        configs = list(builder_class.builder_configs)
        if "config" in options and options["config"] not in configs:
            raise InputError(f"{dataset} has no config {options['config']}, only {configs}")
        # TFDS installs array_record on Linux only.
        form = "array_record" if _has_array_record() else "tfrecord"
        make = functools.partial(builder_class, data_dir=data_dir, file_format=form, **options)
        builder = make()
    except DatasetNotFoundError:
        raise InputError(_unknown(name)) from None
    except ImportError:  # some builders need TensorFlow even to describe their features
        if _has_tensorflow():
            raise
        raise needs_tensorflow from None
    _feature_keys(builder.info)
    if not _has_tensorflow():
        raise needs_tensorflow
    with _quietly(f"could not download and prepare {name} (a path to the data works too)"):
        if builder_class.__module__ == "__main__":  # which no other process can import
            prepare(make)
        else:
            prepare_in_subprocess(make)
    return builder


def _unknown(name: str) -> str:
    if "/" in name:
        return f"no such file or folder: {name} (nor is it a tensorflow-datasets name)"
    close = difflib.get_close_matches(name, tfds.list_builders(with_community_datasets=False), 1)
    hint = f"; did you mean {close[0]}?" if close else ""
    return f"unknown data set {name}: neither a tensorflow-datasets name nor a file or folder{hint}"


def _feature_keys(info: Any) -> tuple[str, str]:
    """The names of the image and of its class: the supervised pair, or else the only such pair."""
    features = dict(info.features) if isinstance(info.features, tfds.features.FeaturesDict) else {}
    images = [
        key
        for key, feature in features.items()
        if isinstance(feature, tfds.features.Image) and feature.np_dtype == np.uint8
    ]
    labels = [key for key in features if isinstance(features[key], tfds.features.ClassLabel)]
    for pair in (info.supervised_keys or (), ("image", "label")):
        if len(pair) >= 2 and pair[0] in images and pair[1] in labels:
            return pair[0], pair[1]
    if len(images) == len(labels) == 1:
        return images[0], labels[0]
    raise InputError(
        f"{info.name} is not an image classification set: its features are {list(features)}"
    )


def _read_split(builder: Any, split: str, image: str, label: str) -> tuple[list[bytes], list[int]]:
    """The split's images, still encoded, and its labels."""
    info = builder.info.splits[split]
    if builder.info.file_format == tfds.core.FileFormat.TFRECORD:
        records = [record for file in info.filepaths for record in _tfrecords(Path(file))]
    else:
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        records = list(builder.as_data_source(split, deserialize_method=raw))
    if len(records) != info.num_examples:
        raise InputError(
            f"{builder.data_dir} is truncated: its {split} split holds {len(records)} "
            f"of {info.num_examples} samples"
        )
    parse = tf_example_pb2.Example.FromString  # pyright: ignore[reportAttributeAccessIssue]
    examples = [parse(record).features.feature for record in records]
    return (
        [example[image].bytes_list.value[0] for example in examples],
        [example[label].int64_list.value[0] for example in examples],
    )


def _tfrecords(file: Path) -> Iterator[bytes]:
    """TFDS reads this format only through TensorFlow. A record is: length, CRC, data, CRC."""
    data, start = file.read_bytes(), 0
    while start < len(data):
        end = start + 12 + int.from_bytes(data[start : start + 8], "little")
        if end + 4 > len(data):
            raise InputError(f"{file} is truncated or corrupt: a record runs past its end")
        yield data[start + 12 : end]
        start = end + 4
