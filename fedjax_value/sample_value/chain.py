"""Products of round Jacobians, inside the subspace. A core is an m×m matrix J − I."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fedjax_value.core.trees import matmul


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
