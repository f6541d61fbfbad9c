"""Classification data sets as NumPy arrays: the shipped subset, a TFDS name, or a path."""

from fedjax_value.data.dataset import Dataset
from fedjax_value.data.sources.load import load_dataset

__all__ = ["Dataset", "load_dataset"]
