"""A whole run as one round: the game of OR."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fedjax_value.client_value.exact import check_exact, exact_shapley
from fedjax_value.core import trees
from fedjax_value.core.model import Apply, Model
from fedjax_value.core.records import pytree
from fedjax_value.core.round import Estimate, Round
from fedjax_value.core.trees import PyTree
from fedjax_value.games.round import RoundGame
from fedjax_value.valuation.methods import IS_SHAPLEY, declare
from fedjax_value.valuation.protocol import Valuation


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
