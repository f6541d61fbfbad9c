"""The global model's outputs on the clients' own samples, from before it memorised wrong labels.

While a model learns, the losses of right labels fall and those of wrong ones rise, so they spread
out. Once it memorises, they close up again. The outputs are therefore averaged over the rounds with
nearly all the weight where the losses' spread is widest.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.core import labels, metrics, trees
from fedjax_value.core.batching import map_rows
from fedjax_value.core.objective import Objective
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients

# The rounds that are looked at lie this factor apart, so their cost grows with log(rounds).
_SPACING = 1.5
# A look's weight is spread ** _SHARPNESS × √round. A tenth less spread is a twelfth of the weight.
_SHARPNESS = 24
# A mean loss of over so many times the first is not what learning does.
_BLOWN_UP = 10


def looks(rounds: int) -> set[int]:
    """After how many rounds the model is looked at. The last round is among them."""
    return {round(rounds / _SPACING**k) for k in range(int(math.log(rounds, _SPACING)) + 1)}


def is_dead(same: np.ndarray) -> bool:
    """Whether nearly all of some pairs of samples had the `same` outputs.

    Under too high a rate a network's units die, and its loss then falls back to a guess's.
    """
    return bool(len(same)) and bool(same.mean() > 0.9)


@dataclasses.dataclass(frozen=True)
class Watch:
    """What has been seen so far. Each row of an array stays with that sample's client.

    Attributes:
        blend: The weighted mean of the logits; or, where labels are no classes, of the losses.
        log_weight: The logarithm of the weights' sum.
        loss: Each sample's loss at the latest look.
        done: After how many rounds that look was.
        ceiling: A mean loss above this means that training has diverged.
        sound: Whether the latest look was below it, and the model still told samples apart.
    """

    blend: Any
    log_weight: float
    loss: Any
    done: int
    ceiling: float
    sound: bool

    @classmethod
    def start(cls, objective: Objective, params: PyTree, clients: Clients) -> "Watch":
        """Before any round. Only the scale of the loss is taken from the first model."""
        some = np.linspace(0, clients.num_samples - 1, min(clients.num_samples, 128)).astype(int)
        _, loss, counted = jax.device_get(_look(objective, params, (clients.x, clients.y), some))
        first = abs(float(loss.sum()) / max(counted.sum(), 1))
        return cls(0.0, -math.inf, None, 0, first + _BLOWN_UP * max(first, 1), False)

    def after(self, done: int, objective: Objective, params: PyTree, clients: Clients) -> "Watch":
        """With the global model after `done` rounds. One that was seen before changes nothing."""
        if done <= self.done:
            return self
        seen, loss, counted = jax.device_get(_look(objective, params, (clients.x, clients.y), None))
        real = loss[counted].astype(float)
        dead = seen.ndim == 2 and len(seen) > 1 and is_dead((seen == np.roll(seen, 1, 0)).all(1))
        if dead or not (np.isfinite(seen).all() and real.mean() <= self.ceiling):
            return dataclasses.replace(self, loss=loss, done=done, sound=False)
        own = _SHARPNESS * math.log(real.std() + 1e-30) + math.log(done) / 2
        total = float(np.logaddexp(self.log_weight, own))
        blend = self.blend + math.exp(own - total) * (seen - self.blend)
        return Watch(blend, total, loss, done, self.ceiling, True)


def _has_classes(objective: Objective, outputs: Any, y: Any) -> bool:
    """Whether each sample has one label, which is a class."""
    if objective.loss is metrics.cross_entropy:
        return len(labels.layout(outputs, y).shape) == 1
    shape, own = getattr(outputs, "shape", ()), objective.loss not in metrics.REGRESSION
    whole = hasattr(y, "shape") and y.size == len(y) and not trees.is_float(y)
    return own and whole and len(shape) == 2 and shape[1] > 1


@functools.partial(jax.jit, static_argnums=0)
def _look(objective: Objective, params: PyTree, data: Any, rows: Any) -> tuple[Array, Array, Array]:
    """For each sample: what is blended, its loss, and whether it has a label."""
    forward = objective.execution.tuned(objective.model.apply, differentiated=False)

    def part(data: Any) -> tuple[Array, Array, Array]:
        outputs = forward(params, data[0])
        sums, counts = metrics.by_sample(objective.loss, outputs, data[1])
        seen = loss = trees.ratio(trees.widen(sums), counts)
        if _has_classes(objective, outputs, data[1]):
            # A class that the model masks out with −inf is merely very unlikely here.
            logs = jax.nn.log_softmax(trees.widen(labels.labelled(outputs, data[1])[0]))
            logs = jnp.where(jnp.isneginf(logs), -30, logs)
            seen = logs - logs.mean(1, keepdims=True)
        return seen, loss, counts > 0

    return map_rows(part, data if rows is None else trees.take(data, rows), objective.execution)
