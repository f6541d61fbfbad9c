"""What the variants of Ripple Shapley share: their options, and a window of the latest rounds.

A round's samples are paid once the later gradients are known, so each round waits in the window
until it is the oldest.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.batching import batched_map
from fedjax_value.core.checks import InputError
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.round import Round, with_placeholders, without_placeholders
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.samples.accounts import Accounts, Past, SampleValues, Stability
from fedjax_value.samples.client import ClientSide
from fedjax_value.training.coalitions import changing_part
from fedjax_value.training.fedavg import FedAvg, State


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class DropTerm:
    """How the paper's Eq. 5 is taken, and on which data.

    Attributes:
        data: The shared validation set, or every client's own rows, end to end.
        offsets: With the clients' own rows, where each one's start.
        mix: With shared rows made local, each client's weight for a row of each class.
        width: The most rows that one client uses.
        exact: Whether to take differences of losses instead of slopes.
    """

    data: tuple[PyTree, PyTree]
    offsets: Array | None
    mix: Array | None
    width: int = dataclasses.field(metadata=STATIC)
    exact: bool = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(
        cls, shared: Any, clients: Clients, local: bool, held_out: Clients | None, exact: bool
    ) -> "DropTerm":
        """Choose among shared rows, the clients' own, and shared rows in each one's label mix."""
        if held_out is not None:
            own = held_out.subset(clients.ids)
            return cls((own.x, own.y), own.offsets, None, int(own.sizes.max()), exact)
        mix = _label_mix(shared[1], clients) if local else None
        return cls(shared, None, mix, trees.length(shared), exact)

    def rows_of(self, client: Array) -> tuple[PyTree, Array]:
        """The data that the client takes it on, and each row's weight."""
        data, weights = self.data, jnp.ones(self.width)
        if self.offsets is not None:
            rows = self.offsets[client] + jnp.arange(self.width)
            weights = rows < self.offsets[client + 1]
            data = trees.take(data, jnp.minimum(rows, self.offsets[client + 1] - 1))
        elif self.mix is not None:
            weights = self.mix[client, data[1]]
        return data, trees.shares(weights)


def _label_mix(labels: PyTree, clients: Clients) -> Array:
    whole = isinstance(labels, jax.Array) and labels.ndim == 1 and labels.dtype.kind in "iu"
    if not whole or min(labels.min(), clients.y.min()) < 0:
        raise InputError(
            'validation="local" needs a class for every row, or held_out= with own rows'
        )
    classes = int(max(labels.max(), clients.y.max())) + 1
    counts = jnp.zeros((len(clients), classes)).at[clients.owners, clients.y].add(1)
    return trees.ratio(counts, np.bincount(labels, minlength=classes))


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
    drop_term: DropTerm | None
    trajectories: Any
    prices: Any
    stability: Stability | None = None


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
    execution, moving = (
        options.fed.local.execution,
        changing_part(options.fed, server.params, clients),
    )
    trained = options.fed.local.model.trainable_part(server.params)
    dimension, model = options.dimension(server), trees.num_bytes(moving)
    updates = options.depth * width * (model + 4 * dimension * bool(options.fed.local.optimizer))
    needed = options.depth * model + 4 * dimension * (options.depth + vectors)
    needed += options.prices * updates
    advice = 'lower depth, rank or subspace, or use variant="sweep"'
    execution.require(needed, f"a ripple window of depth {options.depth}", advice)
    fits = updates <= execution.budget / 16 and needed + updates <= execution.budget / 2
    keep = options.prices or (fits and options.variant != "published")

    cohort, zeros, gradient = _zeros(moving if keep else None, width, trained)
    zeros = with_placeholders(trees.floats(server.params, server.params), zeros) if keep else None
    params, tasks = (
        with_placeholders(server.params, moving),
        options.fed.tasks(server, clients, cohort),
    )
    blank = Past(params, jnp.int32(-1), cohort, tasks, jnp.zeros(width), gradient, zeros)
    accounts, window = Accounts.start(clients, 2, rounds), (blank,) * options.depth
    loss = options.fed.local.objective.value_and_gradient(server.params, options.data)[0]
    return RippleState(
        server, accounts, window, blank, None, None, None, None, Stability.start(loss)
    )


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
    state = dataclasses.replace(state, server=server, window=(*state.window[1:], kept))
    if state.stability is not None:
        stability = state.stability.after(loss, round.sizes, past.shares)
        state = dataclasses.replace(state, stability=stability)
    return state, past


def values(state: RippleState, clients: Clients) -> SampleValues:
    """What has been settled."""
    drop, ripple = state.accounts.terms.T
    found = state.accounts.values(clients, state.server.params)
    return dataclasses.replace(found, drop=drop, ripple=ripple, trajectories=state.trajectories)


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
