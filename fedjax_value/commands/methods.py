"""The client-valuation methods, by their names on the command line."""

import dataclasses
from collections.abc import Callable

from jaxtyping import Array

from fedjax_value.client_value.duo import duo_shapley, leave_one_out, solo
from fedjax_value.client_value.exact import exact_shapley
from fedjax_value.client_value.round_game import RoundGame
from fedjax_value.core.round import Estimate


@dataclasses.dataclass(frozen=True)
class Settings:
    """The methods' own options."""

    tau: float = 1.0
    alpha: float | None = None


BY_ROUND: dict[str, Callable[[RoundGame, Array, Settings], Estimate]] = {
    "duo": lambda game, key, s: duo_shapley(game, tau=s.tau, alpha=s.alpha),
    "solo": lambda game, key, s: solo(game),
    "loo": lambda game, key, s: leave_one_out(game),
    "exact": lambda game, key, s: exact_shapley(game),
}
