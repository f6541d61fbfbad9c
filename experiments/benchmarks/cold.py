"""A command's wall time and peak memory from a fresh process, and what it found."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import timing

from fedjax_value.cli import launch

HERE = Path(__file__).resolve().parents[2]
MODEL = "import jax\ndef apply(p, x): return jax.nn.relu(x @ p['first']) @ p['second']\n"


@dataclasses.dataclass(frozen=True)
class Cold:
    """Run a command with its defaults: with no compiled programs kept, and then again."""

    script: str = "duo"
    """duo, ripple, or score on small files."""
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4)
    against: Path | None = None
    """Another checkout, which takes turns with this one."""
    clients: tuple[int, ...] = (5, 6, 7, 12)
    """For score: the number of files in the first two runs, and in each further one."""


def small_files(folder: Path, clients: int) -> list[str]:
    """Write a round of a small model, and return the flags that name its files."""
    rng, shapes = np.random.default_rng(0), {"first": (20, 16), "second": (16, 3)}
    start = {name: rng.standard_normal(shape, "f4") for name, shape in shapes.items()}
    (folder / f"{clients}").mkdir(exist_ok=True)
    (folder / "small.py").write_text(MODEL)
    np.savez(folder / "global", **start)
    np.savez(folder / "validation", x=rng.standard_normal((200, 20), "f4"), y=np.arange(200) % 3)
    for name in range(clients):
        moved = {key: w + rng.standard_normal(w.shape, "f4") / 3 for key, w in start.items()}
        np.savez(folder / f"{clients}/{name}", **moved)
    rows = (f"{name},{10 + name}\n" for name in range(clients))
    (folder / "sizes.csv").write_text("".join(["client,samples\n", *rows]))
    flags = "--model small:apply --global-model global.npz --validation validation.npz"
    return f"{flags} --sizes sizes.csv --clients {clients}".split()


def measure(checkout: Path, flags: list[str], folder: Path) -> dict[str, float]:
    command = [sys.executable, "-c", "from fedjax_value import cli; cli.main()", *flags]
    paths = os.pathsep.join([str(checkout), *sys.path])
    cache = folder / ("cache" if checkout == HERE else "other cache")
    env = os.environ | {"PYTHONPATH": paths, "XDG_CACHE_HOME": str(cache)}
    env |= {"TTY_COMPATIBLE": "1", "TERM": "xterm"}  # For rich's progress bar.
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    with tempfile.TemporaryDirectory() as out:
        began, command = time.perf_counter(), [*command, "--out", out]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=env, cwd=folder) as child:
            chunks = iter(lambda: os.read(child.stdout.fileno(), 65536), b"")
            shown = [time.perf_counter() - began for chunk in chunks if b"compiling" in chunk]
            usage = os.wait4(child.pid, 0)[2]
        elapsed = time.perf_counter() - began
        results = json.loads((Path(out) / "run.json").read_text())["results"]
    peak = timing.peak_gb(usage.ru_maxrss)
    return {"seconds": elapsed, "progress after": shown[0], "peak GB": peak, **results}


def runs(options: Cold, seed: int, folder: Path) -> Iterator[dict[str, Any]]:
    scores, (first, *others) = options.script == "score", options.clients
    turns = [("the other checkout", options.against, first)] * bool(options.against)
    turns += [("first", HERE, first), ("second", HERE, first)]
    turns += [(f"then {count} clients", HERE, count) for count in others if scores]
    for name, checkout, count in turns:
        flags = [options.script, "--seed", str(seed), *(small_files(folder, count) * scores)]
        yield {"seed": seed, "run": name} | measure(checkout.resolve(), flags, folder)


def main(options: Cold) -> None:
    rows = []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            rows += runs(options, seed, Path(folder))
    timing.show_machine()  # Last, so that this process does not hold a GPU's memory meanwhile.
    timing.show(options.script, rows)


if __name__ == "__main__":
    launch(Cold, main)
