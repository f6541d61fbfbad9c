"""Sharing out a budget."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from fedjax_value.core import trees
from fedjax_value.core.checks import check_range


def payouts(values: Any, budget: Any) -> Float[Array, "*rounds n"]:
    """Share `budget` in proportion to the positive values. If there is none, nobody is paid."""
    check_range("budget", budget, 0)
    values = jnp.asarray(values, float)
    return budget * trees.shares(jnp.where(jnp.isfinite(values) & (values > 0), values, 0))
