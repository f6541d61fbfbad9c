"""Ripple Shapley's window of recent rounds: how a round enters it, and how one is settled."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.batching import batched_map
from fedjax_value.core.checks import InputError, check_range
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.round import Round
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.sample_value import low_rank
from fedjax_value.sample_value.accounts import Accounts, Past, SampleValues, fold, when
from fedjax_value.sample_value.client import ClientSide
from fedjax_value.sample_value.held_out import DropTerm
from fedjax_value.sample_value.prices import live_prices
from fedjax_value.training.fedavg import FedAvg, State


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
    """

    server: State
    accounts: Accounts
    window: tuple[Past, ...]
    blank: Past
    curvature: Any
    drop_term: DropTerm | None
    trajectories: Any
    prices: Any


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Ripple:
    """What `fv.ripple` returns: pure `init`, `step` and `finalize` functions."""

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

    def init(
        self, server: State, clients: Clients, *, cohort_size: int | None = None, rounds: int = 0
    ) -> RippleState:
        """The state before training.

        Args:
            server: From `fed.init`.
            clients: The federation.
            cohort_size: The largest cohort to come. None is what `fed` draws.
            rounds: For how many rounds to keep `by_round`.
        """
        objective = self.fed.local.objective
        objective.check(server.params, self.data)
        width = cohort_size or self.fed.cohort_size(len(clients))
        dimension = trees.size(objective.model.trainable_part(server.params))
        keep = self._plan_memory(server.params, dimension, width)
        blank = _blank(self.fed, server, clients, width, keep)
        curvature = drop_term = trajectories = None
        if self.variant != "sweep":
            size, published = min(self.subspace, dimension), self.variant == "published"
            curvature = low_rank.Curvature.empty(self.depth, size, dimension, published)
        if self.variant == "published":
            drop_term = DropTerm.of(self.data, clients, self.local, self.held_out, self.exact_drop)
        if self.track is not None:
            check_range("track", self.track, 0, clients.num_samples - 1)
            trajectories = jnp.zeros((len(self.track), self.depth))
        prices = jnp.zeros((len(clients), 2)) if self.prices else None
        accounts, window = Accounts.start(clients, 2, rounds), (blank,) * self.depth
        return RippleState(
            server, accounts, window, blank, curvature, drop_term, trajectories, prices
        )

    def step(
        self, state: RippleState, clients: Clients, round: Round, server: State
    ) -> RippleState:
        """Take in one round of FedAvg: `server, round = fed.step(server, clients)`."""
        width = len(state.blank.cohort)
        if len(round.cohort) > width:
            raise InputError(
                f"this round has {len(round.cohort)} clients, but there is room for {width}: "
                "pass cohort_size= to init"
            )
        gradient = self.fed.local.objective.gradient(server.params, self.data)
        past = Past.of(self.fed, server.key, clients, _padded(round, width), trees.ravel(gradient))
        kept = past if state.blank.updates is not None else dataclasses.replace(past, updates=None)
        state = dataclasses.replace(state, server=server, window=(*state.window[1:], kept))
        if self.variant == "sweep":
            half = functools.partial(self._sweep, clients, (self.depth + 1) // 2)
            return when(state.window[0].live, half, state)

        side = self._side(state, clients, past)
        curvature = state.curvature.observe(side, past, self.rank, self.in_place)
        state = dataclasses.replace(state, curvature=curvature)
        if state.drop_term is not None:
            state = self._drop(state, side, past)
        if self.prices:
            state = dataclasses.replace(state, prices=live_prices(side, state.window, curvature))
        return when(state.window[0].live, functools.partial(self._settle, clients), state)

    def finalize(self, state: RippleState, clients: Clients) -> SampleValues:
        """The values if training stopped now. The state is not changed, so training can go on."""

        def wind_on(state: RippleState, _: Any) -> RippleState:
            window, curvature = (*state.window[1:], state.blank), state.curvature.idle()
            state = dataclasses.replace(state, window=window, curvature=curvature)
            return when(window[0].live, functools.partial(self._settle, clients), state)

        if self.variant == "sweep":
            state = self._sweep(clients, self.depth, state)
        else:
            state = fold(wind_on, state, range(self.depth - 1))
        drop, ripple = state.accounts.terms.T
        values = state.accounts.values(clients, state.server.params)
        return dataclasses.replace(
            values, drop=drop, ripple=ripple, trajectories=state.trajectories
        )

    def _side(self, state: RippleState, clients: Clients, past: Past) -> ClientSide:
        return ClientSide(self.fed.local, clients, past.params, state.accounts.capacity)

    def _map(self, fn: Callable, items: PyTree, cost: Array) -> PyTree:
        return batched_map(fn, items, self.fed.local.execution, cost=cost)

    def _drop(self, state: RippleState, side: ClientSide, past: Past) -> RippleState:
        earn = Partial(DropTerm.earn, state.drop_term, side)
        accounts = state.accounts.credit(
            past, self._map(earn, (past.tasks, past.cohort), past.cost)
        )
        trajectories = state.trajectories
        if trajectories is not None:
            trajectories = trajectories.at[:, 0].set(accounts.terms[self.track, 0])
        return dataclasses.replace(state, accounts=accounts, trajectories=trajectories)

    def _settle(self, clients: Clients, state: RippleState) -> RippleState:
        """Pay the samples of the window's oldest round."""
        past, gradients = state.window[0], tuple(round.gradient for round in state.window)
        side, directions = self._side(state, clients, past), state.curvature.directions(gradients)
        if self.variant == "published":  # Its drop term was paid in the round itself.
            directions = directions.at[0].set(0)
        earn, items = ClientSide.at_end, (past.tasks, past.updates)
        if self.replay:
            earn, items = ClientSide.replay, past.tasks
        earnings = self._map(Partial(earn, side, directions), items, past.cost)
        state = dataclasses.replace(state, accounts=state.accounts.credit(past, earnings))
        if self.track is None:
            return state
        owned = past.cohort == clients.owners[self.track][:, None]
        shares, tasks = (owned * past.shares).sum(1), trees.take(past.tasks, owned.argmax(1))
        pushes = self._map(Partial(ClientSide.push, side), (tasks, self.track), shares)
        earned = state.curvature.by_depth(gradients, shares[:, None] * pushes)
        return dataclasses.replace(state, trajectories=state.trajectories + earned)

    def _sweep(self, clients: Clients, count: int, state: RippleState) -> RippleState:
        """Sweep the window backwards, and settle its oldest `count` rounds."""

        def back(carry: tuple[Array, Accounts], item: tuple[Past, Any]) -> tuple[Array, Accounts]:
            past, settle = item

            def visit(carry: tuple[Array, Accounts]) -> tuple[Array, Accounts]:
                later, accounts = carry
                directions = jnp.stack([past.gradient, later])
                work = Partial(
                    ClientSide.sweep, self._side(state, clients, past), directions, settle
                )
                earnings, changes = self._map(work, (past.tasks, past.updates), past.cost)
                later = _carried(directions, past.shares, changes)
                return later, when(settle, lambda a: a.credit(past, earnings), accounts)

            return when(past.live, visit, carry)

        items = [(past, np.bool_(age < count)) for age, past in enumerate(state.window)]
        _, accounts = fold(back, (state.blank.gradient, state.accounts), items[::-1])
        window = (state.blank,) * count + state.window[count:]
        return dataclasses.replace(state, accounts=accounts, window=window)

    def _plan_memory(self, params: PyTree, dimension: int, width: int) -> bool:
        """Refuse a window that won't fit, and say whether it keeps the updates."""
        execution, model = self.fed.local.execution, trees.num_bytes(params)
        updates = self.depth * width * model
        needed = self.depth * (model + 4 * dimension) + self.prices * updates
        if self.variant != "sweep":
            sketches = self.rank * (width if self.variant == "published" else 1)
            needed += 4 * dimension * (self.depth + 3 * self.subspace + 4 * sketches)
        execution.require(
            needed,
            f"a ripple window of depth {self.depth}",
            'lower depth, rank or subspace, or use variant="sweep"',
        )
        fits = updates <= execution.budget / 16 and needed + updates <= execution.budget / 2
        return self.prices or (fits and not self.replay)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _blank(fed: FedAvg, server: State, clients: Clients, width: int, keep: bool) -> Past:
    params, cohort = server.params, jnp.full(width, -1, jnp.int32)
    updates = jax.tree.map(
        lambda p: jnp.zeros((width, *p.shape), p.dtype), trees.floats(params, params)
    )
    gradient = jnp.zeros_like(trees.ravel(fed.local.model.trainable_part(params)))
    tasks = fed.tasks(server, clients, cohort)
    return Past(
        params, jnp.int32(-1), cohort, tasks, jnp.zeros(width), gradient, updates if keep else None
    )


def _padded(round: Round, width: int) -> Round:
    """The same round with empty slots added, since the window's shapes are fixed."""
    if len(round.cohort) == width:
        return round
    stacks = round.cohort + 1, round.updates, round.sizes, round.codes
    cohort, *rest = jax.tree.map(lambda leaf: trees.pad_rows(leaf, width), stacks)
    return Round(round.params, cohort - 1, rest[0], rest[1], round.index, rest[2])


@jax.jit
def _carried(directions: Array, shares: Array, changes: Array) -> Array:
    return (directions[0] + directions[1] + trees.matmul(shares, changes)).astype(directions.dtype)
