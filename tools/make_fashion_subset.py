"""Make the subset of Fashion-MNIST that ships with the package.

    python tools/make_fashion_subset.py FOLDER_OF_THE_FOUR_IDX_FILES

It keeps the first 1,000 training and 250 test images of each class, in their original order.
"""

import argparse
from pathlib import Path

import numpy as np

from fedjax_value.data.sources import load_dataset

SHIPPED = Path(__file__).parents[1] / "fedjax_value/data/sources/shipped/fashion_mnist.npz"
CLASS_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def first_of_each_class(labels: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.concatenate([np.flatnonzero(labels == c)[:count] for c in np.unique(labels)]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Make the shipped subset of Fashion-MNIST.")
    parser.add_argument("source", type=Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--out", type=Path, default=SHIPPED)
    args = parser.parse_args()
    full = load_dataset(args.source)
    train, test = first_of_each_class(full.y_train, 1000), first_of_each_class(full.y_test, 250)
    np.savez_compressed(
        args.out,
        x_train=full.x_train[train],
        y_train=full.y_train[train].astype(np.uint8),
        x_test=full.x_test[test],
        y_test=full.y_test[test].astype(np.uint8),
        class_names=CLASS_NAMES,
    )
    print(f"{args.out}: {load_dataset(args.out).digest}")


if __name__ == "__main__":
    main()
