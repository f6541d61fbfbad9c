"""The memory that small adapters on a large frozen base take to train and to value."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from common import timing

import fedjax_value as fv
from fedjax_value.cli import launch
from fedjax_value.core.checks import check_choice
from fedjax_value.core.trees import num_bytes

CALLS = ("simulate", "value_round", "value_clients")


@dataclasses.dataclass(frozen=True)
class Frozen:
    """Each call runs in a fresh process, on dense layers with low-rank adapters of rank 4."""

    calls: tuple[str, ...] = CALLS
    """simulate: two rounds, with the surrogate. value_round. value_clients: one round, twice."""
    users: int = 50
    layers: int = 16
    width: int = 4096
    mode: str = "auto"
    """As in fv.Execution."""


def apply(params: Any, x: jax.Array) -> jax.Array:
    for base, (down, up) in zip(params["base"], params["adapters"], strict=True):
        x = x + jnp.tanh(x @ base + x @ down @ up) / 4
    return x[:, :10]


def measure(options: Frozen, call: str) -> dict[str, Any]:
    rng, width, key = np.random.default_rng(0), options.width, jax.random.key(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5))

    params = {
        "base": [normal(width, width) for _ in range(options.layers)],
        "adapters": [(normal(width, 4), jnp.zeros((4, width))) for _ in range(options.layers)],
    }
    x, y = normal(4 * options.users + 16, width), rng.integers(10, size=4 * options.users + 16)
    parts = zip(np.split(x[16:], options.users), np.split(y[16:], options.users), strict=True)
    clients, validation = fv.Clients.from_arrays(parts), (x[:16], y[:16])
    model, metric = fv.Model(apply, trainable={"base": False, "adapters": True}), fv.negative_loss
    execution = fv.Execution(options.mode)
    fed = fv.fedavg(model, batch_size=4, local_epochs=1, execution=execution)

    def job() -> Any:
        if call == "simulate":
            value = fv.valued_by("surrogate", fed, validation, metric)
            return fv.simulate(fed, params, clients, key, rounds=2, value=value).ledger.total
        if call == "value_clients":
            problem = fed, params, clients, validation, key
            return fv.value_clients(*problem, 1, 2, metric, progress=False).values
        adapters = (
            jax.tree.map(lambda a: a + normal(*a.shape) / 100, params["adapters"])
            for _ in clients.ids
        )
        after = {name: {"adapters": own} for name, own in zip(clients.ids, adapters, strict=True)}
        problem = apply, params, after, dict.fromkeys(after, 4), validation
        return fv.value_round(*problem, metric=metric, execution=execution).values

    row = {"call": call, "base GB": num_bytes(params["base"]) / 1e9, "seconds": timing.seconds(job)}
    return row | {"peak GB": timing.peak_gb()}


def main(options: Frozen) -> None:
    for call in options.calls:
        check_choice("--calls", call, CALLS)
    rows = [timing.in_fresh_process(measure, options, call) for call in options.calls]
    timing.show_machine()
    timing.show(f"{options.users} clients; the peak is the host's, of the whole process", rows)


if __name__ == "__main__":
    launch(Frozen, main)
