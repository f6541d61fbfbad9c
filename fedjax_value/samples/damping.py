"""What a client's own training does to a direction u: a few Lanczos steps that start at u.

Along an eigenvector of the client's Hessian, S steps of SGD leave (1 − ηλ)^S of a change. Only the
eigenvectors that u has a part in matter, and a Krylov space that starts at u finds those first. An
optimiser with a rate P for each parameter acts as SGD of rate 1 does, in coordinates scaled by √P.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fedjax_value.core import trees
from fedjax_value.core.trees import PyTree, matmul
from fedjax_value.samples.chain import many_steps
from fedjax_value.samples.client import ClientSide
from fedjax_value.samples.curvature import largest, short_lanczos
from fedjax_value.training.local import Task

# Lanczos steps, and the samples that they see. Adam's rates spread the spectrum, so it needs more.
PLAIN, SCALED = (10, 40), (16, 128)
# So many of a round's last steps are taken in their real order.
_LAST_STEPS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Damping:
    """One client's round, along the Ritz vectors `rotation @ basis`.

    Attributes:
        values: Their Ritz values.
        reading: Turns a vector's products with the basis into its coordinates along them.
        before: Along each, 1 + this is left of a change that was there before the round.
        during: The same for a change that is made during it.
    """

    values: Float[Array, " s"]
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
        """From the Hessian at the global model plus the update, times `scale` on both sides."""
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
        inverse = inverse.at[0].add(
            jnp.eye(len(gram), dtype=gram.dtype)[0] - matmul(gram[0], inverse)
        )
        return cls(values, matmul(inverse, rotation.T), rotation, basis, before, during)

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


def in_order(
    side: ClientSide, item: tuple[Task, PyTree], directions: Float[Array, "2 d"], settle: Array
) -> tuple[Float[Array, "capacity 2"], Float[Array, " d"]]:
    """For plain SGD: the samples' terms if `settle`, and (J_k − I)·u, with u the directions' sum.

    Where the loss is sharply curved, only the round's last few steps leave a trace. So their
    samples get the damping of their own step, and all other steps share their mean. The difference
    counts as drop, since the later rounds have damped those directions out of the ripple's.
    """
    (task, update), local = item, side.local
    start, steps = directions[0] + directions[1], local.steps(task.size)
    late = jax.tree.map(lambda leaf: 0.75 * leaf, update)  # The later steps are damped least.
    own = Damping.at(start, side, (task, late), PLAIN)
    last, rate = jnp.minimum(steps, _LAST_STEPS), local.learning_rate
    kept = 1 + many_steps(own.values, rate, 1)[0]
    early = kept**last * (1 + many_steps(own.values, rate, steps - last)[1])
    early = jnp.where(steps > last, early, 1 + own.during)
    felt, change = dataclasses.replace(own, during=early - 1).of(directions)
    along = matmul(matmul(own.basis, start), own.reading)
    params = side.before_last_step(task, update)

    def add(age: Array, terms: Array) -> Array:
        batch = local.batch(side.clients, task, jnp.maximum(steps - 1 - age, 0), None)
        extra = matmul(matmul((kept**age - early) * along, own.rotation), own.basis)
        slopes = side.slopes(params, batch, trees.unravel(side.trainable(params), extra))
        slots = jnp.where(batch.mask & (age < last), batch.rows - task.start, side.capacity)
        return terms.at[slots, 0].add(slopes.astype(terms.dtype), mode="drop")

    terms = side.final_terms(task, update, felt, settle)
    return jax.lax.fori_loop(0, largest(settle * last), add, terms), change


def on_average(
    side: ClientSide,
    item: tuple[Task, PyTree],
    directions: Float[Array, "2 d"],
    settle: Array,
    size: tuple[int, int],
    rates: Float[Array, " d"] | None = None,
) -> tuple[Float[Array, "capacity 2"], Float[Array, " d"]]:
    """`in_order`, with one damping for all the steps, and for an optimiser with these `rates`."""
    if rates is None:
        felt, change = Damping.at(directions[0] + directions[1], side, item, size).of(directions)
    else:
        side = dataclasses.replace(side, local=dataclasses.replace(side.local, learning_rate=1.0))
        scaled = (scale := jnp.sqrt(rates)) * directions
        felt, change = Damping.at(scaled[0] + scaled[1], side, item, size, scale).of(scaled)
        felt, change = scale * felt, trees.ratio(change, scale)
    if (local := side.local).proximal is not None:  # The global model also anchors every step.
        pull = local.proximal * local.learning_rate * local.steps(item[0].size)
        change += pull * (felt[0] + felt[1])
    return side.final_terms(*item, felt, settle), change
