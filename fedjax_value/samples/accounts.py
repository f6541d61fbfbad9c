"""The samples' accounts, the rounds that are still to be settled into them, and divergence."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fedjax_value.core import round, trees
from fedjax_value.core.batching import power_of_two
from fedjax_value.core.checks import InputError, ValuationWarning, is_concrete
from fedjax_value.core.records import STATIC, Id, pytree
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.training.fedavg import FedAvg
from fedjax_value.training.local import Task

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
DIVERGED = "training diverged, so the samples' values mean nothing: lower the learning rate"

# A change of over so many times the first loss is not what learning does.
_MOST_CHANGE = 10
_VALUES = ("values", "client_values", "drop", "ripple", "by_round", "trajectories")


def listed(ids: Sequence[Id], sizes: Any, values: Any, **more: Any) -> "pd.DataFrame":
    """Each sample's `client`, its `row` there, its `value`, its `rank`, and any `more` columns.

    The highest value has the rank 1. A value of NaN has none.
    """
    import pandas as pd  # Slow to import.

    sizes, values = np.asarray(sizes), pd.Series(np.asarray(values, float))
    columns = {
        "client": pd.Series(ids).repeat(sizes).to_numpy(),
        "row": np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes),
        "value": values,
        "rank": values.rank(method="first", ascending=False).astype("Int64"),
    }
    more = {name: column for name, column in more.items() if column is not None}
    return pd.DataFrame(columns | more).rename_axis("sample")


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class SampleValues:
    """Values for N samples, in the order in which the clients' samples were given.

    Attributes:
        values: How much each sample lowered the validation loss. Higher means more helpful.
        client_values: Their sum for each client.
        params: The trained model.
        drop: Ripple Shapley: the part of `values` earned in the rounds that used the sample.
        ripple: Ripple Shapley: the part earned in later rounds.
        by_round: Each client's value, by the round in which its samples were used.
        trajectories: For each tracked sample, what it earned at depth 1, 2, …
        history: Ripple Shapley: the run's `Entry` for each round.
        diverged: Whether training was unstable. The values are then NaN.
    """

    values: Float[Array, " samples"]
    client_values: Float[Array, " n"]
    params: PyTree
    drop: Any = None
    ripple: Any = None
    by_round: Any = None
    trajectories: Any = None
    history: Any = None
    diverged: bool = dataclasses.field(default=False, metadata=STATIC)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Past:
    """What is kept of a round until it is settled. A blank one has the index -1.

    Attributes:
        params: The global model before it, with its frozen leaves hollow.
        index: Its number.
        cohort: Who took part.
        tasks: What they trained on, which lets them replay it.
        shares: Their weights in the aggregate. 0 for an excluded client.
        gradient: The validation gradient after it.
        updates: Their updates, in the same form, where the variant keeps them.
        rates: With those, each one's learning rates, if the clients have an optimiser.
        taken: What the server's optimiser took its step from, if it has one.
    """

    params: PyTree
    index: Int[Array, ""]
    cohort: Int[Array, " m"]
    tasks: Task
    shares: Float[Array, " m"]
    gradient: Any
    updates: PyTree
    rates: Any = None
    taken: Any = None

    @property
    def sent(self) -> PyTree:
        """The updates, with None for the frozen leaves."""
        return round.without_placeholders(self.updates)

    @property
    def live(self) -> Array:
        """False for a blank."""
        return self.index >= 0

    @property
    @jax.jit
    def cost(self) -> Array:
        """For the batched map: each client's size, or 0 if it earns nothing."""
        return jnp.where(self.shares > 0, self.tasks.size, 0)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Accounts:
    """What has been settled so far.

    Attributes:
        terms: A row for each sample, with a column for each term, such as drop and ripple.
        by_round: As in `SampleValues`. Rounds past its length are not listed.
        capacity: At least the largest client's size.
    """

    terms: Float[Array, "samples terms"]
    by_round: Float[Array, "rounds n"]
    capacity: int = dataclasses.field(metadata=STATIC)

    @classmethod
    def start(cls, clients: Clients, terms: int, rounds: int) -> "Accounts":
        """Empty accounts."""
        if clients.spread:
            raise InputError("sample values need every client's data in one process")
        largest = clients.num_samples
        if is_concrete(clients.offsets):
            largest = int(np.diff(np.asarray(clients.offsets)).max())
        # A power of two, so that federations of about one shape share their compiled programs.
        capacity = power_of_two(largest)
        return cls(
            jnp.zeros((clients.num_samples, terms)), jnp.zeros((rounds, len(clients))), capacity
        )

    @jax.jit
    def credit(self, past: Past, earnings: Float[Array, "m capacity terms"]) -> "Accounts":
        """Add what the cohort's samples earned, weighted by their clients' shares."""
        earnings = past.shares[:, None, None] * earnings
        slots = jnp.arange(self.capacity)
        own = slots < past.tasks.size[:, None]
        rows = jnp.where(own, past.tasks.start[:, None] + slots, len(self.terms))
        by_round = self.by_round
        if len(by_round):
            by_round = by_round.at[past.index, past.cohort].add(earnings.sum((1, 2)), mode="drop")
        return Accounts(self.terms.at[rows].add(earnings, mode="drop"), by_round, self.capacity)

    def values(self, clients: Clients, params: PyTree) -> SampleValues:
        """The sums by sample and by client."""
        values, by_client = _sums(self.terms, clients)
        return SampleValues(values, by_client, params, by_round=self.by_round)


@jax.jit
def _sums(terms: Array, clients: Clients) -> tuple[Array, Array]:
    return terms.sum(1), jax.ops.segment_sum(terms.sum(1), clients.owners, len(clients))


def check_plain_server(fed: FedAvg, method: str) -> None:
    """Refuse a server with an optimiser, whose state the method does not follow."""
    if fed.server_optimizer is not None:
        raise InputError(
            f"{method} needs a server that adds the mean update: leave out server_optimizer, or "
            'use variant="sweep" or fv.exact_influence'
        )


def when(condition: Array, action: Callable[[T], T], state: T) -> T:
    """`action(state)` if the condition holds. Outside `jit` it stays on the host's threads."""
    if is_concrete(condition):
        return action(state) if condition else state
    return jax.lax.cond(condition, action, lambda state: state, state)


def fold(action: Callable[[T, Any], T], state: T, items: Sequence[Any]) -> T:
    """Run `action` over `items`: on the host outside `jit`, and inside it as one `scan`."""
    if not items or is_concrete(state, items):
        for item in items:
            state = action(state, item)
        return state
    stack = trees.stack(items)
    return jax.lax.scan(lambda state, item: (action(state, item), None), state, stack)[0]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Stability:
    """What the rounds so far say of a run's stability.

    Attributes:
        first: The validation loss before training.
        highest: The highest since. It is NaN if any was.
        surplus: The updates that were not finite, less those that were.
    """

    first: Array
    highest: Array
    surplus: Array

    @classmethod
    def start(cls, loss: Array) -> "Stability":
        """From the first model's validation loss."""
        return cls(loss, loss, jnp.zeros((), jnp.int32))

    @jax.jit
    def after(self, loss: Array, sizes: Array, shares: Array) -> "Stability":
        """With one more round: the loss that it led to, and its clients' sizes and shares."""
        surplus = self.surplus + (sizes > 0).sum() - 2 * (shares > 0).sum()
        return Stability(self.first, jnp.maximum(self.highest, loss), surplus.astype(jnp.int32))

    @jax.jit
    def holds(self, client_values: Array, rounds: Any) -> Array:
        """False if the loss blew up, a client is said to do that, or most updates overflowed."""
        most = _MOST_CHANGE * jnp.maximum(jnp.abs(self.first), 1)
        modest = (jnp.abs(client_values) <= most * rounds).all()
        return (self.highest - self.first <= most) & (self.surplus <= 0) & modest

    def judged(self, found: SampleValues, rounds: Any) -> SampleValues:
        """`found`, or for an unstable run a warning and NaN values. `jit` loses the warning."""
        stable = self.holds(found.client_values, rounds)
        if is_concrete(stable) and stable:
            return found
        parts = {name: getattr(found, name) for name in _VALUES}
        parts = jax.tree.map(lambda leaf: jnp.where(stable, leaf, jnp.nan), parts)
        if is_concrete(stable):
            warnings.warn(DIVERGED, ValuationWarning, stacklevel=3)
        return dataclasses.replace(found, diverged=is_concrete(stable), **parts)
