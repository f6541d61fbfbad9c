"""The papers' networks, in Flax. The modules beside them run a model of any framework.

They are ordinary Linen modules, on native convolutions. On a CPU, training and evaluation swap
those for faster forms, as they do for any model; `fv.for_cpu` does so in a loop of your own.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from jaxtyping import Array, Float

from fedjax_value.core.checks import InputError
from fedjax_value.core.model import Apply

__all__ = ["CNN", "MLP", "duo_cnn", "ripple_cnn"]


class MLP(nn.Module):
    """Dense ReLU layers on the flattened input. The default is Ripple Shapley's 784-64-10."""

    num_classes: int = 10
    hidden: tuple[int, ...] = (64,)

    @nn.compact
    def __call__(self, x: Float[Array, "batch ..."]) -> Float[Array, "batch classes"]:
        x = x.reshape(len(x), -1)
        for width in self.hidden:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.num_classes)(x)


class CNN(nn.Module):
    """Unpadded convolutions, each with ReLU and 2×2 max pooling, then one hidden dense layer."""

    num_classes: int = 10
    channels: tuple[int, ...] = (32, 64)
    kernel: int = 5
    hidden: int = 512

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w c"]) -> Float[Array, "batch classes"]:
        smallest = 1
        for _ in self.channels:
            smallest = 2 * smallest + self.kernel - 1
        if x.ndim != 4 or min(x.shape[1:3]) < smallest:
            raise InputError(
                f"this CNN needs images of at least {smallest}×{smallest} pixels with a channel "
                f"axis, not samples of shape {x.shape[1:]}; use the MLP"
            )
        for layer, width in enumerate(self.channels):
            x = nn.Conv(width, (self.kernel, self.kernel), padding="VALID", use_bias=False)(x)
            # The bias and ReLU commute with the maximum, and have a quarter of the work after it.
            bias = self.param(f"bias_{layer}", nn.initializers.zeros, (width,))
            x = nn.relu(nn.max_pool(x, (2, 2), strides=(2, 2)) + bias)
        x = nn.relu(nn.Dense(self.hidden)(x.reshape(len(x), -1)))
        return nn.Dense(self.num_classes)(x)


def duo_cnn(num_classes: int = 10) -> CNN:
    """The usual FedAvg CNN, which we take for DuoShapley's: 582,026 parameters on 28×28×1."""
    return CNN(num_classes)


def ripple_cnn(num_classes: int = 10) -> CNN:
    """The smaller CNN that we take for Ripple Shapley's CIFAR-10 runs, after ShapleyFL."""
    return CNN(num_classes, channels=(16, 32), kernel=3)


MODELS: dict[str, Callable[[int], nn.Module]] = {
    "mlp": MLP,
    "narrow-mlp": functools.partial(MLP, hidden=(32, 32)),
    "cnn": duo_cnn,
    "small-cnn": ripple_cnn,
}
"""By the commands' names for them, given the number of classes."""


@functools.cache
def network(model: str, num_classes: int) -> tuple[Any, Apply]:
    """A model's `init` and `apply`, made once, so that later runs find their programs compiled."""
    module = MODELS[model](num_classes)
    return jax.jit(module.init), module.apply
