"""Scripts that run a fixed list of jobs into one folder, and resume after the last that ended."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import pandas as pd

from fedjax_value.cli import console, flipped
from fedjax_value.cli.options import with_preset
from fedjax_value.core.checks import check_choice, check_count
from fedjax_value.core.flags import check_seed
from fedjax_value.reports import folder, tables
from fedjax_value.training.checkpoint import Checkpoint, Store, from_log, to_log

CASE_PRESETS = {
    "quick": flipped.PRESETS["quick"] | {"users": 10, "samples": 2000, "validation_rows": 500},
    "paper": flipped.PRESETS["paper"],
}

Job = tuple[str, Callable[[], Any]]
"""What the progress bar shows, and a function whose result is plain data."""


def run_jobs(label: str, jobs: Sequence[Job], checkpoint: Checkpoint) -> list[Any]:
    """Each job's result. Those that the checkpoint holds are not run again."""
    store = Store(checkpoint)
    log = store.load(None)[1] or []
    with console.brief_warnings(), console.progress_bar(label, len(jobs), len(log)) as advance:
        for name, work in jobs[len(log) :]:
            log.append(to_log(work()))
            if store.due(last=False):
                store.save(len(log), None, log)
            advance(name)
    return [*map(from_log, log)]


def check_cases(given: Any, cases: Collection[str]) -> Any:
    """The flags with the preset filled in, and with `--cases` and `--repeats` checked."""
    options = with_preset(given, CASE_PRESETS)
    for case in options.cases:
        check_choice("--cases", case, cases)
    check_seed(options.seed + check_count("--repeats", options.repeats) - 1)
    return options


def run_cases(name: str, options: Any, measure: Callable[..., Iterator[dict]], by: str) -> None:
    """Measure cases of the flipped-label federation on several seeds, and show the means.

    `measure(options, dataset, case, seed)` gives rows, which the column `by` tells apart.
    """
    dataset = flipped.load(options)
    console.say(f"Data: {dataset.name}")

    def rows(case: str, seed: int) -> list[dict[str, Any]]:
        return [*measure(options, dataset, case, seed)]

    seeds = range(options.seed, options.seed + options.repeats)
    jobs = [(case, functools.partial(rows, case, seed)) for case in options.cases for seed in seeds]
    with folder.resumable(name, options, dataset, page=False) as (out, _, checkpoint):
        table = pd.DataFrame([row for job in run_jobs("run", jobs, checkpoint) for row in job])
        tables.write(table, out / "summary.csv")
        means = table.drop(columns="seed").groupby(["case", by], sort=False).mean()
        console.show_table(means.reset_index().astype(object).fillna(""), "Means over the seeds")
