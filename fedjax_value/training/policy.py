"""The hooks through which values act on training."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from fedjax_value.core.round import Estimate, Round
from fedjax_value.data.clients import Clients


@dataclasses.dataclass(frozen=True)
class Policy:
    """Four pure functions over a state of the policy's own. The defaults are plain FedAvg.

    In each round `simulate` calls `select`, trains and values, then calls `update` and `weigh`.
    `estimate` is None in a round that was not valued.

    Attributes:
        init: `init(clients) -> state`.
        select: `select(state, round_number, key) -> bool[n]`, marking who trains. None leaves the
            draw to `fedavg`'s participation.
        weigh: `weigh(state, round, estimate) -> float[m]`, the cohort's relative weights in the
            aggregate. None means their sizes.
        update: `update(state, round, estimate) -> state`.
    """

    init: Callable[[Clients], Any] = lambda clients: None
    select: Callable[[Any, Array, Array], Any] = lambda state, number, key: None
    weigh: Callable[[Any, Round, Estimate | None], Any] = lambda state, round, estimate: None
    update: Callable[[Any, Round, Estimate | None], Any] = lambda state, round, estimate: state
