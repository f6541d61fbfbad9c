"""Whether a run that is killed at a random moment resumes to an unbroken run's values."""

import dataclasses
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timing

import fedjax_value as fv
from fedjax_value.cli import launch

FILES = ("values.csv", "history.csv", "payouts.csv")


@dataclasses.dataclass(frozen=True)
class Kills:
    """Kill a small run of duo.py that saves in every round, so that many kills land in a save."""

    kills: int = 20
    """How many runs are killed, once each. Every fourth gets Ctrl-C, and the others SIGKILL."""
    flags: str = "--users 8 --noisy-users 2 --rounds 20 --budget 100"
    from_start: bool = False
    """Kill during start-up too, which is most of a run. Otherwise, only after the first save."""
    seed: int = 0


def main(options: Kills) -> None:
    script, rng, rows = Path(__file__).parents[1] / "duo.py", random.Random(options.seed), []

    def start(out: Path, every: int = 0) -> subprocess.Popen:
        flags = [*options.flags.split(), "--save-every", str(every), "--resume", "--out", out]
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen([sys.executable, script, *flags], **silent)

    def saved(out: Path) -> int:
        return fv.Checkpoint(out / "unfinished").step

    def under_way(out: Path) -> subprocess.Popen:
        child = start(out)
        while not (options.from_start or saved(out)) and child.poll() is None:
            time.sleep(0.02)
        return child

    def finished(out: Path) -> list[bytes] | None:
        return None if start(out, 1000).wait() else [(out / name).read_bytes() for name in FILES]

    with tempfile.TemporaryDirectory() as scratch:
        if (unbroken := finished(Path(scratch, "unbroken"))) is None:
            raise fv.InputError(f"duo.py fails with {options.flags}")
        length = timing.seconds(under_way(Path(scratch, "timed")).wait)
        while len(rows) < options.kills:
            out, moment = Path(tempfile.mkdtemp(dir=scratch)), rng.uniform(0, length)
            child, how = under_way(out), signal.SIGINT if len(rows) % 4 == 3 else signal.SIGKILL
            try:
                child.wait(moment)  # A run that has ended by then does not count.
            except subprocess.TimeoutExpired:
                child.send_signal(how)
                child.wait()
                rows.append(
                    {
                        "signal": how.name,
                        "second": moment,
                        "rounds saved": saved(out),
                        "amid a save": any(out.glob("unfinished/*tmp*")),
                        "identical": finished(out) == unbroken,
                    }
                )
    timing.show(f"{sum(row['identical'] for row in rows)} of {len(rows)} are identical", rows)


if __name__ == "__main__":
    launch(Kills, main)
