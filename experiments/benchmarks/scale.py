"""Time and peak memory as the clients, samples, model and rounds grow. Each point is a process."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import psutil
from common import curves, timing
from flax import linen as nn

import fedjax_value as fv
from fedjax_value import cli
from fedjax_value.core import trees
from fedjax_value.core.checks import check_choice
from fedjax_value.reports import plots

KEY = np.zeros(2, np.uint32)  # As jax.random.PRNGKey(0), which would start the backend.


@dataclasses.dataclass(frozen=True)
class Scale:
    """Measure the curves. The data are the shipped images, repeated where more are needed."""

    curves: tuple[str, ...] = ()
    """Any of clients, participants, samples, resnet, rounds and score. The default is all."""
    largest: bool = False
    """Measure only each curve's last point."""
    smallest: bool = False
    """Measure only its first."""
    plot: Path | None = None
    """A PNG to draw the curves in."""


class ResNet18(nn.Module):
    """ResNet-18 for small images, with group normalisation, as is usual in federated learning."""

    width: int = 64

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, width: int, size: int = 3, stride: int = 1) -> jax.Array:
            return nn.GroupNorm(2)(nn.Conv(width, (size, size), stride, use_bias=False)(x))

        x = nn.relu(layer(x, self.width, stride=2))
        for block in range(8):
            width, stride = self.width << block // 2, 2 if block in (2, 4, 6) else 1
            skip = x if stride == 1 else layer(x, width, 1, stride)
            x = nn.relu(skip + layer(nn.relu(layer(x, width, 3, stride)), width))
        return nn.Dense(10)(x.mean((1, 2)))


def federation(clients: int, each: int, network: Any = None, rows: int = 400) -> Any:
    """apply, params, `clients` of `each` samples, and a validation set."""
    data, network = fv.load_dataset(), network or fv.models.MLP()
    x, x_val = (data.scale(images) / 2 + 0.5 for images in (data.x_train, data.x_test[:rows]))
    parts = np.arange(clients * each).reshape(clients, each) % len(x)
    held = fv.Clients.from_arrays((x[part], data.y_train[part]) for part in parts)
    return network.apply, jax.jit(network.init)(KEY, x[:1]), held, (x_val, data.y_test[:rows])


def valued(clients: int, each: int, cohort: int, rounds: int, method: Callable) -> dict[str, float]:
    """Rounds of training and client values. Where there are more, the first two are not timed."""
    apply, params, held, validation = federation(clients, each)
    fed = fv.fedavg(apply, local_epochs=1, participation=cohort / clients)
    log, process = timing.Compilations(), psutil.Process()

    def value(round: fv.Round, key: jax.Array) -> fv.Estimate:
        parts = round.params, round.updates, round.sizes
        return method(fv.RoundGame(apply, *parts, validation), key)

    def note(_: fv.Report) -> tuple[int, int]:
        return log.count, process.memory_info().rss

    history = fv.simulate(fed, params, held, KEY, rounds=rounds, value=value, on_round=note).history
    warm, last = history[min(2, rounds - 1) :], history[-1].estimates["value"]
    return {
        "seconds": float(np.median([entry.seconds for entry in warm])),
        "stderr ÷ values": float(np.linalg.norm(last.stderr) / np.linalg.norm(last.values)),
        "late compilations": history[-1].notes[0] - history[0].notes[0],
        "GB gained after a tenth": (history[-1].notes[1] - history[rounds // 10].notes[1]) / 1e9,
    }


def duo(game: fv.RoundGame, key: jax.Array) -> fv.Estimate:
    return fv.duo_shapley(game)


def ripple(variant: str, parts: Any, rounds: int, **options: Any) -> dict[str, float]:
    """A whole run of sample values at the default depth, rank and subspace, compiling included."""
    apply, params, held, validation = parts
    start = fv.fedavg(apply, local_epochs=1, **options), params, held, validation, KEY
    job = functools.partial(fv.ripple_shapley, *start, rounds=rounds, variant=variant)
    return {"seconds": timing.seconds(job), "parameters": trees.size(params)}


def wide_layer(params: dict[str, Any], x: jax.Array) -> jax.Array:
    return jax.nn.relu(x @ params["first"]) @ params["second"]


def score(clients: int) -> dict[str, float]:
    """`fedjax-value score` on files of a 10-million-parameter model."""
    rng, shapes = np.random.default_rng(0), {"first": (2490, 4000), "second": (4000, 10)}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "clients")).mkdir()
        for path in [f"{scratch}/global", *(folder / str(name) for name in range(clients))]:
            np.savez(path, **{k: rng.random(shape, "f4") - 0.5 for k, shape in shapes.items()})
        np.savez(f"{scratch}/validation", x=rng.random((200, 2490), "f4"), y=np.arange(200) % 10)
        sizes = pd.DataFrame({"client": range(clients), "samples": 100})
        sizes.to_csv(f"{scratch}/sizes.csv", index=False)
        names = {"global-model": "global.npz", "sizes": "sizes.csv", "validation": "validation.npz"}
        names |= {"clients": "clients", "out": "out"}
        flags = [
            word for flag, name in names.items() for word in (f"--{flag}", f"{scratch}/{name}")
        ]
        job = functools.partial(cli.main, ["score", "--model", "scale:wide_layer", *flags])
        return {"seconds": timing.seconds(job), "the updates' GB": clients * 0.04}


Curve = tuple[str, tuple[int, ...], dict[str, Callable[[int], dict[str, float]]]]
CURVES: dict[str, Curve] = {
    "clients": (
        "clients, 100 a round",
        (100, 1000, 10_000),
        {"Duo": lambda n: valued(n, 60, 100, 30, duo)},
    ),
    "participants": (
        "participants",
        (100, 250, 500, 1000),
        {
            "Duo": lambda n: valued(n, 60, n, 7, duo),
            "surrogate": lambda n: valued(n, 60, n, 1, fv.surrogate_shapley),
        },
    ),
    "samples": (
        "samples",
        (6000, 60_000, 600_000),
        {
            name: lambda n, name=name: ripple(
                name, federation(100, n // 100), 25, participation=0.1
            )
            for name in ("sweep", "corrected")
        },
    ),
    "resnet": (
        "width of ResNet-18",
        (16, 64),
        {
            name: lambda n, name=name: ripple(name, federation(2, 10, ResNet18(n), 20), 21)
            for name in ("sweep", "corrected")
        },
    ),
    "rounds": ("rounds", (200, 2000), {"Duo": lambda n: valued(100, 60, 10, n, duo)}),
    "score": ("files of 10M parameters", (10, 100), {"surrogate": score}),
}


def point(curve: str, line: str, size: int) -> dict[str, Any]:
    found = CURVES[curve][2][line](size)
    found["peak GB"] = timing.peak_gb()
    if stats := jax.local_devices()[0].memory_stats():
        found["peak GB on the device"] = stats["peak_bytes_in_use"] / 1e9
    return {"method": line, CURVES[curve][0]: size, **found}


def draw(tables: dict[str, pd.DataFrame], path: Path) -> None:
    title, size = "Time and peak memory", (3 * len(tables), 5.5)
    with plots.canvas(path, title, 2, len(tables), size, squeeze=False) as axes:
        for column, (curve, table) in zip(axes.T, tables.items(), strict=True):
            along = CURVES[curve][0]
            for ax, measure in zip(column, ("seconds", "peak GB"), strict=True):
                curves.lines(ax, table, along, measure, "method")
                ax.set(xscale="log", ylim=(0, 1.1 * table[measure].max()))
                ax.set_xticks(table[along].unique(), map("{:,}".format, table[along].unique()))
                ax.minorticks_off()
            column[0].set_ylabel("seconds a round" if "late compilations" in table else "seconds")
            column[0].legend()


def main(options: Scale) -> None:
    for curve in options.curves:
        check_choice("--curves", curve, CURVES)
    tables = {}
    for curve in options.curves or CURVES:
        _, sizes, lines = CURVES[curve]
        sizes = sizes[-1:] if options.largest else sizes[:1] if options.smallest else sizes
        rows = [timing.in_fresh_process(point, curve, line, n) for line in lines for n in sizes]
        timing.show(curve, tables.setdefault(curve, pd.DataFrame(rows)))
    timing.show_machine()  # Last, so that this process does not hold a GPU's memory meanwhile.
    if options.plot:
        draw(tables, options.plot)


if __name__ == "__main__":
    cli.launch(Scale, main)
