"""The studies' plots: means and spreads over seeds."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedjax_value.reports.plots import canvas

MARKERS = "osD^vP*X<>ph"


def bands(ax: Any, table: pd.DataFrame, x: str, y: str, by: str, names: Sequence[str]) -> None:
    """The mean of `y` against `x` for each value of `by`, with a band of ± a standard deviation.

    A line's look follows its place in `names`, so it is the same in every panel.
    """
    for number, name in enumerate(names):
        spread = table[table[by] == name].groupby(x)[y].agg(["mean", "std"]).dropna(subset="mean")
        if len(spread):
            style = {"color": f"C{number % 10}", "linestyle": "-" if number < 10 else "--"}
            marker = MARKERS[number % len(MARKERS)] if len(spread) < 15 else None
            mean, std = spread["mean"], spread["std"].fillna(0)
            ax.plot(mean, marker=marker, markersize=5, linewidth=1.3, label=name, **style)
            ax.fill_between(mean.index, mean - std, mean + std, color=style["color"], alpha=0.12)
    ax.set(xlabel=x, ylabel=y.replace("_", " "))


def crosses(ax: Any, table: pd.DataFrame, x: str, y: str, by: str) -> None:
    """A point at the means for each value of `by`, with bars of ± a standard deviation in `y`."""
    for number, (name, part) in enumerate(table.groupby(by)):
        style = {"marker": MARKERS[number % len(MARKERS)], "elinewidth": 0.8, "linestyle": ""}
        spread = np.nan_to_num(part[y].std())
        ax.errorbar(part[x].mean(), part[y].mean(), spread, label=name, **style)
    ax.set(xlabel=x, ylabel=y.replace("_", " "))


@contextlib.contextmanager
def grid(path: Path, title: str, count: int, columns: int) -> Iterator[Sequence[Any]]:
    """The axes of `count` panels, in rows of at most `columns`, with one legend below them."""
    columns = min(columns, count)
    with canvas(path, title, -(-count // columns), columns, squeeze=False) as axes:
        yield axes.flat[:count]
        entries = {}
        for number, ax in enumerate(axes.flat):
            ax.set_visible(number < count)
            marks, labels = ax.get_legend_handles_labels()
            entries |= zip(labels, marks, strict=True)
        place = {"loc": "outside lower center", "ncols": min(len(entries), 3 * max(columns, 2))}
        axes.flat[0].figure.legend(entries.values(), entries, **place)


def panels(
    table: pd.DataFrame,
    path: Path,
    title: str,
    split: Sequence[str],
    line: tuple[str, str, str],
    *,
    columns: int = 4,
    smooth: int = 1,
) -> None:
    """A panel of `bands` for each combination of the columns `split`. `line` is (x, y, by).

    `smooth` averages each seed's curve over so many trailing points.
    """
    x, y, by = line
    curves = table.groupby([*split, by, "seed"])[y]
    table = table.assign(**{y: curves.transform(lambda c: c.rolling(smooth, 1).mean())})
    groups, names = table.groupby(list(split), sort=False), list(dict.fromkeys(table[by]))
    note = f"means of {table['seed'].nunique()} seed(s), ± one standard deviation"
    note += f", smoothed over {smooth} rounds" * (smooth > 1)
    with grid(path, f"{title}\n{note}", len(groups), columns) as axes:
        for ax, (values, part) in zip(axes, groups, strict=True):
            bands(ax, part, x, y, by, names)
            words = (
                v if isinstance(v, str) else f"{k.replace('_', ' ')} {v:g}"
                for k, v in zip(split, values, strict=True)
            )
            ax.set_title(", ".join(words), fontsize=10)


def lines(ax: Any, table: pd.DataFrame, x: str, y: str, by: str) -> None:
    """A line of `y` against `x` for each value of `by`, with markers that differ."""
    for number, (name, part) in enumerate(table.groupby(by, sort=False)):
        ax.plot(part[x], part[y], marker=MARKERS[number % len(MARKERS)], markersize=5, label=name)
    ax.set(xlabel=x, ylabel=y.replace("_", " "))
