"""Path values, after Aumann and Shapley: a few gradients value any number of clients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.client_value.estimates import finish
from fedjax_value.client_value.round_game import RoundGame
from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, check_count
from fedjax_value.core.metrics import Loss, check_labels, cross_entropy
from fedjax_value.core.model import Model
from fedjax_value.core.objective import Objective
from fedjax_value.core.round import Estimate


def path_values(game: RoundGame, *, loss: Loss = cross_entropy, nodes: int = 4) -> Estimate:
    """φ_i = −∫₀¹ λ_i Δ_i · ∇L(w + tΔ) dt, by Gauss–Legendre quadrature.

    The values sum to the round's fall in validation loss L. They answer another game than the
    round's: one in which an absent client's weight is dropped, and not shared among the others.

    Args:
        game: A `RoundGame`. Its metric is not used.
        loss: The loss whose mean over the validation set is L.
        nodes: How many gradients to take, which is also `evaluations`.
    """
    if not isinstance(game, RoundGame):
        raise InputError("path_values differentiates the model: pass a RoundGame")
    check_labels(loss, game.model, game.params, *game.validation)
    values = _integrate(game, loss, check_count("nodes", nodes))
    return finish(game, values, nodes, if_zero="the updates, or the validation gradient, are zero")


@functools.partial(jax.jit, static_argnums=(1, 2))
def _integrate(game: RoundGame, loss: Loss, nodes: int) -> Array:
    shares = game.weights(game.active)
    delta = trees.mix(shares, game.updates)
    # Statistics move along the path too, so every float leaf counts as trainable here.
    objective = Objective(Model(game.model.apply), loss, game.execution)

    def gradient(time: Array) -> trees.PyTree:
        point = trees.shift(game.params, jax.tree.map(lambda d: time * d, delta))
        return objective.gradient(point, game.validation)

    points, weights = np.polynomial.legendre.leggauss(nodes)
    mean = trees.mix(jnp.asarray(weights / 2), jax.lax.map(gradient, (points + 1) / 2))
    return -shares * trees.dots(game.updates, mean)
