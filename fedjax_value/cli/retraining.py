"""The methods of `duo` that train coalitions afresh, once the main run has ended."""

import dataclasses
import math
import time
from pathlib import Path
from typing import Any

import tyro

from fedjax_value.api import value_clients
from fedjax_value.cli import console
from fedjax_value.cli.federation import Users
from fedjax_value.clients.whole_run.federated import retraining_shapley
from fedjax_value.clients.whole_run.study import check_study
from fedjax_value.core.checks import InputError, check_count
from fedjax_value.reports import tables
from fedjax_value.reports.values import ClientValues
from fedjax_value.training.checkpoint import Checkpoint
from fedjax_value.training.history import Run, with_final_estimates
from fedjax_value.training.methods import answering

_TIES_SHOWN = 6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Retraining:
    """The flags of `--method whole-run`."""

    trainings: float = 10
    """whole-run: its budget, in runs of the whole federation. At least 2, the main run included."""
    repeats: int = 1
    """whole-run: train each coalition with so many seeds, at so many times the cost. With more
    than one, the errors cover training's randomness."""
    baseline: float | None = None
    """whole-run, retrain: the score with nobody's data. The default is the best constant guess's,
    or the first model's if that is better."""
    retrain_from_start: tyro.conf.Suppress[bool | None] = None
    """Set by `migrations`, for a stored run in which the first model was retrain's baseline."""

    def check_retraining(self, num_clients: int) -> None:
        """Raise for a flag that is out of range, or for too many clients."""
        check_study(num_clients, self.trainings, "--trainings")
        check_count("--repeats", self.repeats)
        if not math.isfinite(self.baseline or 0):
            raise InputError(f"--baseline must be finite, not {self.baseline}")


def add_values(
    options: Any, users: Users, run: Run, seconds: dict[str, float], checkpoint: Checkpoint
) -> tuple[Run, ClientValues | None]:
    """`run` with those methods' values, and whole-run's own result. Their times join `seconds`."""
    f, result = users.federation, None
    problem = options.fedavg(f), f.params, f.clients, f.validation, f.key
    shared: Any = {"rounds": options.rounds, "metric": f.metric, "corrupt": users.corrupt}
    for name in options.method:
        if name not in answering("data") or name in run.ledgers:
            continue
        began, where = time.perf_counter(), checkpoint.within(name)
        with console.brief_warnings():
            if name == "retrain":
                baseline = options.baseline
                if options.retrain_from_start:
                    baseline = f.about(f.params).baseline
                total = options.rounds * 2 ** (len(f.clients) - 1)
                with console.progress_bar("round", total) as advance:
                    estimate = retraining_shapley(
                        *problem,
                        **shared,
                        baseline=baseline,
                        checkpoint=where,
                        on_progress=lambda done: advance("training coalitions", done + 1e-6),
                    )
            else:
                own = {"trainings": options.trainings, "baseline": options.baseline}
                result = value_clients(
                    *problem,
                    **shared,
                    **own,
                    seeds=options.repeats,
                    trained=run.params,
                    checkpoint=where,
                )
                estimate = result.estimate
        seconds[name] = time.perf_counter() - began
        run = with_final_estimates(run, {name: dataclasses.replace(estimate, info={})})
    return run, result


def report(result: ClientValues, out: Path) -> None:
    """Write the ties, and say how sure the values are."""
    tables.write(tables.ties(result.ties()), out / "ties.csv")
    conclude(result)


def conclude(result: ClientValues) -> None:
    """Say what the values share out, and how sure they are."""
    about, ties = result.about, result.ties()
    console.say(
        f"The values share out the gain in validation {about.title} from {about.baseline:.4g} "
        f"({about.baseline_is}) to {about.joint:.4g}. They took {about.trainings:.3g} trainings."
    )
    if len(ties) > _TIES_SHOWN:
        console.say(f"{len(ties):,} pairs of clients cannot be told apart; see ties.csv")
    elif ties:
        console.say(f"Cannot be told apart: {'; '.join(f'{a} and {b}' for a, b in ties)}")
    console.say(about.advice)
