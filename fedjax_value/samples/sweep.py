"""Ripple Shapley by a backward sweep (ours). It has no shared subspace.

A direction u gathers the validation gradients, from the window's newest round to its oldest. In
each round, a few Lanczos steps *started at u* tell how each client's training damps it. That is the
only direction whose damping matters, so a few steps are enough. A client's optimiser enters as a
rate for each parameter, and the server's is differentiated exactly.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from fedjax_value.core import trees
from fedjax_value.core.round import Round
from fedjax_value.core.trees import PyTree, matmul
from fedjax_value.data.clients import Clients
from fedjax_value.samples import damping, optimizers, window
from fedjax_value.samples import optimizers as server_side
from fedjax_value.samples.accounts import Past, SampleValues, fold, when
from fedjax_value.samples.client import ClientSide
from fedjax_value.samples.window import Options, RippleState
from fedjax_value.training.fedavg import FedAvg, State
from fedjax_value.training.local import Task
from fedjax_value.training.server import ServerStep

TAKES: set[str] = set()
"""The options of `fv.ripple` that apply."""


def replays(options: Options) -> tuple[bool, ...]:
    """The choices for `replay`. Every gradient is taken near the client's final model."""
    return (False,)


def init(options: Options, server: State, clients: Clients, width: int, rounds: int) -> RippleState:
    """A blank window, with room for what the optimisers need."""
    fed = options.fed
    trained = fed.local.model.trainable_part(server.params)
    taken = server_side.blank(fed, server, trained)
    vectors = options.depth * -(-trees.size(taken) // options.dimension(server))
    state = window.empty(options, server, clients, width, rounds, vectors)
    blank = dataclasses.replace(state.blank, taken=taken)
    if fed.local.optimizer is not None:
        optimizers.check(fed.local, server.params)
        if blank.updates is not None:
            blank = dataclasses.replace(blank, rates=jnp.tile(blank.gradient, (width, 1)))
    return dataclasses.replace(state, blank=blank, window=(blank,) * options.depth)


def step(
    options: Options, state: RippleState, clients: Clients, round: Round, server: State
) -> RippleState:
    """Once the window is full, sweep it and settle its older half."""
    state, _ = window.admit(options, state, clients, round, server)
    past, side = state.window[-1], options.side(state, clients, state.window[-1])
    if state.blank.rates is not None:
        own = options.each(Partial(optimizers.of_client, side), (past.tasks, past.sent), past)
        past = dataclasses.replace(past, rates=own)
    if state.blank.taken is not None:
        past = dataclasses.replace(past, taken=server_side.taken(round, state.blank.taken[1]))
    state = dataclasses.replace(state, window=(*state.window[:-1], past))
    half = functools.partial(_sweep, options, clients, (options.depth + 1) // 2)
    return when(state.window[0].live, half, state)


def finalize(options: Options, state: RippleState, clients: Clients) -> SampleValues:
    """One more sweep settles all that is left."""
    return window.values(_sweep(options, clients, options.depth, state), clients)


def _sweep(options: Options, clients: Clients, count: int, state: RippleState) -> RippleState:
    """Go through the window backwards, and settle its oldest `count` rounds."""

    def back(carry: tuple[Any, ...], item: tuple[Past, Any]) -> tuple[Any, ...]:
        past, settle = item

        def visit(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            later, of_state, accounts = carry
            side = options.side(state, clients, past)
            directions, rest = jnp.stack([past.gradient, later]), None
            if past.taken is not None:
                directions, rest, of_state = _served(options.fed, side, past, directions, of_state)
            work = Partial(_visit, side, directions, settle)
            earnings, changes = options.each(work, (past.tasks, past.sent, past.rates), past)
            later = _carried(directions, past.shares, changes, rest)
            return later, of_state, when(settle, lambda a: a.credit(past, earnings), accounts)

        return when(past.live, visit, carry)

    items = [(past, np.bool_(age < count)) for age, past in enumerate(state.window)]
    last = state.blank.gradient, server_side.unfelt(state.server.server_state), state.accounts
    *_, accounts = fold(back, last, items[::-1])
    rounds = (state.blank,) * count + state.window[count:]
    return dataclasses.replace(state, accounts=accounts, window=rounds)


@jax.jit
def _served(
    fed: FedAvg, side: ClientSide, past: Past, directions: Float[Array, "2 d"], of_state: PyTree
) -> tuple[Float[Array, "2 d"], Float[Array, " d"], PyTree]:
    """`server.pulled_back` for both directions. What the optimiser's state carries on is ripple."""
    state, mean = past.taken
    step = ServerStep(side.trainable(side.params), state, fed.server_optimizer)

    def pull(direction: Array, of_state: PyTree) -> tuple[PyTree, ...]:
        adjoint = trees.unravel(mean, direction)
        return server_side.pulled_back(step, mean, past.shares, adjoint, of_state)

    drop, ripple = pull(directions[0], server_side.unfelt(state)), pull(directions[1], of_state)
    _, rest, of_state = jax.tree.map(jnp.add, drop, ripple)
    return jnp.stack([trees.ravel(drop[0]), trees.ravel(ripple[0])]), trees.ravel(rest), of_state


def _visit(
    side: ClientSide,
    directions: Float[Array, "2 d"],
    settle: Array,
    item: tuple[Task, PyTree, Array | None],
) -> tuple[Float[Array, "capacity 2"], Float[Array, " d"]]:
    """One client's part, given the round's gradient and the later ones' fold, whose sum is u.

    Returns its samples' drop and ripple terms if `settle`, and (J_k − I)·u.
    """
    local, own = side.local, item[2]
    arguments = side, (item[0], side.update(*item[:2])), directions, settle
    if local.optimizer is not None:
        own = optimizers.of_client(*arguments[:2]) if own is None else own
        return damping.on_average(*arguments, damping.SCALED, own)
    if local.proximal is not None:
        return damping.on_average(*arguments, damping.PLAIN)
    return damping.in_order(*arguments)


@jax.jit
def _carried(directions: Array, shares: Array, changes: Array, rest: Array | None) -> Array:
    """J·u, with J = Σ α_k J_k, and the `rest` that goes past the clients."""
    carried = directions[0] + directions[1] + matmul(shares, changes)
    return (carried if rest is None else carried + rest).astype(directions.dtype)
