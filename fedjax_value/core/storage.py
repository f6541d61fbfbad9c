"""Small records on disk, which are never seen half written."""

import json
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


def difference(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """The settings that differ, in words; empty if none do.

    One that `saved` lacks was added by a later release, and is let through.
    """
    now = as_json(now)
    changed = [name for name in now if name in saved and saved[name] != now[name]]
    return "; ".join(f"{name} {saved[name]}, not {now[name]}" for name in changed)
