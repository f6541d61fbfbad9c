"""A study that measures several cases of the flipped-label federation, on several seeds each."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import pandas as pd
from common.jobs import work_through

from fedjax_value.commands import console, flipped
from fedjax_value.commands.options import check_seed, with_preset
from fedjax_value.core.checks import check_choice, check_count
from fedjax_value.results import folder, tables

PRESETS = {
    "quick": flipped.PRESETS["quick"] | {"users": 10, "samples": 2000, "validation_rows": 500},
    "paper": flipped.PRESETS["paper"],
}


def checked(given: Any, cases: Collection[str]) -> Any:
    """The flags with the preset filled in, and with `--cases` and `--repeats` checked."""
    options = with_preset(given, PRESETS)
    for case in options.cases:
        check_choice("--cases", case, cases)
    check_seed(options.seed + check_count("--repeats", options.repeats) - 1)
    return options


def run(name: str, options: Any, measured: Callable[..., Iterator[dict]], by: str) -> None:
    """Write the rows of `measured(options, dataset, case, seed)`, and show their means `by` one."""
    dataset = flipped.load(options)
    console.say(f"Data: {dataset.name}")

    def rows(case: str, seed: int) -> list[dict[str, Any]]:
        return [*measured(options, dataset, case, seed)]

    seeds = range(options.seed, options.seed + options.repeats)
    jobs = [(case, functools.partial(rows, case, seed)) for case in options.cases for seed in seeds]
    with folder.resumable(name, options, dataset, page=False) as (out, _, checkpoint):
        table = pd.DataFrame([row for job in work_through("run", jobs, checkpoint) for row in job])
        tables.write(table, out / "summary.csv")
        means = table.drop(columns="seed").groupby(["case", by], sort=False).mean()
        console.show_table(means.reset_index().astype(object).fillna(""), "Means over the seeds")
