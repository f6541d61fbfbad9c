"""The ranges of the flags that several commands have."""

import math
from pathlib import Path
from typing import Any

from fedjax_value.core.checks import InputError, check_count, check_range

_COUNTS = ("users", "rounds", "samples", "validation_rows", "batch_size", "local_epochs")
_COUNTS += ("depth", "rank", "subspace", "repeats", "shuffles")


def flag(name: str) -> str:
    """How the command line spells an option."""
    return f"--{name.replace('_', '-')}"


def check_flags(options: Any, *counts: str) -> None:
    """Raise for any such flag that is out of range, or for any of `counts` that is under 1."""
    for name, value in vars(options).items():
        if name == "seed":
            check_seed(value)
        elif value is None or isinstance(value, Path):  # score's --rounds is a folder.
            continue
        elif name in (*_COUNTS, *counts, "noisy_users"):
            check_count(flag(name), value, 0 if name == "noisy_users" else 1)
        elif name in ("learning_rate", "gamma"):  # A rate for each round may be 0 in some.
            check_range(flag(name), value, 0, open_low=not isinstance(value, tuple))
        elif name == "sigma":
            check_range(flag(name), value, 0)
        elif name in ("participation", "flip", "beta"):
            check_range(flag(name), value, 0, 1, open_low=name == "participation")
    if getattr(options, "beta", None) == 1:
        raise InputError("--beta must be below 1, or the moving average never leaves 0")
    if not math.isfinite(getattr(options, "baseline", None) or 0):
        raise InputError(f"--baseline must be finite, not {options.baseline}")


def check_seed(seed: int) -> None:
    """Raise for a seed that JAX would cut to 32 bits, and so confuse with another."""
    if check_count("--seed", seed, 0) >= 2**32:
        raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {seed}")
