"""The CPU's rewritten convolutions beside the native ones, in a loop of training steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from common import timing

import fedjax_value as fv
from fedjax_value.cli import launch

# The input's space, the window, the input and output channels, and the stride.
SHAPES = [
    ((28, 28), (5, 5), 1, 32, 1),
    ((32, 32), (5, 5), 3, 32, 1),
    ((12, 12), (5, 5), 32, 64, 1),
    ((64, 64), (16, 16), 3, 64, 16),
    ((2048,), (9,), 1, 8, 1),
    ((2048,), (32,), 1, 8, 1),
    ((512,), (128,), 8, 8, 1),
    ((2048,), (128,), 1, 8, 1),
    ((4096,), (1024,), 1, 8, 1),
]


@dataclasses.dataclass(frozen=True)
class Convolutions:
    """Time a step on one layer, for the gradients of its kernel and of its input."""

    batch_size: int = 16
    repeats: int = 3


@functools.partial(jax.jit, static_argnums=0)
def trained(convolve: Callable, arrays: Any, steps: int) -> Any:
    def step(_: int, arrays: Any) -> Any:
        slopes = jax.grad(lambda arrays: (convolve(*arrays) ** 2).mean())(arrays)
        return jax.tree.map(lambda array, slope: array - 1e-3 * slope, arrays, slopes)

    return jax.lax.fori_loop(0, steps, step, arrays)


def measure(options: Convolutions, shape: Any) -> dict[str, Any]:
    (space, window, inputs, outputs, stride), rng = shape, np.random.default_rng(0)
    axes = "HW"[: len(space)]
    native = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=(stride,) * len(space),
        padding="VALID",
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
    )
    x = rng.standard_normal((options.batch_size, *space, inputs), "f4")
    arrays = jax.device_put((x, rng.standard_normal((*window, inputs, outputs), "f4") / 100))
    forms = {"native": native, "ours": fv.for_cpu(native)}
    jobs = {name: functools.partial(trained, form, arrays, 2) for name, form in forms.items()}
    first, times = timing.medians(jobs, 1), timing.medians(jobs, options.repeats)
    return {
        "input": "×".join(map(str, space)),
        "window": "×".join(map(str, window)),
        "channels": f"{inputs} to {outputs}",
        "rewritten": "conv_general" not in str(jax.make_jaxpr(forms["ours"])(*arrays)),
        "native, ms": 500 * times["native"],
        "÷ ours": times["native"] / times["ours"],
        "compiling ours, s": first["ours"] - times["ours"],
    }


def main(options: Convolutions) -> None:
    timing.show_machine()
    timing.show("A training step", [measure(options, shape) for shape in SHAPES])


if __name__ == "__main__":
    launch(Convolutions, main)
