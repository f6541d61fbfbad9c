"""Ripple Shapley as Zeng et al. give it. Lines are those of their Algorithm 1.

One thing is in another order. Their line 15 pays every round of the window a little after each new
round, which needs the samples' gradients kept. The sum is linear in those, so here the later
gradients are folded into one direction, and a round is paid once, as it leaves the window.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float

from fedjax_value.core import trees
from fedjax_value.core.records import Static
from fedjax_value.core.round import Round
from fedjax_value.core.trees import PyTree, matmul
from fedjax_value.data.clients import Clients
from fedjax_value.samples import low_rank, window
from fedjax_value.samples.accounts import SampleValues, when
from fedjax_value.samples.client import ClientSide
from fedjax_value.samples.curvature import top_pairs
from fedjax_value.samples.low_rank import CURVATURE_SAMPLES, Curvature
from fedjax_value.samples.window import DropTerm, Options, RippleState
from fedjax_value.training.fedavg import State
from fedjax_value.training.local import Batch, Task

TAKES = {"local", "exact_drop", "prices", "track"}
"""The options of `fv.ripple` that apply."""


def replays(options: Options) -> tuple[bool, ...]:
    """The choices for `replay`, with the default first. Eq. 9 is taken at a sample's own steps."""
    return (True,)


def init(options: Options, server: State, clients: Clients, width: int, rounds: int) -> RippleState:
    """Before line 1. Each client of a round brings a sketch of its own."""
    state = low_rank.empty(options, server, clients, width, rounds, sketches=width)
    data = options.data, clients, options.local, options.held_out, options.exact_drop
    return dataclasses.replace(state, drop_term=DropTerm.of(*data))


def step(
    options: Options, state: RippleState, clients: Clients, round: Round, server: State
) -> RippleState:
    """Lines 2 to 16. Selection, training and FedAvg (lines 2, 4 and 9) have made `round`."""
    state, past = window.admit(options, state, clients, round, server)
    side = options.side(state, clients, past)

    # Line 5: each sample's local utility (Eq. 5). Line 9: times α_k, its drop term (Eqs. 6 and 7).
    utility = Partial(_local_utility, side, state.drop_term)
    accounts = state.accounts.credit(past, options.each(utility, (past.tasks, past.cohort), past))
    state = dataclasses.replace(state, accounts=accounts)
    if options.track is not None:
        trajectories = state.trajectories.at[:, 0].set(accounts.terms[options.track, 0])
        state = dataclasses.replace(state, trajectories=trajectories)

    # Line 6: each client's top eigenpairs (Eq. 14). The round's Hessian is Σ α_k H_k (Eq. 10).
    values, vectors = options.each(Partial(_sketch, side, Static(options.rank)), past.tasks, past)
    values, vectors = (past.shares[:, None] * values).ravel(), vectors.reshape(values.size, -1)

    # Lines 10 and 11: the shared basis Q (Eq. 15), and B = QᵀU (Eq. 16). The round's Jacobian is
    # I − η B Λ Bᵀ (Eqs. 11 and 17). The paper does not damp a sample within its own round.
    effects = -side.local.learning_rate * values
    state = low_rank.absorbed(options, state, side, (values, vectors, None, effects), _priced)

    return when(state.window[0].live, functools.partial(_propagate, options, clients), state)


def finalize(options: Options, state: RippleState, clients: Clients) -> SampleValues:
    """Line 18. The last rounds' sums in Eq. 13 end with the run."""
    return low_rank.wound_down(state, clients, functools.partial(_propagate, options, clients))


def _local_utility(side: ClientSide, term: DropTerm, item: tuple[Task, Array]) -> Array:
    """Eq. 5: what each sample's own part of each step takes off the validation loss.

    It is Eq. 4's slope, or with `term.exact` the difference of two losses.
    """
    (task, client), local = item, side.local
    data, weights = term.rows_of(client)

    def loss(trainable: PyTree, params: PyTree) -> Array:
        sums, counts = local.objective.by_sample(trainable, params, data)
        total = (weights * jnp.where(weights > 0, sums, 0)).sum()
        return trees.ratio(total, (weights * counts).sum())

    def earn(params: PyTree, batch: Batch) -> Array:
        trainable = side.trainable(params)
        if not term.exact:
            return side.slopes(params, batch, jax.grad(loss)(trainable, params))
        own = jax.jacrev(lambda p: local.losses(p, params, batch)[0])(trainable)
        steps = jax.tree.map(lambda gradient: -local.learning_rate * gradient, own)
        after = jax.lax.map(lambda step: loss(trees.shift(trainable, step), params), steps)
        return loss(trainable, params) - after

    return side.accumulate(earn, task, ())[:, None] * jnp.array([1, 0])  # Drop, and no ripple.


def _sketch(side: ClientSide, rank: Static, task: Task) -> tuple[Array, Array]:
    """Eq. 14: the top eigenpairs of the client's Hessian at the global model."""
    matvec = side.curvature(task, None, CURVATURE_SAMPLES)
    like, steps = trees.ravel(side.trainable(side.params)), low_rank.lanczos_steps(rank.value)
    return top_pairs(matvec, like, rank.value, steps, task.key)


def _propagate(options: Options, clients: Clients, state: RippleState) -> RippleState:
    """Lines 12 to 16: the ripple terms of the samples of the window's oldest round."""
    past, gradients = state.window[0], tuple(round.gradient for round in state.window)
    side = options.side(state, clients, past)
    earn = Partial(ClientSide.replay, side, _direction(state.curvature, gradients))
    earnings = options.each(earn, past.tasks, past) * jnp.array([0, 1])  # Ripple, and no drop.
    state = dataclasses.replace(state, accounts=state.accounts.credit(past, earnings))
    return low_rank.tracked(options, state, side, _by_depth)


@jax.jit
def _direction(curvature: Curvature, gradients: tuple[Array, ...]) -> Float[Array, "1 d"]:
    """Σ_r Q P_lowᵀ Qᵀ g_{t+r}: Eq. 19 without its last factor, summed as in Eq. 13.

    P_low is the chain of Eq. 18. Whatever lies outside the subspace is dropped (Eq. 17).
    """
    basis = curvature.subspace.basis
    return trees.combined(curvature.folded(trees.products(gradients, [basis]))[None], [basis])


@jax.jit
def _by_depth(curvature: Curvature, gradients: tuple[Array, ...], pushes: Array) -> Array:
    """Eq. 19 itself, for each depth r from 2."""
    start, inside = (matmul(jnp.stack(v), curvature.subspace.basis.T) for v in (pushes, gradients))
    return -curvature.carried(start, inside).at[:, 0].set(0)


@jax.jit
def _priced(curvature: Curvature, gradient: Array) -> Float[Array, "depth d"]:
    """What each round's updates are priced against now: Q P_lowᵀ Qᵀ g, and g for the newest."""
    basis = curvature.subspace.basis
    return jnp.vstack([matmul(curvature.folded_newest(matmul(basis, gradient)), basis), gradient])
