"""Ripple Shapley's progressive subspace: one small basis for the curvature of many rounds."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from fedjax_value.core import trees, wide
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
        gram = matmul(matmul(mixing, wide.products(joint, joint)), mixing.T)
        lengths, axes = jnp.linalg.eigh(gram)
        frame = (axes * jnp.where(lengths > _DEPENDENT, jax.lax.rsqrt(lengths), 0)).T
        weighted = matmul(frame, gram) * jnp.append(memory * self.strengths, jnp.abs(weights))
        turn, strengths, _ = jnp.linalg.svd(weighted)
        used = strengths[:size] > 1e-6 * strengths[0]
        recipe = trees.keep_rows(used, matmul(turn[:, :size].T, frame))
        coordinates = matmul(recipe, gram)
        moved = Subspace(wide.combined(matmul(recipe, mixing), joint), strengths[:size] * used)
        return moved, coordinates[:, :size], coordinates[:, size:]
