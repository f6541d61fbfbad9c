"""Values and aggregation weights from a few validation gradients, for any number of clients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from fedjax_value.clients.estimates import finish, require_mixture
from fedjax_value.core import trees
from fedjax_value.core.checks import check_count, check_range
from fedjax_value.core.labels import soundness
from fedjax_value.core.metrics import BUILT_IN, Loss, loss_for, mean_loss
from fedjax_value.core.round import Estimate
from fedjax_value.core.trees import PyTree
from fedjax_value.games.base import BaseGame, Extremes, require
from fedjax_value.games.round import RoundGame
from fedjax_value.training.methods import declare

_FACTS: dict[str, Any] = {
    "about": "A value is the part of the round's fall in validation loss that is due to the "
    "client's update, judged by gradients.",
    "unit": "loss",
    "needs": ("gradients", "linear"),
    "cheap": True,
}


@declare("path", **_FACTS)
def path_values(game: RoundGame, *, loss: Loss | None = None, nodes: int = 4) -> Estimate:
    """φ_i = −∫₀¹ λ_i Δ_i · ∇L(w + tΔ) dt, after Aumann and Shapley, by Gauss–Legendre quadrature.

    The values sum to the round's fall in validation loss L. They answer another game than the
    round's: one in which an absent client's weight is dropped, and not shared among the others.

    Args:
        game: A `RoundGame`.
        loss: The loss whose mean over the validation set is L. None is the cross-entropy, or the
            squared error if the game's metric is a regression's.
        nodes: How many gradients to take, which is also `evaluations`.
    """
    points, weights = np.polynomial.legendre.leggauss(check_count("nodes", nodes))
    return _along("path_values", game, loss, (points + 1) / 2, weights / 2)


@declare("first-order", shapley_scale=False, **_FACTS)
def first_order_values(game: RoundGame, *, loss: Loss | None = None) -> Estimate:
    """φ_i = −λ_i Δ_i · ∇L(w + Δ), from one gradient: Ripple's drop term for a whole update.

    It says how much the validation loss would fall if the aggregate held a little more of Δ_i.
    """
    return _along("first_order_values", game, loss, np.ones(1), np.ones(1))


def _along(method: str, game: RoundGame, loss: Loss | None, times: Any, weights: Any) -> Estimate:
    require(game.gives, method, *_FACTS["needs"])
    game.check(loss := loss or loss_for(game.metric))
    shares = game.weights(game.active)
    slopes = game.slopes(loss, jnp.outer(times, shares), weights)
    cause = "the updates or the gradient are zero"
    return finish(game, -shares * slopes, len(times), if_zero=cause)


@declare(
    "fitted",
    about="A value is the weight that the client's update would best have had in that round.",
    shapley_scale=False,
    unit="none",
    needs=("outputs",),
    cheap=True,
)
def fitted_weights(
    game: BaseGame, *, loss: Loss | None = None, steps: int = 40, rate: Any = 0.15
) -> Estimate:
    """The weights λ on the simplex that minimise the validation loss of Σ λ_i z_i.

    z_i is the outputs of client i's own model, so the fit runs no model beyond those n. It starts
    at the size shares. The weights are for aggregating; they are not Shapley values.

    Args:
        game: A `RoundGame` or an `OutputGame`.
        loss: `loss(outputs, y)`, one number a sample. None follows the metric, as in `path_values`.
        steps: Adam steps on the weights' softmax logits.
        rate: Their learning rate.

    Returns:
        An estimate whose `values` sum to 1. A client whose outputs overflow gets 0.
    """
    check_count("steps", steps)
    check_range("rate", rate, 0, open_low=True)
    game = require_mixture(game, "fitted_weights")
    ends, loss = game.observe_extremes(rest=False), loss or loss_for(game.metric)
    game.check(loss, ends.empty[1])
    weights = _fit(ends, game.weights(game.active), game.y_val, rate, loss, steps)
    return finish(game, weights, game.active.sum() + 1, if_zero="no model's outputs are finite")


@functools.partial(jax.jit, static_argnums=(4, 5))
def _fit(ends: Extremes, shares: Array, y: PyTree, rate: Any, loss: Loss, steps: int) -> Array:
    # Outputs that were not finite before the round, such as masked logits, stay as they were.
    before = ends.empty[1]
    free = jax.tree.map(jnp.isfinite, before)
    outputs = jax.tree.map(lambda mask, z: jnp.where(mask, z, 0), free, ends.solo[1])
    usable = (shares > 0) & trees.finite_rows(outputs)
    outputs = trees.keep_rows(usable, outputs)

    def objective(logits: Array) -> Array:
        mixed = trees.mix(jax.nn.softmax(logits, where=usable), outputs)
        return mean_loss(loss, jax.tree.map(jnp.where, free, mixed, before), y)

    adam = optax.adam(rate)

    def step(_: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        logits, state = carry
        slope = jax.grad(objective)(logits)
        change, state = adam.update(jnp.where(jnp.isfinite(slope), slope, 0), state)
        return optax.apply_updates(logits, change), state

    first = jnp.log(jnp.where(usable, shares, 1))
    logits, _ = jax.lax.fori_loop(0, steps, step, (first, adam.init(first)))
    sound = soundness(before, y) if loss in BUILT_IN else 1
    return jax.nn.softmax(logits, where=usable) * sound
