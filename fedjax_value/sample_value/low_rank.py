"""The server's side of the `published` and `corrected` variants: a shared subspace and its chain.

The window holds the last `depth` rounds. When a round becomes the oldest, the later gradients are
folded into one direction, and its clients measure their samples against it.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from fedjax_value.core import trees, wide
from fedjax_value.core.batching import batched_map
from fedjax_value.core.checks import is_concrete
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.trees import matmul
from fedjax_value.sample_value.accounts import Past
from fedjax_value.sample_value.chain import carry_forward, many_steps, ripple_chain
from fedjax_value.sample_value.client import ClientSide
from fedjax_value.sample_value.lanczos import top_factors
from fedjax_value.sample_value.subspace import Subspace

CURVATURE_SAMPLES = 200


def lanczos_steps(rank: int) -> int:
    """Half as many again as the pairs wanted, since the last Ritz pairs are the poorest."""
    return rank + (rank + 1) // 2


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Curvature:
    """The window's Jacobians, from its oldest round to its newest.

    Attributes:
        cores: J − I for each round, in the current basis.
        damping: The same for what the rest of a sample's own round does to it.
        published: Whether directions outside the subspace are dropped, as in the paper's Eq. 17.
    """

    subspace: Subspace
    cores: Float[Array, "depth m m"]
    damping: Float[Array, "depth m m"]
    published: bool = dataclasses.field(metadata=STATIC)

    @classmethod
    def empty(cls, depth: int, size: int, dimension: int, published: bool) -> "Curvature":
        """Identity Jacobians, in an empty subspace."""
        zeros = jnp.zeros((depth, size, size))
        return cls(Subspace.empty(size, dimension), zeros, zeros, published)

    def observe(self, side: ClientSide, past: Past, rank: int, in_place: bool) -> "Curvature":
        """Take in the newest round, and forget the oldest. `in_place` uses up this one's basis."""
        if self.published:
            sketch = Partial(_own_sketch, side, _Rank(rank))
            values, vectors = batched_map(sketch, past.tasks, side.local.execution, cost=past.cost)
            vectors, rotation = vectors.reshape(values.size, -1), None
            values = (past.shares[:, None] * values).ravel()
            before, during = -side.local.learning_rate * values, 0 * values
        else:
            shared = _shared_sketch(side, past, rank, _widest_draw(past))
            values, rotation, vectors, before, during = shared
        absorb = _absorb_in_place if in_place else Subspace.absorb
        subspace, turn, new = absorb(self.subspace, vectors, values, rotation=rotation)
        cores, damping = (
            _pushed(self.cores, turn, new, before),
            _pushed(self.damping, turn, new, during),
        )
        return Curvature(subspace, cores, damping, self.published)

    def idle(self) -> "Curvature":
        """Move the window on by a round in which nothing happens."""
        return dataclasses.replace(self, cores=_aged(self.cores), damping=_aged(self.damping))

    @jax.jit
    def directions(self, gradients: tuple[Array, ...]) -> Float[Array, "2 d"]:
        """What the oldest round's samples are measured against, for drop and for ripple."""
        basis, (first, *later) = self.subspace.basis, gradients
        inside = wide.products(gradients, [basis])
        folded = ripple_chain(self.cores.at[0].set(0), inside.at[0].set(0))[0]
        # What is kept whole, and its coordinates. `published` drops what the subspace lacks.
        whole = jnp.stack([first, sum([] if self.published else later, 0 * first)])
        kept = jnp.stack([inside[0], inside[1:].sum(0) * (not self.published)])
        wanted = jnp.stack([inside[0], folded])
        return whole + wide.combined(wanted + matmul(wanted, self.damping[0]) - kept, [basis])

    @jax.jit
    def by_depth(
        self, gradients: tuple[Array, ...], pushes: Float[Array, "k d"]
    ) -> Float[Array, "k depth"]:
        """−g_{t+r}ᵀ P_{t,r} b for each change b made in the oldest round, and each depth r."""
        basis, stack = self.subspace.basis, jnp.stack(gradients)
        pushes += matmul(matmul(matmul(pushes, basis.T), self.damping[0]), basis)
        start = matmul(pushes, basis.T)
        carried, inside = carry_forward(self.cores.at[0].set(0), start), matmul(stack, basis.T)
        within = (carried * inside[:, None]).sum(-1).T
        if self.published:
            return -within.at[:, 0].set(0)
        return -(matmul(pushes, stack.T) - matmul(start, inside.T) + within)

    @jax.jit
    def newest_gradient(self, gradient: Float[Array, " d"]) -> Float[Array, "depth d"]:
        """Pᵀ·gradient for each round of the window: what its updates are priced against now."""
        inside = matmul(self.subspace.basis, gradient)
        only_last = jnp.zeros(self.cores.shape[:2]).at[-1].set(inside)
        folded = ripple_chain(self.cores, only_last)[1:]
        if self.published:
            return jnp.vstack([matmul(folded, self.subspace.basis), gradient])
        return jnp.vstack([gradient + matmul(folded - inside, self.subspace.basis), gradient])


_absorb_in_place = jax.jit(Subspace.absorb, donate_argnums=0)


@jax.jit
def _aged(cores: Array) -> Array:
    return jnp.roll(cores, -1, 0).at[-1].set(0)


@jax.jit
def _pushed(cores: Array, turn: Array, new: Array, effects: Array) -> Array:
    """The window's cores in the new basis, with the newest round's at the end."""
    return _aged(matmul(matmul(turn, cores), turn.T)).at[-1].set(matmul(new * effects, new.T))


@jax.tree_util.register_static
class _Rank(int):
    """A count that stays static inside a `Partial`."""


def _own_sketch(side: ClientSide, rank: int, task: Any) -> tuple[Array, Array]:
    return side.sketch(task, int(rank), lanczos_steps(rank), CURVATURE_SAMPLES)


def _widest_draw(past: Past) -> int:
    """Room for a client's part of the curvature samples, in one of a few sizes.

    Empty slots and excluded clients leave their part to the others. Under `jit` they cannot.
    """
    count = len(past.shares)
    if (
        is_concrete(past.shares)
        and (live := int(np.count_nonzero(np.asarray(past.shares)))) < count
    ):
        count = 1 << max(live.bit_length() - 1, 0)
    return -(-CURVATURE_SAMPLES // count)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _shared_sketch(side: ClientSide, past: Past, rank: int, samples: int) -> tuple[Array, ...]:
    """One Lanczos run on Σ α_k H_k, each at its client's final model; and the round's effects."""
    limit, local = -(-CURVATURE_SAMPLES // jnp.maximum((past.shares > 0).sum(), 1)), side.local

    def matvec(vector: Array) -> Array:
        products = batched_map(
            lambda item: side.curvature(item[0], item[1], samples, limit)(vector),
            (past.tasks, past.updates),
            local.execution,
            cost=past.cost,
        )
        return matmul(past.shares, products)

    # The run's start must not depend on who else takes part, or on their order.
    key = jax.random.fold_in(jax.random.key(0), past.index)
    values, rotation, basis = top_factors(matvec, past.gradient, rank, lanczos_steps(rank), key)
    effects = many_steps(values, local.learning_rate, local.steps(past.tasks.size)[:, None])
    return values, rotation, basis, *trees.mix(past.shares, effects)
