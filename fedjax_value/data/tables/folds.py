"""Which rows a model is scored on, when the user has set none aside."""

import dataclasses

import numpy as np
import pandas as pd

from fedjax_value.data.tables.rows import Rows

FOLDS = 5
# From so many rows, a fifth is enough to score on. More than the most would only cost time.
FEWEST_UNFOLDED, _MOST_HELD = 5000, 10_000
# A regression's rows are dealt evenly from so many ranges of the target.
_RANGES = 5
# A person's rows stay together, in a client that has at least so many ids.
_FEWEST_GROUPS = 2 * FOLDS


@dataclasses.dataclass(frozen=True, eq=False)
class Fold:
    """The rows that one model is trained on, and those that it is scored on, by number."""

    training: np.ndarray
    validation: np.ndarray


def is_small(rows: Rows) -> bool:
    """Whether `split` cross-validates."""
    return not rows.held.any() and len(rows.held) < FEWEST_UNFOLDED


def split(rows: Rows, seed: int, repeat: int = 0) -> tuple[list[Fold], str]:
    """The folds, and what they are in words. Every `repeat` scores the same rows."""
    if rows.held.any():
        return [_fold(rows.held)], "They were set aside beforehand"
    if is_small(rows):
        how = f"They are all the clients' rows, each predicted without its part in {FOLDS}-fold"
        return cross_validation(rows, seed, repeat), f"{how} cross-validation"
    parts = _stratified_parts(
        rows, max(FOLDS, -(-len(rows.held) // _MOST_HELD)), np.random.default_rng(seed)
    )
    alone = np.bincount(rows.owners)[rows.owners] == 1
    how = "They were drawn from every client in proportion, and not trained on"
    return [_fold((parts == 0) & ~alone)], how


def cross_validation(rows: Rows, seed: int, repeat: int = 0) -> list[Fold]:
    """Folds that between them score every row once."""
    parts = _stratified_parts(rows, FOLDS, np.random.default_rng([seed, repeat]))
    return [_fold(parts == part) for part in np.unique(parts)]


def _fold(scored: np.ndarray) -> Fold:
    return Fold(np.flatnonzero(~scored), np.flatnonzero(scored))


def _stratified_parts(rows: Rows, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's part. A client's classes are dealt evenly, and part 0 has some of each client."""
    strata = rows.y
    if rows.regression:
        strata = np.searchsorted(np.quantile(rows.y, np.arange(1, _RANGES) / _RANGES), rows.y)
    parts, settled = np.zeros(len(strata), int), np.full(rows.groups.max() + 1, -1)
    for client in range(len(rows.clients)):
        own = np.flatnonzero(rows.owners == client)
        groups = pd.factorize(rows.groups[own])[0]
        grouped = groups.max(initial=0) + 1 >= _FEWEST_GROUPS
        groups = groups if grouped else np.arange(len(own))
        firsts = own[np.unique(groups, return_index=True)[1]]
        places = np.lexsort((rng.random(len(firsts)), strata[firsts])).argsort()
        parts[own] = ((places - rng.integers(max(len(firsts), 1))) % count)[groups]
        if grouped:  # A person who is at an earlier client too is in the same part here.
            earlier = settled[rows.groups[own]]
            settled[rows.groups[own]] = parts[own] = np.where(earlier < 0, parts[own], earlier)
    return parts
