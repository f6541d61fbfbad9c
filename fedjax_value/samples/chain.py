"""Ripple Shapley's progressive subspace, and the chain of round Jacobians in it, as m×m cores."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from fedjax_value.core import trees
from fedjax_value.core.records import pytree
from fedjax_value.core.trees import matmul

# Directions whose squared length in the joint frame is below this are dependent on the others.
_DEPENDENT = 1e-5


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Subspace:
    """At most m orthonormal directions in d dimensions.

    Attributes:
        basis: The directions, as rows. Unused rows are zeros.
        strengths: How much curvature has been seen along each.
    """

    basis: Float[Array, "m d"]
    strengths: Float[Array, " m"]

    @classmethod
    def empty(cls, size: int, dimension: int) -> "Subspace":
        """Room for `size` directions."""
        return cls(jnp.zeros((size, dimension)), jnp.zeros(size))

    @jax.jit
    def absorb(
        self,
        vectors: Float[Array, "s d"],
        weights: Float[Array, " k"],
        *,
        memory: float = 0.975,
        rotation: Float[Array, "k s"] | None = None,
    ) -> tuple["Subspace", Float[Array, "m m"], Float[Array, "m k"]]:
        """Keep the top m singular directions of the weighted old basis and new unit vectors.

        Keeping the first m columns of a QR would freeze the basis once it was full. Old strengths
        shrink by `memory`, so that a direction fades in some 20 rounds unless it is seen again.
        With `rotation`, the new vectors are `rotation @ vectors`, and are never formed.

        Returns:
            The new subspace; T = Q_new Q_oldᵀ, by which an old core C becomes T C Tᵀ; and the
            coordinates B of the new vectors in the new basis.
        """
        size, joint = len(self.basis), [self.basis, vectors]
        rotation = jnp.eye(len(vectors)) if rotation is None else rotation
        mixing = block_diag(jnp.eye(size), rotation)
        # The weights stay out of this Gram matrix, where they would be squared and lose the weak
        # directions to rounding.
        gram = matmul(matmul(mixing, trees.products(joint, joint)), mixing.T)
        lengths, axes = jnp.linalg.eigh(gram)
        frame = (axes * jnp.where(lengths > _DEPENDENT, jax.lax.rsqrt(lengths), 0)).T
        weighted = matmul(frame, gram) * jnp.append(memory * self.strengths, jnp.abs(weights))
        turn, strengths, _ = jnp.linalg.svd(weighted)
        used = strengths[:size] > 1e-6 * strengths[0]
        recipe = trees.keep_rows(used, matmul(turn[:, :size].T, frame))
        coordinates = matmul(recipe, gram)
        moved = Subspace(trees.combined(matmul(recipe, mixing), joint), strengths[:size] * used)
        return moved, coordinates[:, :size], coordinates[:, size:]


@jax.jit
def ripple_chain(
    cores: Float[Array, "r m m"], gradients: Float[Array, "r m"]
) -> Float[Array, "r m"]:
    """Fold later gradients back through the rounds between.

    With J_s = I + `cores[s]`, and `gradients[s]` taken after round s, row s of the result is
    Σ_{t≥s} (J_t ⋯ J_s)ᵀ gradients[t]: how the summed loss responds to a change before round s.
    """
    chex.assert_shape(cores, (*gradients.shape, gradients.shape[-1]))

    def back(later: Array, round: tuple[Array, Array]) -> tuple[Array, Array]:
        core, gradient = round
        total = later + gradient
        total += matmul(total, core)
        return total, total

    start = jnp.zeros(cores.shape[1], gradients.dtype)
    return jax.lax.scan(back, start, (cores, gradients), reverse=True)[1]


@jax.jit
def carry_forward(
    cores: Float[Array, "r m m"], changes: Float[Array, "k m"]
) -> Float[Array, "r k m"]:
    """Row s is J_s ⋯ J_0 times each change: what is left of it after round s."""

    def forward(changes: Array, core: Array) -> tuple[Array, Array]:
        changes += matmul(changes, core.T)
        return changes, changes

    return jax.lax.scan(forward, changes, cores)[1]


def many_steps(
    eigenvalues: Float[Array, "*k"], rate: Array, steps: Array | int
) -> tuple[Float[Array, "*k"], Float[Array, "*k"]]:
    """What S steps of SGD do along an eigenvector, with x = ηλ: e = (1 − x)^S − 1 and o.

    1 + e is left of a change that was there before the round. 1 + o = −e/(Sx) is left, on average,
    of a change that is made during it. Negative curvature is taken as none.
    """
    x, steps = jnp.clip(rate * eigenvalues, 1e-9, 1 - 1e-6), jnp.maximum(steps, 1)
    e = jnp.expm1(steps * jnp.log1p(-x))
    return e, -e / (steps * x) - 1
