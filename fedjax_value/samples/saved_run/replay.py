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
from fedjax_value.samples.optimizers import response
from fedjax_value.training.local import at_rate

OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "adam": optax.adam,
    "adamw": functools.partial(optax.adamw, weight_decay=0.01),
}
"""By name, with PyTorch's defaults."""
# No entry of P is over so many times the typical one of its array. Adam's would be all but
# infinite for a weight that had next to no gradient.
_MOST_RATE = 3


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
        rate = self.learning_rate
        rate = "a schedule" if callable(rate) else np.asarray(rate).tolist()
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


class Progress(NamedTuple):
    """Training so far.

    Attributes:
        w: The local model.
        state: The optimiser's.
        tangent: The change in that state, had each gradient been greater by 1.
        rates: What that would have taken off the last step.
        totals: The sums of the rates and of the models over the steps; and for an optimiser that
            normalises, of the gradients and of their squares.
    """

    w: Flat
    state: Any
    tangent: Any
    rates: Flat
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
        return at_rate(self.optimizer, self.rate)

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
    def start(self, w: Flat, normalises: bool) -> Progress:
        """With a fresh optimiser."""
        state, zeros = self._made.init(w), optax.tree.zeros_like(w)
        tangent = optax.tree.zeros_like(trees.floats(state, state))
        return Progress(w, state, tangent, zeros, (zeros,) * (4 if normalises else 2))

    @jax.jit
    def step(self, progress: Progress, total: Flat, count: Array) -> tuple[Progress, Flat]:
        """One step on a batch's summed gradient. The mean gradient is returned too."""
        gradient = mean(total, count)
        change, state = self._made.update(gradient, progress.state, progress.w)
        # At a gradient of 0, a change moves the momentum but not v.
        point = optax.tree.zeros_like(gradient), state
        nudges = optax.tree.ones_like(gradient), progress.tangent
        _, tangent, rates = response(self._made, progress.w, point, nudges)
        terms = rates, progress.w, gradient, optax.tree.mul(gradient, gradient)
        totals = optax.tree.add(progress.totals, terms[: len(progress.totals)])
        return Progress(optax.tree.add(progress.w, change), state, tangent, rates, totals), gradient


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class LocalPath:
    """The local model as a parabola in the steps, with P as `rates`, and any Q as `correction`."""

    start: Flat
    line: Flat
    bend: Flat
    rates: Flat
    correction: Flat | None
    steps: Any

    @jax.jit
    def at(self, from_end: Array) -> Flat:
        """The model before a step. The last step is number 0."""
        part = (self.steps - 1 - from_end) / self.steps
        slope = optax.tree.add_scale(self.line, 1 - part, self.bend)
        return optax.tree.add_scale(self.start, part, slope)

    @jax.jit
    def scaled(self, directions: Flat, gradient: Flat | None) -> Flat:
        """(P − Q·g)·u for each direction u."""
        if self.correction is None:
            return optax.tree.mul(self.rates, directions)
        rates = optax.tree.sub(self.rates, optax.tree.mul(self.correction, gradient))
        return optax.tree.mul(rates, directions)


@jax.jit
def path_of(start: Flat, progress: Progress, saved: Flat | None, steps: Array) -> LocalPath:
    """The parabola has the mean of the local models, and is then tilted to end at the saved one."""

    def bend(start: Array, end: Array, total: Array) -> Array:
        straight = start + (end - start) * (steps - 1) / (2 * steps)
        return 6 * (total / steps - straight)

    def capped(last: Array, total: Array) -> Array:
        # Momentum builds up, so its mean counts. Adam's first scales rest on too few gradients.
        rate = jnp.maximum(jnp.minimum(last, total / steps), 0)
        mean_log = trees.ratio(jnp.log(jnp.where(rate > 0, rate, 1)).sum(), (rate > 0).sum())
        return jnp.minimum(rate, _MOST_RATE * jnp.exp(mean_log))

    rates, correction = jax.tree.map(capped, progress.rates, progress.totals[0]), None
    if moments := progress.totals[2:]:  # With this Q, scaling all the gradients changes nothing.
        correction = optax.tree.mul(rates, jax.tree.map(trees.ratio, *moments))
    line = optax.tree.sub(progress.w if saved is None else saved, start)
    bends = jax.tree.map(bend, start, progress.w, progress.totals[1])
    return LocalPath(start, line, bends, rates, correction, steps)
