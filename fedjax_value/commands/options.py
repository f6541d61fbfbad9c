"""Flags and presets."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from fedjax_value.commands import console
from fedjax_value.core.checks import InputError, check_choice, check_count, check_range
from fedjax_value.core.metrics import BUILT_IN, METRICS
from fedjax_value.data.sources import Dataset, load_dataset
from fedjax_value.data.tables.reading import Reading


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    """The flags of every command that writes a folder."""

    out: Path | None = None
    """The folder for the results. The default is a new one under runs/."""
    overwrite: bool = False
    """Replace the run that --out holds."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Reading, Output):
    """The flags of every experiment."""

    preset: str = "quick"
    """quick or paper. It fills in each flag that is not given."""
    data: str | None = None
    """A tensorflow-datasets name, or a path to IDX files, an .npz, a table, class folders or
    CIFAR batches. The quick preset's default is the Fashion-MNIST subset inside the package."""
    label_column: str = "label"
    """A table's column of classes."""
    client_column: str | None = None
    """Its column of client names. The default is the column "client", if it has one."""

    def dataset(self) -> Dataset:
        """Load what the flags name, and say what was made of it."""
        how = {field.name: getattr(self, field.name) for field in dataclasses.fields(Reading)}
        with console.brief_warnings():
            data = load_dataset(
                self.data, label=self.label_column, client=self.client_column, **how
            )
        for note in data.notes:
            console.say(note)
        return data


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resuming:
    """The flags of a command that saves checkpoints."""

    resume: bool = False
    """Go on from the last checkpoint in --out, or without that flag from the newest unfinished run
    under runs/ that has the same flags. With nothing saved, just start."""
    save_every: float = 20.0
    """Seconds from one checkpoint to the next."""

    def __post_init__(self) -> None:
        check_range("--save-every", self.save_every, 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scoring:
    """The flags for how a classifier is scored."""

    metric: str = "accuracy"
    """accuracy, balanced-accuracy, macro-f1, auroc or negative-loss. Methods that follow the loss's
    gradient, as Ripple does, report the model's score by it, and keep their values."""
    validation_share: float | None = None
    """The part of the test split that is the validation set: 0.2. The rest stays for testing."""

    def scoring(self) -> dict[str, Any]:
        """The flags, checked, as `federate` takes them."""
        choices = {
            name: named.metric for name, named in METRICS.items() if named.metric in BUILT_IN
        }
        check_choice("--metric", self.metric.lower(), choices)
        if self.validation_share is not None and not 0 < self.validation_share < 1:
            raise InputError(
                f"--validation-share must be between 0 and 1, not {self.validation_share:g}"
            )
        return {"metric": choices[self.metric.lower()], "validation_share": self.validation_share}


O = TypeVar("O", bound=Options)  # noqa: E741


def with_preset(options: O, presets: Mapping[str, Mapping[str, Any]]) -> O:
    """Fill each flag that is None from the chosen preset."""
    check_choice("--preset", options.preset, presets)
    preset = presets[options.preset]
    missing = {name: value for name, value in preset.items() if getattr(options, name) is None}
    return dataclasses.replace(options, **missing)


def check_counts(options: Options, *names: str) -> None:
    """Raise unless each named flag is at least 1, or was left out."""
    for name in names:
        if getattr(options, name) is not None:
            check_count(f"--{name.replace('_', '-')}", getattr(options, name))


def names(words: Iterable[str]) -> tuple[str, ...]:
    """The distinct names in a flag's words, which may be in any case or joined by commas."""
    return tuple(dict.fromkeys(name for word in words for name in word.lower().split(",") if name))


def check_beta(beta: float) -> None:
    """Raise unless it can be the weight of the past in a moving average."""
    check_range("--beta", beta, 0, 1)
    if beta == 1:
        raise InputError("--beta must be below 1, or the moving average never leaves 0")


def check_seed(seed: int) -> None:
    """Raise for a seed that JAX would cut to 32 bits, and so confuse with another."""
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {seed}")
