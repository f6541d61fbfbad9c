"""Serial numbers and dates that pass for measurements, and give the label away."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedjax_value.core.checks import InputError
from fedjax_value.data.tables.columns import CATEGORY, MOST_LEVELS, NUMBER, Column
from fedjax_value.data.tables.table import Stack

_FEWEST = 20
# From 1990 to 2040 in Excel's days and as YYYYMMDD, and from 2001 in seconds and milliseconds.
_DATES = (32874, 51136), (19900101, 20400101), (1e9, 2.2e9), (1e12, 2.2e12)
# Cohen's kappa between the labels of rows with neighbouring values: enough to be paid for, and
# more than a measurement reaches. One with an AUROC of 0.975 has about 0.75.
_TELLING, _PERFECT = 0.2, 0.9
# A measurement that should have had so many ties, and has under a tenth of those, is none.
_FEWEST_TIES = 8


def check(
    stack: Stack,
    columns: Mapping[str, Column],
    x: np.ndarray,
    categories: np.ndarray,
    labels: np.ndarray,
    owners: np.ndarray,
    labelled: np.ndarray,
) -> None:
    """Refuse a feature that looks issued, not measured, and whose order tells the label."""
    regression = labels.dtype.kind == "f"
    if regression:
        labels = np.searchsorted(np.nanquantile(labels, [0.25, 0.5, 0.75]), labels)
    y, clients = pd.factorize(labels)[0], pd.factorize(owners)[0]
    # Rows with equal values must not stay in the file's order, which may be the labels'.
    rows = np.random.default_rng(0).permutation(np.flatnonzero(labelled))
    sample = rows[clients[rows] == np.bincount(clients[rows]).argmax()][: 25 * _FEWEST]
    for role, matrix in ((NUMBER, x), (CATEGORY, categories)):
        keys = [key for key, column in columns.items() if column.role == role]
        for place in _candidates(matrix[sample]) if role == NUMBER else range(len(keys)):
            column, values = columns[keys[place]], matrix[:, place]
            if column.detail.startswith("as asked"):
                continue
            if role == CATEGORY and not _are_codes(stack, keys[place], values):
                continue
            own = rows[~np.isnan(values[rows])]
            for groups in (0 * own, clients[own]):  # Each client may number its own rows.
                if _leaks_label(values[own], y[own], groups, role == CATEGORY, regression):
                    flag = "--numeric" if role == NUMBER else "--categorical"
                    raise InputError(
                        f"{stack.first.path}: {column.title} looks like serial numbers or dates, "
                        "and gives the label away, so a model would be scored on how the rows were "
                        f"numbered: pass --ignore {column.title!r}, or {flag} if it is measured"
                    )


def counters(x: np.ndarray) -> list[int]:
    """The numeric columns that count the rows: whole, and rising or with none skipped."""
    head = np.sort(x[: 10 * _FEWEST], axis=0)
    likely = (head % 1 == 0).all(0) & np.diff(head, axis=0).all(0) & (len(x) >= _FEWEST)
    return [
        place
        for place in np.flatnonzero(likely).tolist()
        if (np.diff(x[:, place]) >= 1).all() or (np.diff(np.sort(x[:, place])) == 1).all()
    ]


def _candidates(sample: np.ndarray) -> np.ndarray:
    """The columns in which one client's numbers are all long, or are whole and seldom repeat."""
    ties = (np.diff(np.sort(sample, axis=0), axis=0) == 0).sum(0)
    distinct = ~(sample % 1 > 0).any(0) & (2 * ties <= len(sample))
    return np.flatnonzero(distinct | ~(sample < 1000).any(0))


def _are_codes(stack: Stack, key: str, levels: np.ndarray) -> bool:
    """Whether a category has many levels that end in digits, such as S-0041."""
    if levels.max() < MOST_LEVELS:
        return False
    return all(re.search(r"\d$", cell) for cell in set(stack.text(key)[~stack.blank(key)]))


def _leaks_label(
    values: np.ndarray, y: np.ndarray, groups: np.ndarray, codes: bool, regression: bool
) -> bool:
    """Whether the values look issued, and rows of a group that they put together share a label."""
    if len(values) < _FEWEST or len(np.unique(values)) < _FEWEST / 2:
        return False
    dated = any(low <= values.min() and values.max() <= high for low, high in _DATES)
    if not dated and (values % 1).any():
        return False
    order = np.lexsort((values, groups))
    values, y, groups = values[order], y[order], groups[order]
    paired = groups[1:] == groups[:-1]
    cells = pd.factorize(groups * (y.max() + 1) + y)[0]
    chance = (
        (np.bincount(cells)[cells] - 1) / np.maximum(np.bincount(groups)[groups] - 1, 1)
    ).sum()
    chance *= paired.sum() / max((np.bincount(groups)[groups] > 1).sum(), 1)
    if paired.sum() - chance < 4:  # Each group has one class, or nearly.
        return False
    agreeing = (paired & (y[1:] == y[:-1])).sum()
    # However the classes were issued, each group's order must pass from one to the next.
    changes = cells.max() + 1 - len(np.unique(groups))
    kappa = (agreeing - chance) / max(paired.sum() - changes - chance, 1)
    if kappa < _TELLING or agreeing - chance < 2 * paired.sum() ** 0.5:
        return False
    gaps = np.diff(values)[paired]
    steps = gaps[gaps > 0]
    if dated or not len(steps) or steps.max() > 2**53:
        return dated
    unit = np.gcd.reduce(steps.astype(np.int64))
    # Of independent draws, a pair is equal half as often as it is one unit apart, or two, or more.
    reach, ties = np.median(steps), len(gaps) - len(steps)
    expected = (steps <= reach).sum() / (2 * reach / unit)
    if not codes and expected >= _FEWEST_TIES and ties < expected / 10:
        return True
    long = codes or values.min() >= 1000 * unit or ties < len(gaps) / 10
    return long and kappa >= _PERFECT and not regression
