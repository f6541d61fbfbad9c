"""Which client brought which class."""

import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.clients.estimates import require_mixture
from fedjax_value.core.checks import InputError, ValuationWarning, is_concrete
from fedjax_value.core.labels import layout, logits_of
from fedjax_value.core.metrics import accuracy, hits
from fedjax_value.core.round import Estimate
from fedjax_value.games.base import BaseGame, Cache
from fedjax_value.games.mixture import OutputGame

# Outputs are remembered from class to class in up to this part of the memory budget.
_MEMORY_SHARE = 1 / 8


def values_by_class(method: Callable[[Any], Estimate], game: BaseGame) -> Estimate:
    """Run `method` on each class's part of the accuracy: its rows that are right ÷ all rows.

    The parts add up to accuracy. So for a linear method, such as Duo, the surrogate or the exact
    value, a client's row adds up to its value under accuracy. Each coalition's model is run once,
    not once for each class. It does not work under `jit`.

    Args:
        method: `method(game) -> Estimate`, such as `fv.duo_shapley`. Close over any key.
        game: A `RoundGame` or an `OutputGame` of a classifier. Its metric is not used.

    Returns:
        An estimate whose `values` and `stderr` have a column for each class.
    """
    mixture = require_mixture(game, "values_by_class")
    if not is_concrete(game):
        raise InputError("values_by_class remembers outputs on the host: call it outside jit")
    room, labels = mixture.execution.budget * _MEMORY_SHARE, mixture.y_val
    outputs = Cache(lambda weights, needed: logits_of(mixture.mixed(weights, needed)[1]), room)
    first = outputs(np.zeros((1, mixture.num_players), np.float32))[0]
    mixture.check(accuracy, first)
    form = layout(first, labels)
    labels = labels.reshape(form.shape)
    gram = mixture.inner_products() if "gram" in game.gives else None
    options = {"gram": gram, "metric": _part, "host": True, "execution": mixture.execution}
    sizes = jnp.where(game.active, mixture.sizes, 0)
    with warnings.catch_warnings():  # No coalition may move a class that is rare or absent.
        warnings.filterwarnings("ignore", "every value is 0", ValuationWarning)
        found = [
            method(OutputGame(outputs, sizes, (labels, labels == label), **options))
            for label in range(form.classes)
        ]
    values, stderr = jnp.array([(each.values, each.stderr) for each in found]).transpose(1, 2, 0)
    return Estimate(values, stderr, found[0].excluded, outputs.evaluations)


def _part(outputs: Array, y: tuple[Array, Array]) -> Array:
    labels, counted = y
    return (hits(outputs, labels) & counted).sum() / (labels >= 0).sum()
