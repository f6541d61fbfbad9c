"""Ripple Shapley (Zeng et al.), and two variants of ours: every sample's value from one run."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.batching import batched_map
from fedjax_value.core.checks import InputError, check_choice, check_count, check_range
from fedjax_value.core.objective import as_validation
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.round import Round
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.sample_value import low_rank
from fedjax_value.sample_value.accounts import Accounts, Past, SampleValues, fold, when
from fedjax_value.sample_value.client import ClientSide
from fedjax_value.sample_value.held_out import DropTerm
from fedjax_value.sample_value.prices import live_prices
from fedjax_value.training.checkpoint import as_checkpoint, fingerprint
from fedjax_value.training.fedavg import FedAvg, State
from fedjax_value.training.history import Report
from fedjax_value.training.loop import simulate

VARIANTS = ("corrected", "sweep", "published")
_SETTINGS = ("variant", "depth", "rank", "subspace", "local", "exact_drop", "prices", "replay")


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


def ripple(
    fed: FedAvg,
    validation_set: Any,
    *,
    depth: int = 20,
    rank: int = 20,
    subspace: int = 50,
    variant: str = "corrected",
    validation: Literal["shared", "local"] = "shared",
    held_out: Clients | None = None,
    exact_drop: bool = False,
    prices: bool = False,
    track: Any = None,
    replay: bool | None = None,
) -> Ripple:
    """Ripple Shapley as pure functions, to follow a training loop of your own.

    A sample's value estimates how much the validation loss, summed over the rounds, would rise if
    its weight were 0. The clients must train by plain SGD, unweighted, and be averaged by size.

    Args:
        fed: From `fv.fedavg`.
        validation_set: `(x_val, y_val)`.
        depth: For how many rounds an effect is followed, its own included.
        rank: Eigenpairs in each sketch of the curvature.
        subspace: Directions in the shared basis.
        variant: "corrected" is best at finding bad labels. "sweep" is the cheapest and the
            nearest to retraining; it ignores `rank` and `subspace`. "published" is the paper's.
        validation: For "published": "local" takes the drop term on each client's own data.
        held_out: Those data, under the same ids. Without them, "local" weights the shared rows to
            each client's mix of labels.
        exact_drop: For "published": take Eq. 5's differences themselves, not their slopes.
        prices: Keep `state.prices` live, which holds `depth` rounds of updates. Not for "sweep".
        track: Positions of samples whose `trajectories` to keep. Not for "sweep".
        replay: For "corrected": train once more, to take each sample's gradient at its own steps.
            False takes it near the client's final model, in about half the time. None replays
            only for `track`, for `prices`, which the values then add up to, and for a model with
            a training mode, such as dropout.
    """
    if fed.local.optimizer is not None or fed.local.proximal is not None:
        raise InputError(
            "Ripple Shapley's formulas assume plain SGD: leave optimizer and proximal at None and "
            "set learning_rate, or use fv.exact_influence, which takes any optimiser"
        )
    check_choice("variant", variant, VARIANTS)
    check_choice("validation", validation, ("shared", "local"))
    if variant != "published" and (validation == "local" or exact_drop):
        raise InputError('validation="local" and exact_drop are for variant="published"')
    if held_out is not None and validation != "local":
        raise InputError('held_out is for validation="local"')
    if variant == "sweep" and (prices or track is not None):
        raise InputError('variant="sweep" gives no prices or trajectories: use "corrected"')
    needed = variant == "published" or track is not None
    if replay is None:
        better = prices or fed.local.model.train_apply is not None
        replay = needed or (better and variant == "corrected")
    if (variant == "sweep") if replay else needed:
        raise InputError('"sweep" never replays, and "published" and track= always do')
    return Ripple(
        fed,
        as_validation(validation_set),
        held_out,
        None if track is None else jnp.asarray(track, int).ravel(),
        variant,
        check_count("depth", depth),
        check_count("rank", rank),
        check_count("subspace", subspace),
        validation == "local",
        exact_drop,
        prices,
        replay,
    )


def ripple_shapley(
    fed: FedAvg,
    params: PyTree,
    clients: Clients,
    validation_set: Any,
    key: Array,
    *,
    rounds: int = 20,
    depth: int = 20,
    rank: int = 20,
    subspace: int = 50,
    variant: str = "corrected",
    on_round: Callable[[Report], Any] | None = None,
    checkpoint: Any = None,
    **options: Any,
) -> SampleValues:
    """Train as `fv.simulate` does, and value every sample. `fv.ripple` describes the options."""
    depth = min(check_count("depth", depth), check_count("rounds", rounds))
    method = ripple(
        fed, validation_set, depth=depth, rank=rank, subspace=subspace, variant=variant, **options
    )
    method = dataclasses.replace(method, in_place=True)  # No earlier state is read again.
    follower: Any = types.SimpleNamespace(
        kept=method.init(fed.init(params, key), clients, rounds=rounds)
    )

    def follow(report: Report) -> Any:
        follower.kept = method.step(follower.kept, clients, report.round, report.state)
        return on_round(report) if on_round else None

    if checkpoint is not None:
        settings = {name: getattr(method, name) for name in _SETTINGS}
        data = fingerprint((method.data, method.held_out, method.track))
        checkpoint = as_checkpoint(checkpoint).including(
            follower, rounds=rounds, validation=data, **settings
        )
    run = simulate(fed, params, clients, key, rounds=rounds, on_round=follow, checkpoint=checkpoint)
    return dataclasses.replace(method.finalize(follower.kept, clients), history=run.history)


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
