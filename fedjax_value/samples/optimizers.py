"""The way back through optimisers: a client's, as a rate for each parameter, and the server's.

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
from fedjax_value.core.round import Round
from fedjax_value.core.trees import PyTree
from fedjax_value.samples.client import ClientSide
from fedjax_value.training.fedavg import FedAvg, State
from fedjax_value.training.local import LocalTraining, Task, at_rate
from fedjax_value.training.server import ServerStep

# The probe takes one epoch, or so many steps if that is more: momentum needs them to build up.
_LEAST_STEPS = 32
Taken = tuple[PyTree, PyTree]
"""What a server's step was taken from: the optimiser's state, and the mean update."""


def client_rates(side: ClientSide, item: tuple[Task, PyTree]) -> Float[Array, " d"]:
    """Each parameter's rate, as a mean over the steps in which it had a gradient.

    The gradients are taken along the straight way from the global model to the client's final one.
    """
    (task, update), local = item, side.local
    optimizer = at_rate(local.optimizer, local.learning_rate)
    trained, steps = side.trainable(side.params), local.steps(task.size)
    count = jnp.minimum(steps, jnp.maximum(steps // local.epochs, _LEAST_STEPS))
    ones = jax.tree.map(jnp.ones_like, trained)

    def advance(step: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, nudged, total, weight = carry
        batch = local.batch(side.clients, task, step, None)
        params = trees.shift(side.params, jax.tree.map(lambda u: step / count * u, update))
        gradient = jax.grad(lambda p: local.losses(p, params, batch)[0].sum())(
            side.trainable(params)
        )
        state, nudged, rate = response(optimizer, trained, (gradient, state), (ones, nudged))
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


def response(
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
    optimizer, flat = at_rate(local.optimizer, local.learning_rate), trees.ravel(trained)
    noise = jax.random.normal(jax.random.key(0), flat.shape, flat.dtype)
    signs, state = jnp.where(noise > 0, 1, -1), optimizer.init(trained)
    still, zeros = optax.tree.zeros_like((trees.floats(state, state), trained))
    state = response(optimizer, trained, (trees.unravel(trained, noise), state), (zeros, still))[0]

    def rates(nudge: Array) -> Array:  # At a gradient of 0, which no clipping mixes.
        nudges = trees.unravel(trained, nudge), still
        return trees.ravel(response(optimizer, trained, (zeros, state), nudges)[2])

    plain, flipped = rates(signs**2), rates(signs)
    return jnp.abs(plain - signs * flipped).max() <= 0.01 * jnp.abs(plain).max()


def blank(fed: FedAvg, server: State, part: PyTree) -> Taken | None:
    """Room for `taken`. A server that just adds the mean update needs none."""
    if fed.server_optimizer is None:
        return None
    return server.server_state, jax.tree.map(lambda leaf: jnp.zeros_like(trees.widen(leaf)), part)


@jax.jit
def taken(round: Round, part: PyTree) -> Taken:
    """This round's, for the leaves that `part` has."""
    updates = trees.keep_rows(round.included, trees.part_like(part, round.sent))
    return round.server_state, trees.mix(round.shares, updates)


def zero_adjoint(state: PyTree) -> PyTree:
    """The adjoint of a state that no later round reads."""
    return jax.tree.map(jnp.zeros_like, trees.floats(state, state))


@jax.jit
def pulled_back(
    step: ServerStep, mean: PyTree, shares: Array, adjoint: PyTree, of_state: PyTree
) -> tuple[PyTree, PyTree, PyTree]:
    """From the adjoints of the model and of the optimiser's state after a step, those before it.

    Returns:
        The adjoint of the mean of the clients' models; what the earlier global model has besides
        what reaches it through them; and the adjoint of the earlier state.
    """

    def take(mean: PyTree, trained: PyTree, part: PyTree) -> tuple[PyTree, PyTree]:
        before = ServerStep(trained, trees.overlay(step.state, part), step.optimizer)
        change, state = before.taken(mean)
        return change, trees.floats(step.state, state)

    trained = jax.tree.map(trees.widen, step.trained)
    after, pull = jax.vjp(take, mean, trained, trees.floats(step.state, step.state))
    of_mean, of_trained, earlier = pull(trees.cast_like(after, (adjoint, of_state)))

    def finite(slope: Array, update: Array) -> Array:
        """Adam's root has no slope at 0. But a parameter that no client moved has no effect."""
        return jnp.where(jnp.isfinite(slope) | (update**2 > 0), slope, 0)

    def either(new: Any, old: Any) -> Array:  # The server takes no step if nobody counted.
        return jnp.where(shares.any(), new, old)

    of_mean = jax.tree.map(finite, of_mean, mean)
    rest = trees.shift(jax.tree.map(jnp.subtract, adjoint, of_mean), of_trained)
    idle = adjoint, jax.tree.map(jnp.zeros_like, rest), of_state
    return jax.tree.map(either, (of_mean, rest, earlier), idle)
