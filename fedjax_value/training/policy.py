"""The hooks through which values act on training."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from fedjax_value.core.round import Estimate, Round


@dataclasses.dataclass(frozen=True)
class Policy:
    """Pure functions over a state of the policy's own. The defaults are plain FedAvg.

    In each round `simulate` calls `select`, trains and values, then calls `update` and `weigh`.
    `estimate` is None in a round that was not valued. `fv.policies` has ready ones.

    Attributes:
        init: `init(clients) -> state`. The ready policies also take a list of ids.
        select: `select(state, round_number, key) -> bool[n]`, marking who trains. None leaves the
            draw to `fedavg`'s participation.
        weigh: `weigh(state, round, estimate) -> float[m]`, the cohort's weights in the aggregate.
            None means their sizes.
        update: `update(state, round, estimate) -> state`.
        scores: `scores(state, round_number) -> bool`, whether that round is to be valued.
        relative: Whether the weights are scaled to sum to 1. If not, they are used as they are.
        needs_values: Whether it is a mistake to run the policy with no valuation method.
        proximal: FedProx's μ for the clients' training, if any.
    """

    init: Callable[[Any], Any] = lambda clients: None
    select: Callable[[Any, Array, Array], Any] = lambda state, number, key: None
    weigh: Callable[[Any, Round, Estimate | None], Any] = lambda state, round, estimate: None
    update: Callable[[Any, Round, Estimate | None], Any] = lambda state, round, estimate: state
    _: dataclasses.KW_ONLY
    scores: Callable[[Any, Array], Any] = lambda state, number: True
    relative: bool = True
    needs_values: bool = False
    proximal: float | None = None
