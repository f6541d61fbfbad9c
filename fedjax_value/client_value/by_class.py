"""Which client brought which class."""

import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.client_value.estimates import require_mixture
from fedjax_value.client_value.games import BaseGame, OutputGame
from fedjax_value.client_value.round_game import RoundGame
from fedjax_value.core.batching import power_of_two
from fedjax_value.core.checks import InputError, ValuationWarning, is_concrete
from fedjax_value.core.metrics import check_label_range, hits
from fedjax_value.core.round import Estimate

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
    game = require_mixture(game, "values_by_class", "build a game for each class")
    if not is_concrete(game):
        raise InputError("values_by_class remembers outputs on the host: call it outside jit")
    outputs, labels = _Remembered(game), game.y_val
    first = outputs(np.zeros((1, game.num_players), np.float32))[0]
    check_label_range(first, labels)
    known = isinstance(game, RoundGame) or vars(game)["gram"] is not None
    gram = game.inner_products() if known else None
    options = {"gram": gram, "metric": _part, "host": True, "execution": game.execution}
    sizes = jnp.where(game.active, game.sizes, 0)
    with warnings.catch_warnings():  # No coalition may move a class that is rare or absent.
        warnings.filterwarnings("ignore", "every value is 0", ValuationWarning)
        found = [
            method(OutputGame(outputs, sizes, (labels, labels == label), **options))
            for label in range(first.shape[-1])
        ]
    values, stderr = jnp.array([(each.values, each.stderr) for each in found]).transpose(1, 2, 0)
    return Estimate(values, stderr, found[0].excluded, outputs.evaluations)


def _part(outputs: Array, y: tuple[Array, Array]) -> Array:
    labels, counted = y
    return (hits(outputs, labels) & counted).mean(dtype=jnp.float32)


class _Remembered:
    """A game's `outputs` function, with a memory."""

    def __init__(self, game: Any) -> None:
        self.game, self.evaluations = game, 0
        self.kept: dict[bytes, np.ndarray] = {}
        self.room = game.execution.budget * _MEMORY_SHARE

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        keys = [row.tobytes() for row in weights]
        new = {key: row for key, row in zip(keys, weights, strict=True) if key not in self.kept}
        if new:
            # A JAX model gets a power of two, so that it is compiled for few lengths.
            host = getattr(self.game, "host", False)
            count = len(new) if host else power_of_two(len(new))
            rows = np.stack([*new.values()])[np.arange(count) % len(new)]
            new = dict(zip(new, np.asarray(self.game.outputs(rows)), strict=False))
            self.evaluations += len(new)
            self.room -= sum(output.nbytes for output in new.values())
            self.kept |= new if self.room > 0 else {}
        return np.stack([new[key] if key in new else self.kept[key] for key in keys])
