"""Plots of the table in `samples.csv`."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedjax_value.data.sources import Dataset
from fedjax_value.results.plots import BAD, GOOD, canvas

_GALLERY_COLUMNS = 10


def distribution(samples: pd.DataFrame, path: Path, subtitle: str) -> None:
    """Histograms of the values of clean and corrupted samples."""
    with canvas(path, f"The samples' values\n{subtitle}") as ax:
        edges = np.histogram_bin_edges(samples["value"], 80)
        for flag, (label, colour) in enumerate({"clean": GOOD, "corrupted": BAD}.items()):
            values = samples["value"][samples["corrupted"] == flag]
            if len(values):
                ax.hist(values, edges, color=colour, alpha=0.65, label=label, log=True)
        ax.set(xlabel="value (higher is more helpful)", ylabel="samples")
        ax.legend()


def detection(samples: pd.DataFrame, path: Path, subtitle: str) -> None:
    """The share of bad labels found, when samples are inspected from the lowest value up."""
    with canvas(path, f"Finding bad labels\n{subtitle}") as ax:
        bad, inspected = samples["corrupted"].to_numpy(), np.linspace(0, 1, len(samples) + 1)
        for column, style in {"value": "-", "drop": ":"}.items():
            found = np.cumsum(bad[np.argsort(samples[column].to_numpy())]) / bad.sum()
            ax.plot(inspected, np.append(0, found), style, color=GOOD, label=f"by {column}")
        ax.plot([0, bad.mean(), 1], [0, 1, 1], "--", color="0.3", linewidth=1, label="at best")
        ax.plot([0, 1], [0, 1], color="0.7", linewidth=1, label="at random")
        ax.set(xlabel="share of the samples inspected", ylabel="share of the bad labels found")
        ax.legend(loc="lower right")


def gallery(samples: pd.DataFrame, data: Dataset, path: Path, subtitle: str) -> None:
    """Two rows of the most helpful images, and two of the least, with the labels they had."""
    each = min(2 * _GALLERY_COLUMNS, len(samples) // 2)
    ends = samples.nlargest(each, "value"), samples.nsmallest(each, "value")
    title = f"The most helpful images (top two rows) and the least (bottom two)\n{subtitle}"
    with canvas(path, title, 4, _GALLERY_COLUMNS, size=(13, 7.5)) as axes:
        for ax in axes.flat:
            ax.axis("off")
        for block, table in zip(axes.reshape(2, -1), ends, strict=True):
            for ax, row in zip(block, table.to_dict("records"), strict=False):
                image = data.x_train[row["sample"]].astype(float)
                image = (image - image.min()) / (np.ptp(image) or 1)
                ax.imshow(image if image.shape[-1] == 3 else image[..., 0], cmap="gray")
                truth = data.class_names[data.y_train[row["sample"]]]
                note = f"really {truth}" if row["corrupted"] else ""
                caption = f"{data.class_names[row['label']]}  {row['value']:+.2g}\n{note}"
                ax.set_title(caption, fontsize=8, color=BAD if note else "black")
