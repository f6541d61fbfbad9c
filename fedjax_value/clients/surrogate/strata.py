"""Shapley values of a cheap game from a fixed sample of coalitions of each size.

Let β_s be the slopes of v on membership, over all the coalitions of size s. The Shapley value is
(v(N) − v(∅))/n plus the mean of β_s over s from 1 to n − 1. So each coalition tells of every
player, where a step of a permutation tells of one. `regression.py` rests on the same formula, but
adapts to a dear game on the host. This one is a pure function, at a cost linear in the sample.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fedjax_value.core import trees
from fedjax_value.core.trees import matmul

# The slopes are fitted at this many sizes, evenly spaced in log s, and interpolated between them.
_KNOTS = 6
_ITERATIONS = 16
# Every size gets so many coalitions, to estimate its mean by.
_FEWEST = 6
# A sweep is n × n coalitions, but at most this many for each player.
_LONGEST_SWEEP = 50


def size(players: Any, sweeps: Any, xp: Any = jnp) -> Any:
    """The most coalitions in a sample. `xp` is NumPy or JAX's."""
    return xp.maximum(sweeps * xp.minimum(players, _LONGEST_SWEEP), _FEWEST + 4) * players


@functools.partial(jax.jit, static_argnums=2)
def sample(
    key: Array, active: Bool[Array, " n"], room: int, sweeps: Any
) -> tuple[Bool[Array, "room n"], Bool[Array, " room"]]:
    """Coalitions in order of size, from nobody to everybody, and which rows are in use.

    A draw depends on the players' ranks among the active ones, as in `draws.py`.
    """
    players, ranks = active.sum(), jnp.cumsum(active) - 1
    ends = jnp.cumsum(_allotted(active, size(players, sweeps)))
    sizes = jnp.searchsorted(ends, jnp.arange(room), side="right", method="compare_all")
    turns = jnp.arange(room) - jnp.append(0, ends)[sizes]
    label_key, key = jax.random.split(key)

    def join(wanted: Array, player: tuple[Array, Array]) -> tuple[Array, Array]:
        present, rank = player  # Selection sampling: each takes a free place with its fair chance.
        tickets = jax.random.uniform(jax.random.fold_in(key, rank), (room,))
        joins = present & (tickets * (players - rank) < wanted)
        return wanted - joins, joins

    masks = jax.lax.scan(join, sizes, (active, ranks))[1].T
    # Lone players, pairs and those left out are taken in turn, so that none comes twice.
    tickets = jax.vmap(lambda rank: jax.random.uniform(jax.random.fold_in(label_key, rank)))(ranks)
    labels = ((tickets < tickets[:, None]) & active).sum(1)
    laps, first = jnp.divmod(turns, jnp.maximum(players, 1))
    one = labels == first[:, None]
    two = one | (labels == ((first + laps + 1) % jnp.maximum(players, 1))[:, None])
    cases = [sizes[:, None] == special for special in (1, players - 1, 2)]
    return jnp.select(cases, [one, ~one, two], masks) & active, sizes <= players


@jax.jit
def shapley(
    table: Float[Array, " room"], masks: Array, used: Array, active: Bool[Array, " n"]
) -> tuple[Array, Array]:
    """The values and their standard errors, given v of each coalition of `sample`."""
    count, players = len(active), jnp.maximum(active.sum(), 1)
    sizes = jnp.where(used, masks.sum(1), count + 1)
    by_size = functools.partial(jax.ops.segment_sum, segment_ids=sizes, num_segments=count + 2)
    drawn, inner = by_size(used * 1.0)[sizes], used & (sizes > 0) & (sizes < players)

    def centred(rows: Array) -> Array:
        rows = jnp.where(inner, rows, 0)
        return rows - trees.ratio(by_size(rows)[sizes], drawn)

    members = jnp.where(inner[:, None] & active, masks - (sizes / players)[:, None], 0)
    spreads = trees.ratio(inner * sizes * (players - sizes), players * (players - 1.0))
    # The share of its size's coalitions that the sample leaves out. The rest are drawn with return.
    pairs = players * (players - 1) // 2
    unseen = jnp.where(sizes == 2, trees.ratio(pairs - drawn, pairs), 1)
    unseen = jnp.where(inner & (sizes > 1) & (sizes < players - 1), unseen, 0)
    # A coalition's weight in the slopes, and the weight that leaves the values the least variance.
    reach = trees.ratio(1.0, spreads * (drawn - (unseen > 0)) * (players - 1))
    precisions = unseen * spreads * reach**2

    hats = _hats(sizes, players) * inner[:, None]
    hats = trees.ratio(hats, jnp.sqrt(matmul(precisions * spreads, hats**2)))

    def fitted(slopes: Float[Array, "n knots"]) -> Array:
        return centred((matmul(members, slopes) * hats).sum(1))

    def pulled(rows: Array) -> Float[Array, "n knots"]:
        return matmul((precisions * rows)[None] * hats.T, members).T

    # An additive fit takes most of the noise out, and the sample says what that fit misses.
    gaps = centred(table - table[0])
    scale = abs(gaps).max()
    gaps = trees.ratio(gaps, scale)
    solve = functools.partial(jax.scipy.sparse.linalg.cg, tol=1e-4, maxiter=_ITERATIONS)
    slopes = solve(lambda slopes: pulled(fitted(slopes)), pulled(gaps))[0]
    residuals = reach * (gaps - fitted(slopes))
    means = matmul(trees.ratio(1.0 * inner, drawn * (players - 1)), hats)
    values = matmul(slopes, means) + matmul(residuals, members)
    values -= jnp.where(active, values, 0).sum() / players
    # The fit has used up some of the sample's freedom, which also makes the residuals look small.
    left = jnp.maximum(1 - _KNOTS * players / used.sum(), 0.25)
    variances = matmul(unseen * residuals**2, members**2) / left**2
    gain = table[used.sum() - 1] - table[0]
    return gain / players + scale * values, scale * jnp.sqrt(variances)


def _allotted(active: Bool[Array, " n"], count: Any) -> Int[Array, " n+1"]:
    """How many coalitions each size gets. Small ones vary most, so size s gets a share of 1/s."""
    sizes, players = jnp.arange(len(active) + 1), active.sum()
    fixed = jnp.where((sizes == 1) | (sizes == players - 1), players, sizes <= players)
    fixed = jnp.where((sizes == 0) | (sizes == players), 1, fixed)
    drawn = (sizes > 1) & (sizes < players - 1)
    spare = jnp.maximum(count - 2 * players - 2 - _FEWEST * drawn.sum(), 0)
    shares = trees.shares(1 / jnp.maximum(sizes, 1), drawn)
    pairs = jnp.minimum(
        _FEWEST + (spare * shares[2 % len(sizes)]).astype(int), players * (players - 1) // 2
    )
    shares = trees.shares(shares, sizes > 2)
    others = _FEWEST + (jnp.maximum(spare - pairs, 0) * shares).astype(int)
    return jnp.where(drawn, jnp.where(sizes == 2, pairs, others), fixed)


def _hats(sizes: Array, players: Array) -> Float[Array, "room knots"]:
    """Interpolation between the knots. A member of s has about 1/s of the say, and of the slope."""
    sizes = jnp.maximum(sizes, 1)
    along = (_KNOTS - 1) * trees.ratio(jnp.log(sizes / 2), jnp.log(players / 2))
    return jnp.maximum(1 - abs(along[:, None] - jnp.arange(_KNOTS)), 0) / sizes[:, None]
