"""Games over a whole training run, and not over one round."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.client_value.exact import exact_shapley
from fedjax_value.client_value.games import Game
from fedjax_value.client_value.round_game import RoundGame
from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, ValuationWarning, check_count
from fedjax_value.core.metrics import Metric, accuracy
from fedjax_value.core.model import Apply, Model
from fedjax_value.core.records import pytree
from fedjax_value.core.round import Estimate, Round
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.data.corruptions import Corrupt
from fedjax_value.training.fedavg import FedAvg
from fedjax_value.training.loop import simulate
from fedjax_value.training.policy import Policy

MOST_RETRAINED = 12


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class SummedUpdates:
    """Each client's updates, added up from the first model: the game of OR (Song et al., 2019).

    `exact_shapley(summed.game(apply, validation))` is that method.
    """

    params: PyTree
    updates: PyTree
    sizes: Array

    @classmethod
    def start(cls, params: PyTree, num_clients: int) -> "SummedUpdates":
        """Nothing added yet, to the first global model."""
        params = trees.as_arrays(params)
        updates = jax.tree.map(
            lambda p: trees.widen(jnp.zeros((num_clients, *p.shape), p.dtype)),
            trees.floats(params, params),
        )
        return cls(params, updates, jnp.zeros(num_clients))

    @jax.jit
    def add(self, round: Round) -> "SummedUpdates":
        """Add the updates of a round's included clients."""
        kept = round.included
        index = jnp.where(kept, round.cohort, len(self.sizes))
        updates = jax.tree.map(
            lambda total, new: total.at[index].add(new, mode="drop"),
            self.updates,
            trees.floats(round.params, round.updates),
        )
        sizes = self.sizes.at[index].set(round.sizes.astype(float), mode="drop")
        return SummedUpdates(self.params, updates, sizes)

    def game(self, apply: Model | Apply, validation: Any, **options: Any) -> RoundGame:
        """The whole run as one round. `options` are those of `RoundGame`."""
        return RoundGame(apply, self.params, self.updates, self.sizes, validation, **options)


def retraining_shapley(
    fed: FedAvg,
    params: PyTree,
    clients: Clients,
    validation: Any,
    key: Array,
    *,
    rounds: int = 20,
    metric: Metric = accuracy,
    corrupt: Corrupt | None = None,
) -> Estimate:
    """The exact Shapley value where v(S) is the metric after a whole run with S alone.

    Every run starts from `params` with `key`. There are 2ⁿ of them, so n is at most 12. A client
    that no round of the full run could use is excluded.
    """
    check_retraining(len(clients))
    check_count("rounds", rounds)
    # A game with one zero update scores whatever model it starts from.
    nothing = SummedUpdates.start(params, 1).updates

    def score(model: PyTree) -> float:
        game = RoundGame(
            fed.local.model,
            model,
            nothing,
            [1],
            validation,
            metric=metric,
            execution=fed.local.execution,
        )
        return float(game([[False]])[0])

    def train(**options: Any) -> Any:
        return simulate(fed, params, clients, key, rounds=rounds, corrupt=corrupt, **options)

    def value(members: np.ndarray) -> float:
        among = np.isin(np.arange(len(clients)), players[members])
        policy = Policy(select=lambda _, number, key: fed.draw(key, clients, among))
        return score(train(policy=policy).params) if among.any() else untrained

    untrained = score(params)
    everybody = Policy(select=lambda *_: np.ones(len(clients), bool))
    usable = train(
        policy=everybody, on_round=lambda report: np.asarray(report.round.included)
    ).history
    active = np.any([entry.notes for entry in usable], axis=0)
    players = np.flatnonzero(active)
    if not len(players):
        raise InputError("no client sent a finite update in any round")
    with warnings.catch_warnings():  # The first run has named the excluded clients.
        warnings.filterwarnings("ignore", "round ", ValuationWarning)
        found = exact_shapley(Game(lambda masks: [*map(value, masks)], len(players), host=True))
    values = jnp.zeros(len(clients)).at[players].set(found.values)
    return Estimate(values, jnp.zeros_like(values), jnp.asarray(~active), found.evaluations)


def check_retraining(num_clients: int) -> None:
    """Refuse a federation that is too large to retrain for every coalition."""
    if num_clients > MOST_RETRAINED:
        raise InputError(
            f"retraining Shapley takes 2^n whole runs and is limited to {MOST_RETRAINED} clients, "
            f"not {num_clients}; value each round with the surrogate method instead"
        )
