"""Ripple Shapley as Zeng et al. give it. Lines are those of their Algorithm 1.

One thing is in another order. Their line 15 pays every round of the window a little after each new
round, which needs the samples' gradients kept. The sum is linear in those, so here the later
gradients are folded into one direction, and a round is paid once, as it leaves the window.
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
from fedjax_value.core.checks import InputError
from fedjax_value.core.records import STATIC, Static, pytree
from fedjax_value.core.round import Round
from fedjax_value.core.trees import PyTree, matmul
from fedjax_value.data.clients import Clients
from fedjax_value.samples import chain, window
from fedjax_value.samples.chain import CURVATURE_SAMPLES, Curvature
from fedjax_value.samples.client import ClientSide
from fedjax_value.samples.curvature import top_pairs
from fedjax_value.samples.window import Options, RippleState, when
from fedjax_value.training.fedavg import State
from fedjax_value.training.local import Batch, Task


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
            rows = held_out.subset(clients.ids)
            return cls((rows.x, rows.y), rows.offsets, None, int(rows.sizes.max()), exact)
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


def init(options: Options, server: State, clients: Clients, width: int, rounds: int) -> RippleState:
    """Before line 1. Each client of a round brings a sketch of its own."""
    state = chain.empty(options, server, clients, width, rounds, sketches=width)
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
    state = chain.absorbed(options, state, side, (values, vectors, None, effects), _priced)

    return when(state.window[0].live, functools.partial(_propagate, options, clients), state)


def finalize(options: Options, state: RippleState, clients: Clients) -> RippleState:
    """Line 18. The last rounds' sums in Eq. 13 end with the run."""
    return chain.flush(state, functools.partial(_propagate, options, clients))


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
        gradients = jax.jacrev(lambda p: local.losses(p, params, batch)[0])(trainable)
        steps = jax.tree.map(lambda gradient: -local.learning_rate * gradient, gradients)
        after = jax.lax.map(lambda step: loss(trees.shift(trainable, step), params), steps)
        return loss(trainable, params) - after

    return side.accumulate(earn, task, ())[:, None] * jnp.array([1, 0])  # Drop, and no ripple.


def _sketch(side: ClientSide, rank: Static, task: Task) -> tuple[Array, Array]:
    """Eq. 14: the top eigenpairs of the client's Hessian at the global model."""
    matvec = side.curvature(task, None, CURVATURE_SAMPLES)
    like, steps = trees.ravel(side.trainable(side.params)), _lanczos_steps(rank.value)
    return top_pairs(matvec, like, rank.value, steps, task.key)


def _lanczos_steps(rank: int) -> int:
    """Half as many again as the pairs wanted, since the last Ritz pairs are the poorest."""
    return rank + (rank + 1) // 2


def _propagate(options: Options, clients: Clients, state: RippleState) -> RippleState:
    """Lines 12 to 16: the ripple terms of the samples of the window's oldest round."""
    past, gradients = state.window[0], tuple(round.gradient for round in state.window)
    side = options.side(state, clients, past)
    earn = Partial(ClientSide.replay, side, _direction(state.curvature, gradients))
    earnings = options.each(earn, past.tasks, past) * jnp.array([0, 1])  # Ripple, and no drop.
    state = dataclasses.replace(state, accounts=state.accounts.credit(past, earnings))
    return chain.tracked(options, state, side, _by_depth, Partial(ClientSide.push, side))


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
