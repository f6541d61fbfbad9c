"""The Shapley value itself, from every coalition: of a round, or of a whole run as one round."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from fedjax_value.clients.estimates import finish
from fedjax_value.core import trees
from fedjax_value.core.checks import InputError
from fedjax_value.core.model import Apply, Model
from fedjax_value.core.records import pytree
from fedjax_value.core.round import Estimate, Round
from fedjax_value.core.trees import PyTree
from fedjax_value.games.base import BaseGame
from fedjax_value.games.round import RoundGame
from fedjax_value.training.methods import IS_SHAPLEY, declare
from fedjax_value.training.valuation import Valuation

MOST_PLAYERS = 20


def check_exact(num_players: int, **options: object) -> None:
    """Refuse a game that is too large to enumerate."""
    if num_players > MOST_PLAYERS:
        raise InputError(
            f"exact Shapley values take 2^n evaluations and are limited to {MOST_PLAYERS} players, "
            f"not {num_players}; use the surrogate, or sampled_shapley"
        )


@declare("exact", about=IS_SHAPLEY, limit=check_exact)
@declare("mr", about=IS_SHAPLEY, limit=check_exact)
def exact_shapley(game: BaseGame) -> Estimate:
    """φ_i = Σ_S |S|!(n − |S| − 1)!/n! · (v(S ∪ i) − v(S)), from 2ⁿ evaluations, for n ≤ 20.

    >>> import jax.numpy as jnp, fedjax_value as fv
    >>> gloves = fv.Game(lambda masks: jnp.minimum(masks[:, :2].sum(1), masks[:, 2]), 3)
    >>> [round(value, 3) for value in fv.exact_shapley(gloves).values.tolist()]
    [0.167, 0.167, 0.667]
    """
    check_exact(len(game.active))
    masks, needed = all_coalitions(game.active)
    table = game.centred().evaluate(masks, needed)
    return finish(game, from_table(table, game.active), needed.sum())


@jax.jit
def all_coalitions(active: Bool[Array, " n"]) -> tuple[Bool[Array, "c n"], Bool[Array, " c"]]:
    """Every coalition, player i being bit i of the row's number; and those of active players."""
    masks = (jnp.arange(2 ** len(active))[:, None] >> jnp.arange(len(active))) & 1 == 1
    return masks, ~(masks & ~active).any(1)


@jax.jit
def from_table(table: Float[Array, " c"], active: Bool[Array, " n"]) -> Float[Array, " n"]:
    """The active players' Shapley values, given v in the order of `all_coalitions`."""
    count, sizes = active.sum(), jnp.arange(1, len(active) + 1)
    # s!(n − s − 1)!/n! starts at 1/n, and grows by s/(n − s) from one size to the next.
    by_size = jnp.cumprod(jnp.append(1, sizes / jnp.maximum(count - sizes, 1))) / count
    return mean_marginals(table, active, by_size)


@jax.jit
def mean_marginals(table: Float[Array, " c"], active: Array, by_size: Array) -> Float[Array, " n"]:
    """For each player, Σ_S by_size[|S|]·(v(S ∪ i) − v(S)) over the active players' coalitions."""
    chex.assert_shape(table, (2 ** len(active),))
    masks, needed = all_coalitions(active)
    weights, numbers = by_size[masks.sum(1)], jnp.arange(len(table))

    def value(bit: Array) -> Array:
        gains = table[numbers | bit] - table
        return jnp.where(needed, weights * gains, 0).sum()

    return jax.lax.map(value, 1 << jnp.arange(len(active)))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class SummedUpdates:
    """Each client's updates, added up from the first model: the game of OR (Song et al., 2019).

    `exact_shapley(summed.game(apply, validation))` is that method.
    """

    params: PyTree
    updates: PyTree
    sizes: Array

    @classmethod
    def start(cls, params: PyTree, num_clients: int, moving: PyTree = None) -> "SummedUpdates":
        """Nothing added yet, to the first global model. `moving` has None for its frozen leaves."""
        params = trees.as_arrays(params)
        updates = jax.tree.map(
            lambda p: trees.widen(jnp.zeros((num_clients, *p.shape), p.dtype)),
            trees.floats(params, params if moving is None else moving),
        )
        return cls(params, updates, jnp.zeros(num_clients))

    def add(self, round: Round) -> "SummedUpdates":
        """Add the updates of a round's included clients."""
        return SummedUpdates(self.params, *_added(self.updates, self.sizes, round))

    def game(self, apply: Model | Apply, validation: Any, **options: Any) -> RoundGame:
        """The whole run as one round. `options` are those of `RoundGame`."""
        return RoundGame(apply, self.params, self.updates, self.sizes, validation, **options)


@declare("or", about=IS_SHAPLEY, question="updates", needs=("linear",), limit=check_exact)
def one_round(
    game: Callable[[Round], Any], moving: Callable[[PyTree], PyTree] = lambda params: None
) -> Valuation:
    """OR, whose result is one `Estimate` for everybody. `moving` leaves out the frozen leaves."""

    def init(params: PyTree, ids: Any) -> SummedUpdates:
        check_exact(len(ids))
        return SummedUpdates.start(params, len(ids), moving(params))

    def enrol(summed: SummedUpdates, ids: Any) -> SummedUpdates:
        check_exact(len(ids))
        stacks = summed.updates, summed.sizes
        padded = jax.tree.map(lambda leaf: trees.pad_rows(leaf, len(ids)), stacks)
        return SummedUpdates(summed.params, *padded)

    def finalize(summed: SummedUpdates) -> Estimate:
        everybody = jnp.arange(len(summed.sizes))
        no_codes = jnp.zeros((len(everybody), 2), jnp.uint32)
        whole = Round(
            summed.params, everybody, summed.updates, summed.sizes, jnp.int32(0), no_codes
        )
        return exact_shapley(game(whole))

    return Valuation(
        init,
        lambda summed, round, key: (summed.add(round), None),
        finalize,
        enrol=enrol,
        follows=True,
    )


@jax.jit
def _added(totals: PyTree, sizes: Array, round: Round) -> tuple[PyTree, Array]:
    index = jnp.where(round.included, round.cohort, len(sizes))

    def add(_: Any, total: Any, new: Any) -> Any:
        return total if total is None or new is None else total.at[index].add(new, mode="drop")

    totals = jax.tree.map(add, round.params, totals, round.sent)
    return totals, sizes.at[index].set(round.sizes.astype(float), mode="drop")
