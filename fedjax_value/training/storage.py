"""Small records on disk, which are never seen half written."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedjax_value.core.checks import InputError


def write_json(path: Path, record: Any) -> None:
    """Replace the file in one step. Paths and the like are written as their text."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(json.dumps(record, indent=2, default=str) + "\n", encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """What `write_json` wrote."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def check_version(path: Path, record: Any, latest: int) -> None:
    """Refuse a record that is not ours, or that a later release wrote."""
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version, so fedjax_value did not write it")
    if version > latest:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {latest}: upgrade"
        )


def as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as they are after being written and read."""
    return json.loads(json.dumps(dict(settings), default=str))


def signature(**seen: Any) -> dict[str, Any]:
    """A setting that stands for some code. Its lists of numbers are compared up to rounding."""
    return {"signature of code": seen}


def difference(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """The settings that differ, in words; empty if none do.

    One that `saved` lacks was added by a later release, and is let through.
    """
    now = as_json(now)
    changes = (_change(name, saved[name], now[name]) for name in now if name in saved)
    return "; ".join(filter(None, changes))


def _change(name: str, old: Any, new: Any) -> str:
    if not all(isinstance(side, dict) and side.keys() == signature().keys() for side in (old, new)):
        return "" if old == new else f"{name} {old}, not {new}"
    (old,), (new,) = old.values(), new.values()
    same = all(_close(old[key], new[key]) for key in old.keys() & new)
    return "" if same else f"a different {name}"


def _close(old: Any, new: Any) -> bool:
    if not (isinstance(old, list) and isinstance(new, list) and len(old) == len(new)):
        return old == new
    # Another device may round a product to 10 bits.
    return not math.dist(old, new) > 2e-3 * math.hypot(*old)
