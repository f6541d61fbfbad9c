"""Sharing out a budget."""

from decimal import Decimal
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, check_range

# Up to here, a float holds every amount to the cent.
MOST_BUDGET = 1e13


def payouts(values: Any, budget: Any) -> Float[Array, "*rounds n"]:
    """Share `budget` in proportion to the positive values. If there is none, nobody is paid."""
    check_range("budget", budget, 0)
    values = jnp.asarray(values, float)
    return budget * trees.shares(values, jnp.isfinite(values) & (values > 0))


def to_cents(budget: float, name: str = "budget") -> int:
    """A budget as a count of cents. Raises for one that has a fraction of a cent."""
    check_range(name, budget, 0, MOST_BUDGET)
    cents = Decimal(str(budget)) * 100
    if cents % 1:
        raise InputError(f"{name} must be in whole cents, not {budget}")
    return int(cents)


def payouts_in_cents(values: Any, budget: float) -> np.ndarray:
    """`payouts` as whole cents that sum to `budget` exactly, unless no value is positive.

    Each share is rounded down, and the cents left over go to the largest remainders.
    """
    cents, values = to_cents(budget), np.asarray(values, float)
    claims = [Fraction(value) if 0 < value < np.inf else Fraction(0) for value in values.tolist()]
    if not (total := sum(claims)):
        return np.zeros(len(claims), np.int64)
    paid, remainders = zip(*(divmod(cents * claim, total) for claim in claims), strict=True)
    order = sorted(range(len(claims)), key=lambda client: -remainders[client])
    return np.array(paid, np.int64) + (np.argsort(order) < cents - sum(paid))
