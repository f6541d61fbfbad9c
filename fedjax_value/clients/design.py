"""Which coalitions to evaluate, and the weights that turn their values into Shapley values.

Among coalitions of one size s, let β_s be the slopes of the least-squares fit of v on membership.
The Shapley value is (v(N) − v(∅))/n plus the mean of β_s over s from 1 to n − 1. With every
coalition that is exact. With a sample, sizes that are alike share one fit, which leaves as noise
only what is not additive in the game.
"""

import dataclasses
import itertools
import math

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Design:
    """The Shapley values are `weights @ (v(masks) − v(∅))`, and sum to v(N) − v(∅).

    Attributes:
        masks: Distinct coalitions by rising size, bool[c, n], from each alone to everybody.
        weights: float[n, c].
        fractions: For each coalition, the share of those of its size that `masks` holds.
        bands: The rows that share a fit.
    """

    masks: np.ndarray
    weights: np.ndarray
    fractions: np.ndarray
    bands: list[np.ndarray]

    def sampling_covariance(self, values: np.ndarray) -> np.ndarray:
        """The covariance that comes from having sampled the coalitions."""
        count, sizes = len(self.weights), self.masks.sum(1)
        covariance = np.zeros((count, count))
        for rows in self.bands:
            weights, masks = self.weights[:, rows], _centred(self.masks[rows], sizes[rows])
            strata = len(np.unique(sizes[rows]))
            slopes = weights @ values[rows] * (count - 1) / strata
            residuals = _centred(values[rows, None], sizes[rows])[:, 0] - masks @ slopes
            inflation = len(rows) / max(len(rows) - count + 1 - strata, 1)
            covariance += (
                inflation * (weights * residuals**2 * (1 - self.fractions[rows])) @ weights.T
            )
        return covariance


def design(count: int, most: int, rng: np.random.Generator) -> Design:
    """About `most` coalitions of `count` players, or all of them if there are no more."""
    # A band is an octave of sizes, counted from the nearer end: small coalitions vary most.
    octaves = {s: (2 * s > count, min(s, count - s).bit_length()) for s in range(1, count)}
    bands = [[*sizes] for _, sizes in itertools.groupby(octaves, octaves.get)]
    groups, left = {count: np.ones((1, count), bool)}, most - 1
    # The sizes with few coalitions go first, and what they cannot use is left for the others.
    parts = {size: 1 / len(band) for band in bands for size in band}
    for size in sorted(parts, key=lambda size: math.comb(count, size) / parts[size]):
        wanted = round(left * parts[size] / sum(parts.values()))
        groups[size] = _of_size(count, size, most if 2**count <= most + 1 else wanted, rng)
        left -= len(groups[size])
        del parts[size]

    masks = np.concatenate([groups[size] for size in sorted(groups)])
    sizes = masks.sum(1)
    drawn = np.bincount(sizes)[sizes]
    weights, rows_of = np.zeros((count, len(masks))), []
    weights[:, -1] = 1 / count
    for band in bands:
        rows_of.append(rows := np.flatnonzero(np.isin(sizes, band)))
        centred, s = _centred(masks[rows], sizes[rows]), sizes[rows]
        weighted = centred.T / (s * (count - s) * drawn[rows])  # Each size then counts alike.
        inverse = np.linalg.pinv(weighted @ centred, 1e-10, hermitian=True)
        weights[:, rows] = inverse @ weighted * len(band) / (count - 1)
    totals = np.array([float(math.comb(count, size)) for size in range(count + 1)])
    return Design(masks, weights, drawn / totals[sizes], rows_of)


def _of_size(count: int, size: int, wanted: int, rng: np.random.Generator) -> np.ndarray:
    """About `wanted` distinct coalitions of one size, with all players about equally often."""
    few = min(size, count - size)
    if math.comb(count, few) <= 2 * wanted and math.comb(count, few) <= 2**16:
        members = np.array([*itertools.combinations(range(count), few)])
        members = rng.permutation(members)[:wanted] if len(members) > wanted else members
    else:  # Each order of the players is cut into as many coalitions as it holds.
        each = count // few
        orders = rng.permuted(np.tile(np.arange(count), (-(-wanted // each), 1)), axis=1)
        members = np.unique(np.sort(orders[:, : each * few].reshape(-1, few)[:wanted]), axis=0)
    masks = np.zeros((len(members), count), bool)
    np.put_along_axis(masks, members, True, axis=1)
    return masks if few == size else ~masks


def _centred(rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each row less the mean of the rows of its size. `sizes` rises."""
    _, starts, counts = np.unique(sizes, return_index=True, return_counts=True)
    return rows - np.repeat(np.add.reduceat(rows * 1.0, starts) / counts[:, None], counts, axis=0)
