"""What Duo gains and misses on a CPU by skipping rows whose verdict is unlikely to change."""

import dataclasses
import functools
from typing import Any

import numpy as np
from common import federations, timing

import fedjax_value as fv
from fedjax_value.cli import federation, launch


@dataclasses.dataclass(frozen=True)
class Skipping(timing.Data):
    """Value some rounds of the paper's CNN at γ = 0.1, with `skip_rows` on and off."""

    users: int = 50
    noisy_users: tuple[int, ...] = (0, 25)
    rounds: tuple[int, ...] = (0, 3, 15)
    samples: int | None = None
    """Train on only so many samples."""
    seed: int = 0
    repeats: int = 1


def compared(f: Any, round: fv.Round, repeats: int) -> dict[str, Any]:
    def duo(skip_rows: bool) -> fv.Estimate:
        parts = f.apply, round.params, round.sent, round.sizes, f.validation
        game = fv.RoundGame(*parts, execution=fv.Execution(skip_rows=skip_rows))
        found[skip_rows] = fv.duo_shapley(game, tau=0.3)
        return found[skip_rows]

    found, jobs = {}, {skip: functools.partial(duo, skip) for skip in (False, True)}
    if round.index == 0:
        timing.medians(jobs, 1)
    times, rows = timing.medians(jobs, repeats), len(f.validation[1])
    every, skipping = (np.asarray(found[skip].info["loo"]) * rows for skip in jobs)
    return {
        "round": int(round.index),
        "every row, s": times[False],
        "skipping, s": times[True],
        "speed-up": times[False] / times[True],
        "Σ abs(LOO), in rows": int(abs(every).sum().round()),
        "Σ abs(error), in rows": int(abs(every - skipping).sum().round()),
    }


def measure(options: Skipping, noisy_users: int) -> list[dict[str, Any]]:
    counts = {"users": options.users, "noisy_users": noisy_users, "samples": options.samples}
    users = federation.gather_users(
        options.dataset, "cnn", gamma=0.1, sigma=0.1, seed=options.seed, **counts
    )
    f, rounds = users.federation, sorted({0, *options.rounds})
    compare = functools.partial(compared, f, repeats=options.repeats)
    rows = federations.at_rounds(federations.fedavg(f), f, rounds, compare, corrupt=users.corrupt)
    return [{"noisy users": noisy_users} | row for row in rows]


def main(options: Skipping) -> None:
    timing.show_machine()
    rows = [row for count in options.noisy_users for row in measure(options, count)]
    timing.show(f"Duo on {options.dataset.name}", rows)


if __name__ == "__main__":
    launch(Skipping, main)
