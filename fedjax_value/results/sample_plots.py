"""Plots of single samples and their values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from fedjax_value.data.sources import Dataset
from fedjax_value.results.plots import BAD, GOOD, canvas

_GALLERY_COLUMNS = 10
# A matrix with no axis for channels is an image if it has so many rows and columns.
_LEAST_SIDE = 8


def distribution(samples: pd.DataFrame, path: Path, subtitle: str) -> None:
    """Histograms of the values of the samples whose labels were kept, and of the flipped."""
    with canvas(path, f"The samples' values\n{subtitle}") as ax:
        edges = np.histogram_bin_edges(samples["value"], 80)
        for flag, (label, colour) in enumerate({"as given": GOOD, "flipped": BAD}.items()):
            values = samples["value"][samples["corrupted"] == flag]
            if len(values):
                ax.hist(values, edges, color=colour, alpha=0.65, label=label, log=True)
        ax.set(xlabel="value (higher is more helpful)", ylabel="samples")
        ax.legend()


def detection(samples: pd.DataFrame, path: Path, subtitle: str) -> None:
    """The share of bad labels found, when samples are inspected from the most suspect on."""
    with canvas(path, f"Finding bad labels\n{subtitle}") as ax:
        bad, inspected = samples["corrupted"].to_numpy(), np.linspace(0, 1, len(samples) + 1)
        lines = {
            "by label score": (samples["score"], "-", GOOD),
            "by own loss": (-samples["loss"], "-", BAD),
            "by Ripple's value": (samples["value"], ":", GOOD),
        }
        for label, (order, style, colour) in lines.items():
            found = np.cumsum(bad[np.argsort(order.to_numpy())]) / bad.sum()
            ax.plot(inspected, np.append(0, found), style, color=colour, label=label)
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
                _show(ax, data.x_train[row["sample"]])
                truth = data.class_names[data.y_train[row["sample"]]]
                note = f"really {truth}" if row["corrupted"] else ""
                caption = f"{data.class_names[row['label']]}  {row['value']:+.2g}\n{note}"
                ax.set_title(caption, fontsize=8, color=BAD if note else "black")


def suspects(samples: pd.DataFrame, data: Dataset, path: Path, subtitle: str) -> None:
    """The images whose labels are most in doubt, with the labels that are suggested."""
    worst = samples[samples["check"] == 1].nsmallest(2 * _GALLERY_COLUMNS, "score")
    title, names = f"The labels most in doubt\n{subtitle}", data.class_names
    with canvas(path, title, 2, _GALLERY_COLUMNS, size=(13, 4.2)) as axes:
        for ax in axes.flat:
            ax.axis("off")
        for ax, row in zip(axes.flat, worst.to_dict("records"), strict=False):
            _show(ax, data.x_train[row["sample"]])
            ax.set_title(f"{names[row['label']]}\n→ {names[row['suggested']]}", fontsize=8)


def causes(strips: Sequence[tuple[dict, Any, pd.DataFrame]], each: int, path: Path) -> None:
    """A line for each group: a row of it, the `each` images most for it, and those most against."""
    title = (
        "For each group, the training images that did most for it (blue) and against it (orange)"
    )
    size = 13, 0.6 + 1.6 * len(strips)
    with canvas(path, title, len(strips), 1 + 2 * each, size=size, squeeze=False) as axes:
        for line, (about, example, top) in zip(axes, strips, strict=True):
            for ax in line:
                ax.axis("off")
            _show(line[0], example)
            caption = [_short(about["name"]), _short(about.get("label", ""))]
            caption = "\n".join(filter(None, dict.fromkeys(caption)))
            line[0].set_title(caption, fontsize=8, fontweight="bold")
            for side, places, colour in ("for", line[1:], GOOD), ("against", line[1 + each :], BAD):
                rows = top[top["side"] == side].to_dict("records")
                for ax, row in zip(places, rows, strict=False):
                    _show(ax, row["x"])
                    where = f"{_short(row['client'], 10)}, row {row['row']}"
                    caption = f"{_short(row.get('label', ''), 11)}  {row['value']:+.2g}\n{where}"
                    ax.set_title(caption, fontsize=7, color=colour)


def as_picture(x: Any) -> np.ndarray | None:
    """One sample's input with its channels last, if it is an image. They may be first or absent."""
    for leaf in jax.tree.leaves(x):
        image = np.asarray(leaf)
        if image.ndim == 2 and min(image.shape) >= _LEAST_SIDE:
            image = image[..., None]
        if image.ndim == 3 and image.shape[-1] > 4:
            image = np.moveaxis(image, 0, -1)
        if image.ndim == 3 and image.shape[-1] <= 4:
            return image
    return None


def _show(ax: Any, x: Any) -> None:
    if (image := as_picture(x)) is not None:
        image = image.astype(float)
        image = (image - image.min()) / (np.ptp(image) or 1)
        ax.imshow(image[..., :3] if image.shape[-1] >= 3 else image[..., 0], cmap="gray")


def _short(text: Any, width: int = 19) -> str:
    text = " ".join(str(text).split())
    return text if len(text) <= width else f"{text[: width - 1]}…"
