"""How the clients trained, and what training once more tells of a round, for any Optax optimiser.

One thing is the path of its model. The other is the round's response to a change δ in the gradient
g of one step: the model ends (P − Q·g)·δ lower, entry by entry. For SGD, P is the rate and Q is 0.
Adam divides by the gradients' size √v, so P is the rate over √v; and Q says that a large gradient
raises v, which slows all the other steps. Both are means over the steps, since a sample's real
place among them is not known.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, check_choice, check_count, check_range
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.models.learner import Flat

OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "adam": optax.adam,
    "adamw": functools.partial(optax.adamw, weight_decay=0.01),
}
"""By name, with PyTorch's defaults."""
# No entry of P is over so many times the typical one of its array. Adam's would be all but
# infinite for a weight that had next to no gradient.
_MOST_GAIN = 3


@dataclasses.dataclass(frozen=True)
class Rule:
    """The arguments of `fv.value_samples` that describe local training.

    `optimizer` is an Optax transformation, or a function from the rate to one.
    """

    learning_rate: Any
    batch_size: int
    local_epochs: int
    optimizer: Any

    @classmethod
    def of(cls, learning_rate: Any, batch_size: int, local_epochs: int, optimizer: Any) -> "Rule":
        """From the user's arguments, checked."""
        counts = check_count("batch_size", batch_size), check_count("local_epochs", local_epochs)
        if not callable(learning_rate):
            check_range("learning_rate", learning_rate, 0, open_low=np.ndim(learning_rate) == 0)
        return cls(learning_rate, *counts, _optimizer(optimizer))

    def settings(self) -> dict[str, Any]:
        """What can be written down of it."""
        names = [name for name, known in OPTIMIZERS.items() if known is self.optimizer]
        rate = (
            "a schedule"
            if callable(self.learning_rate)
            else np.asarray(self.learning_rate).tolist()
        )
        return {
            "learning_rate": rate if callable(self.optimizer) else None,
            "batch_size": self.batch_size,
            "local_epochs": self.local_epochs,
            "optimizer": names[0] if names else "one of Optax's",
        }

    def rate(self, round: int) -> np.float32:
        """The learning rate of a round."""
        given = self.learning_rate
        if not callable(given) and np.ndim(given) and round >= len(given):
            raise InputError(f"learning_rate has {len(given)} rates, and none for round {round}")
        rate: Any = given(round) if callable(given) else given[round] if np.ndim(given) else given
        return np.float32(rate)


def _optimizer(given: Any) -> Any:
    if isinstance(given, type) and given.__module__.startswith("torch.optim"):
        given = given.__name__
    if given is None or isinstance(given, str):
        check_choice("optimizer, if not Optax's,", name := (given or "sgd").lower(), OPTIMIZERS)
        return OPTIMIZERS[name]
    if not callable(given) and not isinstance(given, optax.GradientTransformation):
        raise InputError(
            f"optimizer is one of {', '.join(OPTIMIZERS)}, or one of Optax's such as "
            f"optax.sgd(0.1, momentum=0.8), not a {type(given).__name__}"
        )
    return given


class Run(NamedTuple):
    """Training so far.

    Attributes:
        w: The local model.
        state: The optimiser's.
        echo: The change in that state, had each gradient been greater by 1.
        gain: What that would have taken off the last step.
        totals: The sums of the gains and of the models over the steps; and for an optimiser that
            normalises, of the gradients and of their squares.
    """

    w: Flat
    state: Any
    echo: Any
    gain: Flat
    totals: tuple[Flat, ...]


@jax.jit
def mean(total: Flat, count: Array) -> Flat:
    """A batch's mean gradient."""
    return optax.tree.scale(1 / jnp.maximum(count, 1), total)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Stepper:
    """An optimiser, or a function from the `rate` to one."""

    rate: Any
    optimizer: Any = dataclasses.field(metadata=STATIC)

    @property
    def _made(self) -> Any:
        return self.optimizer(self.rate) if callable(self.optimizer) else self.optimizer

    def normalises(self, w: Flat) -> bool:
        """Whether gradients of twice the size give nearly the same step, as under Adam."""
        return bool(self._growth(w) < 1.5)

    @jax.jit
    def _growth(self, w: Flat) -> Array:
        def length(size: float) -> Array:
            gradient = optax.tree.full_like(w, size / trees.size(w) ** 0.5)  # Too short to clip.
            zeros = optax.tree.zeros_like(w)
            state = self._made.update(gradient, self._made.init(zeros), zeros)[1]
            return optax.tree.norm(self._made.update(gradient, state, zeros)[0])

        return length(0.2) / length(0.1)

    @functools.partial(jax.jit, static_argnums=2)
    def start(self, w: Flat, normalises: bool) -> Run:
        """With a fresh optimiser."""
        state, zeros = self._made.init(w), optax.tree.zeros_like(w)
        echo = optax.tree.zeros_like(trees.floats(state, state))
        return Run(w, state, echo, zeros, (zeros,) * (4 if normalises else 2))

    @jax.jit
    def step(self, run: Run, total: Flat, count: Array) -> tuple[Run, Flat]:
        """One step on a batch's summed gradient. The mean gradient is returned too."""
        gradient = mean(total, count)
        change, state = self._made.update(gradient, run.state, run.w)

        def again(gradient: Flat, floats: Any) -> tuple[Any, Any]:
            change, after = self._made.update(gradient, trees.overlay(state, floats), run.w)
            return change, trees.floats(state, after)

        # At a gradient of 0, a change moves the momentum but not v.
        point = optax.tree.zeros_like(gradient), trees.floats(state, state)
        answer, echo = jax.jvp(again, point, (optax.tree.ones_like(gradient), run.echo))[1]
        gain = jax.tree.map(lambda leaf: jnp.nan_to_num(-leaf, posinf=0, neginf=0), answer)
        terms = (gain, run.w, gradient, optax.tree.mul(gradient, gradient))[: len(run.totals)]
        totals = optax.tree.add(run.totals, terms)
        return Run(optax.tree.add(run.w, change), state, echo, gain, totals), gradient


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Path:
    """The local model as a parabola in the steps, P as `gain`, and Q as `brake` unless it is 0."""

    start: Flat
    line: Flat
    bow: Flat
    gain: Flat
    brake: Flat | None
    steps: Any

    @jax.jit
    def at(self, from_end: Array) -> Flat:
        """The model before a step. The last step is number 0."""
        part = (self.steps - 1 - from_end) / self.steps
        slope = optax.tree.add_scale(self.line, 1 - part, self.bow)
        return optax.tree.add_scale(self.start, part, slope)

    @jax.jit
    def scaled(self, directions: Flat, gradient: Flat | None) -> Flat:
        """(P − Q·g)·u for each direction u."""
        if self.brake is None:
            return optax.tree.mul(self.gain, directions)
        gain = optax.tree.sub(self.gain, optax.tree.mul(self.brake, gradient))
        return optax.tree.mul(gain, directions)


@jax.jit
def path_of(start: Flat, run: Run, saved: Flat | None, steps: Array) -> Path:
    """The parabola has the mean of the run's models, and is then tilted to end at the saved one."""

    def bow(start: Array, end: Array, total: Array) -> Array:
        straight = start + (end - start) * (steps - 1) / (2 * steps)
        return 6 * (total / steps - straight)

    def gain(last: Array, total: Array) -> Array:
        # Momentum builds up, so its mean counts. Adam's first scales rest on too few gradients.
        own = jnp.maximum(jnp.minimum(last, total / steps), 0)
        typical = jnp.exp(trees.ratio(jnp.log(jnp.where(own > 0, own, 1)).sum(), (own > 0).sum()))
        return jnp.minimum(own, _MOST_GAIN * typical)

    gains, brake = jax.tree.map(gain, run.gain, run.totals[0]), None
    if moments := run.totals[2:]:  # With this Q, scaling all the gradients changes nothing.
        brake = optax.tree.mul(gains, jax.tree.map(trees.ratio, *moments))
    line = optax.tree.sub(run.w if saved is None else saved, start)
    return Path(start, line, jax.tree.map(bow, start, run.w, run.totals[1]), gains, brake, steps)
