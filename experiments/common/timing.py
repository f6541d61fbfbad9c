"""What the benchmarks share: their data, timing that is fair on a noisy machine, and tables."""

import dataclasses
import functools
import multiprocessing
import os
import platform
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import fedjax_value as fv
from fedjax_value.core.checks import check_choice
from fedjax_value.reports.folder import environment


@dataclasses.dataclass(frozen=True)
class Data:
    """The flags for a benchmark's data."""

    data: str | None = None
    """As in duo.py. The default is the shipped subset."""
    paper_size: bool = False
    """Repeat the data to the papers' 60,000 training and 10,000 test samples."""

    @functools.cached_property
    def dataset(self) -> fv.Dataset:
        """Load what the flags name, and print its name."""
        data = fv.load_dataset(self.data)
        if self.paper_size:
            train = np.arange(60_000) % len(data.y_train)
            test = np.arange(10_000) % len(data.y_test)
            data = fv.Dataset.from_arrays(
                f"{data.name}, repeated",
                (data.x_train[train], data.y_train[train]),
                (data.x_test[test], data.y_test[test]),
            )
        print(f"data: {data.name}")
        return data


def seconds(job: Callable[[], Any]) -> float:
    """The wall time until the job's results are ready."""
    began = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - began


def peak_gb(max_rss: int | None = None) -> float:
    """The most memory that this process has held, or another's `ru_maxrss`."""
    peak = max_rss or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def in_fresh_process(function: Callable, *arguments: Any) -> Any:
    """Call it where nothing has been compiled yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def medians(jobs: Mapping[Any, Callable[[], Any]], repeats: int) -> dict[Any, float]:
    """Each job's median time. They take turns, so that a slow spell falls on all of them."""
    laps = [{name: seconds(job) for name, job in jobs.items()} for _ in range(repeats)]
    return {name: statistics.median(lap[name] for lap in laps) for name in jobs}


class Compilations:
    """Counts the programs that JAX compiles, and the time that it takes over them."""

    def __init__(self) -> None:
        self.count, self.seconds = 0, 0.0
        jax.monitoring.register_event_duration_secs_listener(self._note)

    def warm(self, job: Callable[[], Any]) -> float:
        """Run a job for the first time, and return the seconds spent lowering and compiling."""
        before = self.seconds
        seconds(job)
        return self.seconds - before

    def _note(self, event: str, duration_secs: float, **_: Any) -> None:
        self.count += event.endswith("backend_compile_duration")
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            self.seconds += duration_secs


def run_tables(options: Any, tables: Mapping[str, Callable[[Any], Any]]) -> None:
    """Measure and print those that `--tables` names, in this order. Each maps the flags to rows."""
    for name in options.tables:
        check_choice("--tables", name, tables)
    show_machine()
    for name, measure in tables.items():
        if name in options.tables:
            show(name, [*measure(options)])


def show_machine() -> None:
    """Print what the figures were measured on."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    found = environment()
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    processor = named[1] if named else platform.machine()
    print(f"{os.cpu_count()} cores of {processor}; JAX device: {found['device']}; {versions}")


def show(title: str, rows: Any) -> None:
    """Print a table as Markdown."""
    table = pd.DataFrame(rows)
    lines = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    print(f"\n{title}\n")
    for line in lines:
        print("|", " | ".join(map(_cell, line)), "|", flush=True)


def _cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return "" if value != value else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
