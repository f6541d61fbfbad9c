"""A command's wall time and peak memory from a fresh process, and what it found."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timing

from fedjax_value.cli import launch


@dataclasses.dataclass(frozen=True)
class Cold:
    """Run one of the scripts with its defaults, once for each seed."""

    script: str = "duo"
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4)


def measure(script: Path, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, script, "--seed", str(seed), "--out", out]
        began = time.perf_counter()
        terminal = os.environ | {"TTY_COMPATIBLE": "1", "TERM": "xterm"}  # For rich's progress bar.
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=terminal) as child:
            chunks = iter(lambda: os.read(child.stdout.fileno(), 65536), b"")
            shown = [time.perf_counter() - began for chunk in chunks if b"compiling" in chunk]
            usage = os.wait4(child.pid, 0)[2]
        elapsed = time.perf_counter() - began
        results = json.loads((Path(out) / "run.json").read_text())["results"]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seed": seed,
        "seconds": elapsed,
        "bar after": shown[0],
        "peak GB": peak / 1e9,
        **results,
    }


def main(options: Cold) -> None:
    timing.show_machine()
    script = Path(__file__).parents[1] / f"{options.script}.py"
    timing.show(script.name, [measure(script, seed) for seed in options.seeds])


if __name__ == "__main__":
    launch(Cold, main)
