"""What a client's own training does to a direction u: a few Lanczos steps that start at u.

Along an eigenvector of the client's Hessian, S steps of SGD leave (1 − ηλ)^S of a change. Only the
eigenvectors that u has a part in matter, and a Krylov space that starts at u finds those first. An
optimiser with a rate P for each parameter acts as SGD of rate 1 does, in coordinates scaled by √P.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from fedjax_value.core import trees
from fedjax_value.core.trees import PyTree, matmul
from fedjax_value.sample_value.chain import many_steps
from fedjax_value.sample_value.client import ClientSide
from fedjax_value.sample_value.lanczos import short_lanczos
from fedjax_value.training.local import Task

# Lanczos steps, and the samples that they see. Adam's rates spread the spectrum, so it needs more.
PLAIN, SCALED = (10, 40), (16, 128)


@dataclasses.dataclass(frozen=True, eq=False)
class Damping:
    """One client's round, along the Ritz vectors `rotation @ basis`.

    Attributes:
        reading: Turns a vector's products with the basis into its coordinates along them.
        before: Along each, 1 + this is left of a change that was there before the round.
        during: The same for a change that is made during it.
    """

    reading: Float[Array, "s s"]
    rotation: Float[Array, "s s"]
    basis: Float[Array, "s d"]
    before: Float[Array, " s"]
    during: Float[Array, " s"]

    @classmethod
    def at(
        cls,
        start: Float[Array, " d"],
        side: ClientSide,
        item: tuple[Task, PyTree],
        size: tuple[int, int],
        scale: Array | None = None,
    ) -> "Damping":
        """From the Hessian at the client's final model, times `scale` on both sides."""
        (task, update), (steps, samples), local = item, size, side.local
        hessian = side.curvature(task, update, samples)

        def matvec(vector: Array) -> Array:
            vector = vector if scale is None else scale * vector
            image = hessian(vector)
            image = image if local.proximal is None else image + local.proximal * vector
            return image if scale is None else scale * image

        values, rotation, basis = short_lanczos(matvec, start, steps)
        before, during = many_steps(values, local.learning_rate, local.steps(task.size))
        if scale is not None:  # Momentum keeps steps stable that are too long for plain SGD.
            during = (1 + during) / jnp.maximum(values, 1) - 1
        # The basis is only nearly orthogonal, or repeats itself. `start` must read as its row 0.
        gram = matmul(basis, basis.T)
        inverse = jnp.linalg.pinv(gram, rtol=1e-4, hermitian=True)
        inverse = inverse.at[0].add(jnp.eye(len(gram))[0] - matmul(gram[0], inverse))
        return cls(matmul(inverse, rotation.T), rotation, basis, before, during)

    def of(self, directions: Float[Array, "c d"]) -> tuple[Float[Array, "c d"], Float[Array, " d"]]:
        """Each direction as the round's samples feel it, and (J_k − I) times their sum."""
        along = matmul(matmul(directions, self.basis.T), self.reading)
        effects = jnp.vstack([self.during * along, self.before * along.sum(0)])
        changes = matmul(matmul(effects, self.rotation), self.basis)
        return directions + changes[:-1], changes[-1]

    def left_of(self, change: Float[Array, " d"]) -> Float[Array, " d"]:
        """What the round leaves of a change that is made during it: the transpose of `of`."""
        along = self.during * matmul(self.rotation, matmul(self.basis, change))
        return change + matmul(matmul(self.reading, along), self.basis)


def through_training(
    side: ClientSide,
    item: tuple[Task, PyTree],
    directions: Float[Array, "2 d"],
    size: tuple[int, int],
    rates: Float[Array, " d"] | None = None,
) -> tuple[Float[Array, "2 d"], Float[Array, " d"]]:
    """`Damping.of` for two directions whose sum is u.

    With `rates`, the side's learning rate must be 1, and the directions come back times the rates.
    """
    local, scale = side.local, None if rates is None else jnp.sqrt(rates)
    scaled = directions if scale is None else scale * directions
    felt, change = Damping.at(scaled[0] + scaled[1], side, item, size, scale).of(scaled)
    if scale is not None:
        felt, change = scale * felt, trees.ratio(change, scale)
    if local.proximal is not None:  # The global model is also the anchor of every step.
        pull = local.proximal * local.learning_rate * local.steps(item[0].size)
        change += pull * (felt[0] + felt[1])
    return felt, change
