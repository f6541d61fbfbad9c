"""The samples' accounts, and Ripple Shapley's window of rounds that are still to be settled.

A round's samples are paid once the later gradients are known, so each round waits in the window
until it is the oldest. All three variants share this, and their options.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fedjax_value.core import trees
from fedjax_value.core.batching import batched_map, power_of_two
from fedjax_value.core.checks import InputError, is_concrete
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.round import Round, with_placeholders, without_placeholders
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.samples.client import ClientSide
from fedjax_value.samples.divergence import Stability
from fedjax_value.training.coalitions import changing_part
from fedjax_value.training.fedavg import FedAvg, State
from fedjax_value.training.local import Task

T = TypeVar("T")


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Past:
    """What is kept of a round until it is settled. A blank one has the index -1.

    Attributes:
        params: The global model before it, with placeholders for frozen leaves.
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
        return without_placeholders(self.updates)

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
        by_round: Each client's value, by the round in which its samples were used. Rounds past
            its length are not listed.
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
        real = slots < past.tasks.size[:, None]
        rows = jnp.where(real, past.tasks.start[:, None] + slots, len(self.terms))
        by_round = self.by_round
        if len(by_round):
            by_round = by_round.at[past.index, past.cohort].add(earnings.sum((1, 2)), mode="drop")
        return Accounts(self.terms.at[rows].add(earnings, mode="drop"), by_round, self.capacity)

    @jax.jit
    def sums(self, clients: Clients) -> tuple[Float[Array, " samples"], Float[Array, " n"]]:
        """Each sample's value, and each client's total."""
        values = self.terms.sum(1)
        return values, jax.ops.segment_sum(values, clients.owners, len(clients))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class RippleState:
    """What is carried from round to round. Its size does not grow with the rounds.

    Attributes:
        server: The federation's state after the latest round.
        accounts: What is settled. `accounts.terms` has each sample's drop and ripple so far.
        window: The last `depth` rounds, oldest first. Settled ones are blank.
        prices: With `prices=True`, what each client earned in the latest round: a column for its
            update of that round, and one for the ripple of its earlier updates.
        stability: What tells whether training has diverged.
    """

    server: State
    accounts: Accounts
    window: tuple[Past, ...]
    blank: Past
    curvature: Any
    drop_term: Any
    trajectories: Any
    prices: Any
    stability: Stability


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The arguments of `fv.ripple`. With `in_place`, a step uses up the state it is given."""

    fed: FedAvg
    data: tuple[PyTree, PyTree]
    held_out: Clients | None
    track: Array | None
    variant: str = dataclasses.field(metadata=STATIC)
    depth: int = dataclasses.field(metadata=STATIC)
    rank: int = dataclasses.field(metadata=STATIC)
    subspace: int = dataclasses.field(metadata=STATIC)
    local: bool = dataclasses.field(metadata=STATIC)
    exact_drop: bool = dataclasses.field(metadata=STATIC)
    prices: bool = dataclasses.field(metadata=STATIC)
    replay: bool = dataclasses.field(default=True, metadata=STATIC)
    in_place: bool = dataclasses.field(default=False, metadata=STATIC)

    def side(self, state: RippleState, clients: Clients, past: Past) -> ClientSide:
        """The clients as they were in that round."""
        params = trees.overlay(state.server.params, without_placeholders(past.params))
        return ClientSide(self.fed.local_in(past.index), clients, params, state.accounts.capacity)

    def each(self, fn: Callable, items: PyTree, past: Past) -> PyTree:
        """`fn` of each client's item, and zeros for those who did not count in that round."""
        return batched_map(fn, items, self.fed.local.execution, cost=past.cost)

    def dimension(self, server: State) -> int:
        """How many numbers are trained."""
        return trees.size(self.fed.local.model.trainable_part(server.params))


def empty(
    options: Options, server: State, clients: Clients, width: int, rounds: int, vectors: int
) -> RippleState:
    """A window of blank rounds of `width` clients. The variant needs room for more `vectors`."""
    local, moving = options.fed.local, changing_part(options.fed, server.params, clients)
    execution, trained = local.execution, local.model.trainable_part(server.params)
    dimension, model = options.dimension(server), trees.num_bytes(moving)
    updates = options.depth * width * (model + 4 * dimension * bool(local.optimizer))
    needed = options.depth * model + 4 * dimension * (options.depth + vectors)
    needed += options.prices * updates
    advice = 'lower depth, rank or subspace, or use variant="sweep"'
    execution.require(needed, f"a ripple window of depth {options.depth}", advice)
    fits = updates <= execution.budget / 16 and needed + updates <= execution.budget / 2
    keep = options.prices or (fits and options.variant != "published")

    cohort, zeros, gradient = _zeros(moving if keep else None, width, trained)
    zeros = with_placeholders(trees.floats(server.params, server.params), zeros) if keep else None
    params = with_placeholders(server.params, moving)
    tasks = options.fed.tasks(server, clients, cohort)
    blank = Past(params, jnp.int32(-1), cohort, tasks, jnp.zeros(width), gradient, zeros)
    accounts, window = Accounts.start(clients, 2, rounds), (blank,) * options.depth
    stability = Stability.start(local.objective.value_and_gradient(server.params, options.data)[0])
    return RippleState(server, accounts, window, blank, None, None, None, None, stability)


def admit(
    options: Options, state: RippleState, clients: Clients, round: Round, server: State
) -> tuple[RippleState, Past]:
    """Move the window on by this round, with the validation gradient of the model that it made.

    The round also comes back by itself, with its updates even if the window has no room for them.
    """
    fed, blank, width = options.fed, state.blank, len(state.blank.cohort)
    if len(round.cohort) > width:
        raise InputError(
            f"this round has {len(round.cohort)} clients, but there is room for {width}: "
            "pass cohort_size= to init"
        )
    round, moving = _padded(round, width), without_placeholders(blank.params)
    loss, gradient = fed.local.objective.value_and_gradient(server.params, options.data)
    gradient = trees.ravel(gradient)
    tasks = fed.tasks(State(None, server.key, round.index), clients, round.cohort)
    params = with_placeholders(round.params, trees.part_like(moving, round.params))
    floats = trees.floats(round.params, round.params)
    updates = with_placeholders(floats, trees.part_like(moving, round.updates))
    past = Past(params, round.index, round.cohort, tasks, round.shares, gradient, updates)
    kept = past if blank.updates is not None else dataclasses.replace(past, updates=None)
    window = *state.window[1:], kept
    stability = state.stability.after(loss, round.sizes, past.shares)
    return dataclasses.replace(state, server=server, window=window, stability=stability), past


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


@functools.partial(jax.jit, static_argnums=1)
def _zeros(model: PyTree, width: int, trained: PyTree) -> tuple[Array, PyTree, Array]:
    """A cohort of empty slots, its updates, and a gradient."""
    updates = jax.tree.map(lambda leaf: jnp.zeros((width, *leaf.shape), leaf.dtype), model)
    return jnp.full(width, -1, jnp.int32), updates, jnp.zeros_like(trees.ravel(trained))


def _padded(round: Round, width: int) -> Round:
    """The same round with empty slots added, since the window's shapes are fixed."""
    if len(round.cohort) == width:
        return round
    stacks = round.cohort + 1, round.sent, round.sizes, round.codes
    cohort, *rest = jax.tree.map(lambda leaf: trees.pad_rows(leaf, width), stacks)
    return Round(
        round.params, cohort - 1, rest[0], rest[1], round.index, rest[2], round.server_state
    )
