"""What earlier releases stored, in today's form."""

from typing import Any


def run_record(record: dict[str, Any]) -> dict[str, Any]:
    """A `run.json`, with the settings that were then fixed and now have another default."""
    config = record["config"]
    if record["command"] == "duo" and "retrain" in config["method"]:
        config = {"retrain_from_start": True} | config
    return record | {"config": config}
