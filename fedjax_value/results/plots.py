"""Plots of a federation and of its clients' values."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedjax_value.results import scores

GOOD, BAD = "#0072B2", "#D55E00"  # Told apart with any kind of colour blindness.

_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "0.92",
    "legend.frameon": False,
    "text.parse_math": False,  # A class or a client may have a $ in its name.
}


@contextlib.contextmanager
def canvas(
    path: Any, title: str, rows: int = 1, columns: int = 1, size: Any = None, **options: Any
) -> Iterator[Any]:
    """Axes in the project's style, saved to `path` when the block ends."""
    # Imported here, so that a command starts its work half a second sooner.
    import matplotlib as mpl
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        # A name in a script that the font lacks is drawn as boxes. The tables have it whole.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(size or (max(8, 4.2 * columns), 0.8 + 3.2 * rows), layout="constrained")
        figure.suptitle(title, wrap=True)
        yield figure.subplots(rows, columns, **options)
        for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
            if axis.get_scale() != "linear":  # Their usual labels are written as math.
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter(NullFormatter())
        figure.savefig(path, dpi=120)


def values(table: pd.DataFrame, path: Path, title: str) -> None:
    """Each client's total and moving average, by rank. `table` is that of `values.csv`."""
    _bars(table, path, title, {"total": "total over all rounds", "value": "moving average"})


def intervals(table: pd.DataFrame, path: Path, title: str, metric: str) -> None:
    """Whole-run values with their 95% intervals, by rank."""
    _bars(table, path, title, {"value": f"value, in {metric}"})


def _bars(table: pd.DataFrame, path: Path, title: str, labels: dict[str, str]) -> None:
    noisy = table["noisy"].isin([1])
    with canvas(path, title, len(labels), sharex=True, squeeze=False) as grid:
        axes = grid[:, 0]
        for ax, (column, label) in zip(axes, labels.items(), strict=True):
            for flag, colour in enumerate((GOOD, BAD)):
                group = ("honest", "noisy")[flag]
                part = table[noisy == flag]
                if len(part):
                    reach = 1.96 * part["stderr"] if "stderr" in part else None
                    bars = {"yerr": reach, "error_kw": {"linewidth": 0.8}}
                    ax.bar(part["rank"], part[column], color=colour, label=group, **bars)
            ax.axhline(0, color="0.3", linewidth=0.8)
            ax.set_ylabel(label)
        if noisy.any():
            axes[0].legend()
        if len(table) <= 80:
            axes[-1].set_xticks(table["rank"], _short(table["client"]), rotation=90, fontsize=7)
            axes[-1].set_xlabel("client, from the most helpful to the least")
        else:
            axes[-1].set_xlabel("rank")
        for ax in axes:
            ax.grid(False, axis="x")


def by_round(table: pd.DataFrame, column: str, label: str, path: Path, title: str) -> None:
    """One column of `rounds.csv` that lies between 0 and 1."""
    with canvas(path, title) as ax:
        ax.plot(table["round"], table[column], color=GOOD, marker="o" if len(table) < 30 else None)
        ax.set(xlabel="round", ylabel=label, ylim=(-0.02, 1.02))
        ax.locator_params("x", integer=True, min_n_ticks=1, nbins=10)


def metric_by_round(scores: Any, label: str, path: Any) -> None:
    """A score of any range."""
    with canvas(path, "") as ax:
        ax.plot(np.asarray(scores), color=GOOD, marker="o" if len(scores) < 30 else None)
        ax.set(xlabel="round", ylabel=label)
        ax.locator_params("x", integer=True, min_n_ticks=1, nbins=10)


def totals_by_round(history: pd.DataFrame, ranking: Sequence[str], path: Any) -> None:
    """Each client's running total. The ends of the ranking are named, and the others are grey."""
    totals = history.pivot(index="round", columns="client", values="value").fillna(0).cumsum()
    ranking = [name for name in ranking if name in totals]
    named = ranking if len(ranking) <= 10 else [*ranking[:4], *ranking[-4:]]
    with canvas(path, "", size=(9, 4.2)) as ax:
        if len(others := totals.columns.difference(named)):
            ax.plot(totals[others], color="0.75", linewidth=0.6)
        marks = [ax.plot(totals[name], linewidth=1.8)[0] for name in named]
        title = "the highest and lowest" if len(others) else "client"
        ax.legend(marks, _short(named), title=title, loc="upper left", bbox_to_anchor=(1, 1))
        ax.set(xlabel="round", ylabel="total so far")
        ax.locator_params("x", integer=True, min_n_ticks=1, nbins=10)


def _short(names: Any) -> list[str]:
    texts = (" ".join(str(name).split()) for name in names)
    return [text if len(text) <= 20 else f"{text[:19]}…" for text in texts]


def partition(
    counts: np.ndarray, classes: Sequence[str], path: Path, title: str, names: Any = None
) -> None:
    """A bubble for each client and class, whose area follows `counts[client, class]`."""
    from matplotlib.ticker import MaxNLocator

    with canvas(path, title, size=(10, 4.5)) as ax:
        clients, labels = np.nonzero(counts)
        largest = np.clip(min(1100 / counts.shape[0], 260 / counts.shape[1]), 5, 30) ** 2
        scale = largest / counts.max()
        bubbles = ax.scatter(
            clients, labels, counts[clients, labels] * scale, GOOD, alpha=0.6, linewidths=0
        )
        if len(classes) <= 25:
            ax.set_yticks(range(len(classes)), _short(classes))
        ax.set(xlabel="client", ylabel="class", ylim=(-0.7, len(classes) - 0.3))
        ax.locator_params("x", integer=True, min_n_ticks=1, nbins=10)
        if names is not None and len(names) <= 80:
            ax.set_xticks(range(len(names)), _short(names), rotation=90, fontsize=7)
        marks = MaxNLocator(4, integer=True)
        key = bubbles.legend_elements("sizes", marks, func=lambda area: area / scale, fmt="{x:.0f}")
        ax.legend(*key, title="samples", loc="upper left", bbox_to_anchor=(1, 1), labelspacing=1.8)


def comparison(totals: pd.DataFrame, noisy: Any, path: Path, title: str) -> None:
    """Each method's totals against the first's. `totals` has a column for each method."""
    first, *others = totals.columns
    columns = min(len(others), 4)
    rows = -(-len(others) // columns)
    with canvas(path, title, rows, columns, squeeze=False) as axes:
        for ax, method in zip(axes.flat, others, strict=False):
            for flag, (label, colour) in enumerate({"honest": GOOD, "noisy": BAD}.items()):
                part = totals[np.asarray(noisy) == flag]
                if len(part):
                    ax.scatter(part[first], part[method], 18, colour, label=label)
            agreement = scores.spearman(totals[method], totals[first])
            note = "all equal" if np.isnan(agreement) else f"Spearman {agreement:.2f}"
            ax.set(xlabel=first, ylabel=method, title=f"{method}: {note}")
        for ax in axes.flat[len(others) :]:
            ax.set_visible(False)
        axes.flat[0].legend()
