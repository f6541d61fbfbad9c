"""What each client earns in a round, also for updates that it sent in earlier ones."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fedjax_value.core import trees
from fedjax_value.sample_value.accounts import Past
from fedjax_value.sample_value.client import ClientSide
from fedjax_value.sample_value.low_rank import Curvature


@jax.jit
def live_prices(
    side: ClientSide, window: tuple[Past, ...], curvature: Curvature
) -> Float[Array, "n 2"]:
    """−gᵀ P α_k Δ_k for every update in the window, against the newest gradient."""
    prices, trainable = jnp.zeros((len(side.clients), 2)), side.local.model.trainable_part
    for age, (past, direction) in enumerate(
        zip(window[::-1], curvature.newest_gradient(window[-1].gradient)[::-1], strict=True)
    ):
        tangent = trees.unravel(trainable(past.params), direction)
        slopes = trees.dots(trainable(past.params, past.updates), tangent)
        earned = jnp.where(past.shares > 0, -past.shares * slopes, 0)
        prices = prices.at[past.cohort, min(age, 1)].add(earned)
    return prices
