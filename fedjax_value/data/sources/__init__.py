"""Classification data sets as NumPy arrays: the shipped subset, a TFDS name, or a path."""

import importlib.resources
import re
from pathlib import Path
from typing import Any

from fedjax_value.core.checks import InputError
from fedjax_value.data.dataset import Dataset
from fedjax_value.data.reading import reading, visible
from fedjax_value.data.sources.arrays import (
    CIFAR_NAME,
    IDX_NAME,
    PICKLED_CIFAR_NAME,
    load_cifar,
    load_idx,
    load_npz,
)
from fedjax_value.data.tables import Reading, is_table

__all__ = ["Dataset", "load_dataset"]

# name[/config][:version]. A dot in a config comes before a digit, unlike a file extension's.
_TFDS_NAME = re.compile(r"[A-Za-z]\w*(/[\w+-]+(\.\d[\w+-]*)*)?(:[\d*]+\.[\d*]+\.[\d*]+)?")


def load_dataset(
    source: str | Path | None = None,
    *,
    label: str = "label",
    client: str | None = None,
    **options: Any,
) -> Dataset:
    """Load a classification data set, or raise `InputError`. Other data is never put in its place.

    Args:
        source: None for the shipped subset of Fashion-MNIST; a tensorflow-datasets name, such as
            "cifar10"; or a path to IDX files, an .npz archive, a CSV, Excel or Parquet table, class
            folders, CIFAR's binary batches or a prepared tensorflow-datasets folder. A path wins
            over a name.
        label: A table's column of classes.
        client: Its column of client names. By default that is "client" or "client_id", if any.
        options: How a table is read: `encoding`, `sheet`, `decimal`, `missing`, `not_missing`,
            `id_column`, `numeric`, `categorical`, `ignore`, `task`, `duplicates` and `shared_rows`,
            as the commands' flags. The result's `notes` say what became of each column.

    >>> import fedjax_value as fv
    >>> fv.load_dataset().x_train.shape
    (10000, 28, 28, 1)
    """
    how = Reading(**options)
    if source is None:
        subset = importlib.resources.files(__name__) / "shipped/fashion_mnist.npz"
        with importlib.resources.as_file(subset) as path:
            return load_npz(path, "Fashion-MNIST subset shipped with fedjax_value")
    if source == "":
        raise InputError("the data set's name or path is empty")
    with reading(source, RuntimeError):  # which expanduser raises for an unknown user
        path = Path(source).expanduser()
        if is_table(path):
            from fedjax_value.data.sources.tabular import load_table  # slow to import

            return load_table(path, str(source), label, client, how)
        if path.exists():
            return _load_path(path, str(source))
    if isinstance(source, str) and _TFDS_NAME.fullmatch(source):
        from fedjax_value.data.sources.tfds import load_tfds_name  # slow to import

        return load_tfds_name(source)
    raise InputError(f"no such file or folder: {source}")


def _load_path(path: Path, name: str) -> Dataset:
    if path.is_dir():
        folder, files = path, [file.name for file in visible(path) if file.is_file()]
    elif path.suffix.lower() == ".npz":
        return load_npz(path, name)
    else:
        folder, files = path.parent, [path.name]

    if "dataset_info.json" in files:
        from fedjax_value.data.sources.tfds import load_tfds_folder  # slow to import

        return load_tfds_folder(folder)
    if any(map(IDX_NAME.fullmatch, files)):
        return load_idx(path, name)
    if any(map(CIFAR_NAME.fullmatch, files)):
        return load_cifar(folder, name)
    from fedjax_value.data.sources.images import has_class_folders, load_folders  # slow to import

    if path.is_dir() and has_class_folders(path):
        return load_folders(path, name)
    if any(map(PICKLED_CIFAR_NAME.fullmatch, files)):
        raise InputError(
            f"{name} is CIFAR's Python version, whose pickles are unsafe to load: use the binary "
            "version (cifar-10-binary.tar.gz or cifar-100-binary.tar.gz, unpacked)"
        )
    if path.is_file() and path.suffix.lower() in {".zip", ".tar", ".tgz", ".gz", ".xz", ".bz2"}:
        raise InputError(f"{name} is an archive: unpack it and pass the folder")
    raise InputError(
        f"no data set found at {name}: expected an .npz, .csv, .xlsx or .parquet file, or a folder "
        "with IDX files, CIFAR's binary batches, class folders of images, or tensorflow-datasets' "
        "dataset_info.json"
    )
