"""A screen for clients that bring nothing (ours). It is not a Shapley value, and prices nothing.

An honest client's update helps some class, however skewed its data and however much it harms the
others. Noise, wrong labels and recycled updates help no one class in round after round.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fedjax_value.client_value.estimates import finish
from fedjax_value.client_value.round_game import RoundGame
from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, check_count
from fedjax_value.core.metrics import Loss, check_labels, cross_entropy
from fedjax_value.core.objective import Objective
from fedjax_value.core.records import pytree
from fedjax_value.core.round import Estimate
from fedjax_value.core.trees import PyTree

_MOST_ROWS = 128


def class_alignment(game: RoundGame, *, loss: Loss = cross_entropy) -> Estimate:
    """max_c cos(Δ_i, −∇L_c(w)), where L_c is the validation loss on class c alone.

    It is near 0 for noise and exactly 0 for a zero update, and does not depend on a client's size
    or on the other clients. It costs about one gradient on the validation set.

    Returns:
        An estimate whose `info["by_class"]` has every cosine, for `fv.Screen`. A class with no
        validation row has zeros.
    """
    if not isinstance(game, RoundGame):
        raise InputError("class_alignment differentiates the model: pass a RoundGame")
    check_labels(cross_entropy, game.model, game.params, *game.validation)
    cosines = _cosines(game, loss)
    cause = "the updates or the gradients are zero"
    return finish(game, cosines.max(1), 1, info={"by_class": cosines}, if_zero=cause)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Screen:
    """Class alignments over a run. A client must help the same class again and again to score.

    Attributes:
        sums: Each client's cosines with each class, added over its rounds.
        rounds: How many those were.
    """

    sums: Float[Array, "n classes"]
    rounds: Array

    @classmethod
    def start(cls, num_clients: int, num_classes: int) -> "Screen":
        """Nothing recorded yet."""
        shape = check_count("num_clients", num_clients), check_count("num_classes", num_classes)
        return cls(jnp.zeros(shape), jnp.zeros(num_clients, jnp.int32))

    @jax.jit
    def record(self, estimate: Estimate, cohort: Any = None) -> "Screen":
        """Enter a result of `class_alignment`. `cohort` is as in `Ledger.record`."""
        index = estimate.places(cohort, len(self.rounds))
        sums = self.sums.at[index].add(estimate.info["by_class"], mode="drop")
        return Screen(sums, self.rounds.at[index].add(1, mode="drop"))

    @property
    def scores(self) -> Float[Array, " n"]:
        """Each client's mean cosine with its best class, from −1 to 1. 0 if it was never seen."""
        return trees.ratio(self.sums.max(1), self.rounds)


@functools.partial(jax.jit, static_argnums=1)
def _cosines(game: RoundGame, loss: Loss) -> Float[Array, "n classes"]:
    params, (x, y) = game.params, game.validation
    objective, trainable = (
        Objective(game.model, loss, game.execution),
        game.model.trainable_part(params),
    )
    classes = jax.eval_shape(game.model.apply, params, x).shape[-1]
    updates = trees.unit_rows(game.model.trainable_part(params, game.updates))
    # With the rows sorted by class, each class visits only its own slices of them.
    order, width = jnp.argsort(y), min(game.execution.rows or _MOST_ROWS, -(-len(y) // classes))
    edges = jnp.searchsorted(y[order], jnp.arange(classes + 1))

    def with_class(span: tuple[Array, Array]) -> Array:
        def add(part: Array, total: PyTree) -> PyTree:
            places = span[0] + part * width + jnp.arange(width)
            rows = trees.take((x, y), order[jnp.minimum(places, span[1] - 1)])

            def summed(point: PyTree) -> Array:
                return jnp.where(places < span[1], objective.losses(point, params, rows), 0).sum()

            return jax.tree.map(jnp.subtract, total, jax.grad(summed)(trainable))

        zeros = jax.tree.map(lambda leaf: trees.widen(jnp.zeros_like(leaf)), trainable)
        descent = jax.lax.fori_loop(0, -((span[0] - span[1]) // width), add, zeros)
        return trees.dots(updates, trees.unit_rows(trees.take(descent, None)))

    return jax.lax.map(with_class, (edges[:-1], edges[1:])).T
