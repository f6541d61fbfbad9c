"""A local optimiser as a learning rate for each parameter, found by probing it.

The optimiser is fed the gradients of some of the client's batches. Beside it runs its response to a
constant nudge of every gradient. For momentum that builds up to η/(1 − β). For Adam it comes to
η/√v where the gradients are mostly noise, and to less where they agree: Adam ignores their scale.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, is_concrete
from fedjax_value.core.trees import PyTree
from fedjax_value.sample_value.client import ClientSide
from fedjax_value.training.local import LocalTraining, Task

# The probe takes one epoch, or so many steps if that is more: momentum needs them to build up.
_LEAST_STEPS = 32


def of_client(side: ClientSide, item: tuple[Task, PyTree]) -> Float[Array, " d"]:
    """Each parameter's rate, as a mean over the steps in which it had a gradient.

    The gradients are taken along the straight way from the global model to the client's final one.
    """
    (task, update), local = item, side.local
    optimizer, trained = _optimizer(local), side.trainable(side.params)
    steps = local.steps(task.size)
    count = jnp.minimum(steps, jnp.maximum(steps // local.epochs, _LEAST_STEPS))
    ones = jax.tree.map(jnp.ones_like, trained)

    def advance(step: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, nudged, total, weight = carry
        batch = local.batch(side.clients, task, step, None)
        params = trees.shift(side.params, jax.tree.map(lambda u: step / count * u, update))
        gradient = jax.grad(lambda p: local.losses(p, params, batch)[0].sum())(
            side.trainable(params)
        )
        state, nudged, rate = _response(optimizer, trained, (gradient, state), (ones, nudged))
        # Later steps count for more, as they stand for the rest of the round too.
        energy = jax.tree.map(lambda g: (step + 1) * trees.widen(g) ** 2, gradient)
        total = jax.tree.map(lambda t, e, r: t + e * r, total, energy, rate)
        return state, nudged, total, jax.tree.map(jnp.add, weight, energy)

    state, zeros = optimizer.init(trained), optax.tree.zeros_like(jax.tree.map(trees.widen, ones))
    first = state, optax.tree.zeros_like(trees.floats(state, state)), zeros, zeros
    *_, total, weight = jax.lax.fori_loop(0, count, advance, first)
    return jnp.maximum(trees.ratio(trees.ravel(total), trees.ravel(weight)), 0)


def check(local: LocalTraining, params: PyTree) -> None:
    """Refuse an optimiser that mixes the parameters' gradients, since it has no such rates."""
    try:
        apart = _treats_apart(local, local.model.trainable_part(params))
    except (TypeError, ValueError):  # It wants the loss too, as a line search does.
        apart = False
    if is_concrete(apart) and not apart:
        raise InputError(
            'variant="sweep" needs an optimiser that treats each parameter by itself, as momentum, '
            "Adam and RMSProp do: use fv.exact_influence, which takes any"
        )


def _response(
    optimizer: Any, trained: PyTree, point: tuple[PyTree, PyTree], nudges: tuple[PyTree, PyTree]
) -> tuple[PyTree, PyTree, PyTree]:
    """One step from a gradient and a state: the next state, its tangent, and minus the step's."""
    gradient, state = point

    def step(gradient: PyTree, part: PyTree) -> tuple[tuple[PyTree, PyTree], PyTree]:
        change, after = optimizer.update(gradient, trees.overlay(state, part), trained)
        part = trees.cast_like(part, trees.floats(state, after))  # A loop's types must stay.
        return (change, part), trees.overlay(after, part)

    point = gradient, trees.floats(state, state)
    _, (change, nudged), after = jax.jvp(step, point, nudges, has_aux=True)
    # Adam's root has no slope at 0, where a parameter has had no gradient.
    rate = jax.tree.map(lambda c: jnp.where(jnp.isfinite(c), -trees.widen(c), 0), change)
    return after, nudged, rate


@jax.jit
def _treats_apart(local: LocalTraining, trained: PyTree) -> Array:
    """Whether flipping some of a nudge's signs flips just those of the response."""
    optimizer, flat = _optimizer(local), trees.ravel(trained)
    noise = jax.random.normal(jax.random.key(0), flat.shape, flat.dtype)
    signs, state = jnp.where(noise > 0, 1, -1), optimizer.init(trained)
    still, zeros = optax.tree.zeros_like((trees.floats(state, state), trained))
    state = _response(optimizer, trained, (trees.unravel(trained, noise), state), (zeros, still))[0]

    def response(nudge: Array) -> Array:  # At a gradient of 0, which no clipping mixes.
        nudges = trees.unravel(trained, nudge), still
        return trees.ravel(_response(optimizer, trained, (zeros, state), nudges)[2])

    plain, flipped = response(signs**2), response(signs)
    return jnp.abs(plain - signs * flipped).max() <= 0.01 * jnp.abs(plain).max()


def _optimizer(local: LocalTraining) -> Any:
    return local.optimizer(local.learning_rate) if callable(local.optimizer) else local.optimizer
