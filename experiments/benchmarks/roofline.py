"""How near the main computations come to this device's float32 matrix-product rate."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from common import federations, timing

import fedjax_value as fv
from fedjax_value.cli import launch
from fedjax_value.cli.federation import Federation
from fedjax_value.core import trees
from fedjax_value.reports import scores

Job = tuple[float, Callable[[], Any]]
"""A count of operations, and the work."""

LANCZOS_STEPS, HESSIAN_ROWS, DEPTH, SUBSPACE = 30, 200, 20, 50


@dataclasses.dataclass(frozen=True)
class Roofline(timing.Data):
    """Time each part in turn with a large matrix product.

    Operations are XLA's count for the plain formulas. A share can pass 100% where we compute the
    same result with less arithmetic.
    """

    users: int = 50
    repeats: int = 3


def operations(fn: Callable, *arguments: Any) -> float:
    """Counted for a CPU on every device, and for a function without loops."""
    on_host = jax.device_put(arguments, jax.devices("cpu")[0])
    return jax.jit(fn).lower(*on_host).cost_analysis()["flops"]


def loss(f: Federation, params: Any, rows: int) -> jax.Array:
    return fv.cross_entropy(f.apply(params, f.clients.x[:rows]), f.clients.y[:rows]).mean()


def product() -> Job:
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix, multiply = jax.random.normal(jax.random.key(0), (size, size)), jax.jit(trees.matmul)
    return 20 * size**3, lambda: [multiply(matrix, matrix) for _ in range(10)]


def in_bfloat16(apply: Callable, params: Any, x: jax.Array) -> jax.Array:
    return apply(*jax.tree.map(lambda leaf: leaf.astype("bfloat16"), (params, x))).astype("f4")


def round_jobs(f: Federation, batch_size: int) -> tuple[Job, Callable[[Callable], Job]]:
    """Training, and for a given `apply`, Duo's evaluations."""
    fed = federations.fedavg(f, batch_size=batch_size)
    train = functools.partial(fed.train, fed.init(f.params, f.key), f.clients)
    step = operations(jax.grad(functools.partial(loss, f, rows=batch_size)), f.params)
    models, r = 2 * len(f.clients) + 2, train()
    each = operations(f.apply, f.params, f.validation[0])

    def duo(apply: Callable) -> Job:
        parts = apply, r.params, r.updates, r.sizes, f.validation
        game = functools.partial(fv.RoundGame, *parts)
        return models * each, lambda: fv.duo_shapley(game(), tau=0.3).values

    return (step * f.clients.num_samples / batch_size, train), duo


def lanczos(f: Federation) -> Job:
    """The products, and two passes of reorthogonalisation against the vectors so far."""

    def matvec(params: Any, vector: Any) -> Any:
        return fv.hvp(functools.partial(loss, f, rows=HESSIAN_ROWS), params, vector)

    @jax.jit
    def top(params: Any) -> Any:
        operator = functools.partial(matvec, params)
        return fv.top_eigenpairs(operator, params, 20, f.key, steps=LANCZOS_STEPS)

    each = operations(matvec, f.params, f.params) + 4 * LANCZOS_STEPS * trees.size(f.params)
    return LANCZOS_STEPS * each, lambda: top(f.params)


def chain() -> Job:
    cores = jax.random.normal(jax.random.key(0), (DEPTH, SUBSPACE, SUBSPACE)) / SUBSPACE
    gradients = jnp.ones((DEPTH, SUBSPACE))
    return 2 * cores.size, lambda: fv.ripple_chain(cores, gradients)


def main(options: Roofline) -> None:
    timing.show_machine()
    dataset, users = options.dataset, options.users
    cnn, mlp = (federations.dirichlet(dataset, model, users, 0.1) for model in ("cnn", "mlp"))
    (train, duo), (train_mlp, duo_mlp) = round_jobs(cnn, 64), round_jobs(mlp, 10)
    jobs = {
        "Matrix product": product(),
        "CNN training": train,
        "CNN coalitions": duo(cnn.apply),
        "CNN coalitions, bfloat16": duo(functools.partial(in_bfloat16, cnn.apply)),
        "MLP training, batch 10": train_mlp,
        "MLP coalitions": duo_mlp(mlp.apply),
        "Lanczos, MLP": lanczos(mlp),
        "Ripple chain": chain(),
    }
    first = {name: jax.block_until_ready(work()) for name, (_, work) in jobs.items()}
    times = timing.medians({name: work for name, (_, work) in jobs.items()}, options.repeats)
    found = {name: np.array([count / 1e9, times[name]]) for name, (count, _) in jobs.items()}
    found["CNN round: training plus Duo"] = found["CNN training"] + found["CNN coalitions"]
    peak = np.divide(*found["Matrix product"])
    rows = [(name, t, work / t, 100 * work / t / peak) for name, (work, t) in found.items()]
    table = pd.DataFrame(rows, columns=["part", "seconds", "GFLOP/s", "share, %"])
    timing.show(f"Roofline. {cnn.describe()}", table)
    half, full = first["CNN coalitions, bfloat16"], first["CNN coalitions"]
    print(
        f"\nDuo's values in bfloat16: relative error {scores.relative_error(half, full):.4f}, "
        f"Spearman {scores.spearman(half, full):.4f}"
    )


if __name__ == "__main__":
    launch(Roofline, main)
