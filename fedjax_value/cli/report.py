"""Rebuild a run's page from its files."""

import dataclasses
from pathlib import Path

import tyro
from jinja2 import UndefinedError

from fedjax_value.cli import console
from fedjax_value.core.checks import InputError
from fedjax_value.data.reading import reading
from fedjax_value.reports import files, report


@dataclasses.dataclass(frozen=True)
class Rebuild:
    """Write a run's report.html again, from the files in its folder."""

    run: tyro.conf.Positional[Path]
    """The folder of a run of value, duo, ripple, score or samples."""
    open_books: bool = False
    """Give each member's value and share in its statement, even if the run did not."""


def main(options: Rebuild) -> None:
    """Write the page."""
    if (record := files.read(options.run)) is None:
        raise InputError(
            f"{options.run} has no run.json, so it is not the folder of a finished run"
        )
    with reading(options.run / "run.json", LookupError, TypeError, AttributeError, UndefinedError):
        record["config"] |= {"open_books": True} if options.open_books else {}
        page = report.write(options.run, record)
    console.say(f"Report: {page}")
