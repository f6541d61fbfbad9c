"""`report.html`: one page that needs no other file and no script, built from a run's folder."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from fedjax_value.core.checks import InputError
from fedjax_value.results import plots, tables

_PICTURES = ("accuracy", "partition", "images", "samples")
_ENDS = 10


def write(run: Path, record: dict[str, Any]) -> Path:
    """Build the page from the tables and plots in `run`. `record` is its `run.json`."""
    if not (run / "values.csv").is_file():
        raise InputError(f"{run} has no values.csv: a report is for a run of duo, ripple or score")
    config = record["config"]
    method = f"ripple {config['variant']}" if "variant" in config else np.ravel(config["method"])[0]
    history = tables.read(run / "history.csv", "round", "client", "value", "stderr")
    rounds, clients = tables.read(run / "rounds.csv", "round"), _clients(run, history)
    pictures = {
        name: _inline(path.read_bytes())
        for name in _PICTURES
        if (path := run / f"{name}.png").is_file()
    }
    if history["round"].nunique() > 1:
        pictures["rounds"] = _drawn(plots.totals_by_round, history, clients["client"].tolist())
        if "metric_after" in rounds:
            label = f"validation {config['metric']}"
            pictures["accuracy"] = _drawn(plots.metric_by_round, rounds["metric_after"], label)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    page = pages.get_template("report.html.jinja").render(
        record=record,
        method=str(method),
        metric=config.get("metric", "accuracy").replace("-", " "),
        rounds=len(rounds),
        last=rounds.iloc[-1].dropna().to_dict(),
        first=rounds.iloc[0].dropna().to_dict(),
        clients=clients.to_dict("records"),
        columns={name: name in clients and clients[name].any() for name in ("noisy", "margin")},
        paid="amount" in clients,
        pictures=pictures,
        samples=_samples(run),
    )
    (path := run / "report.html").write_text(page, encoding="utf-8")
    return path


def _clients(run: Path, history: pd.DataFrame) -> pd.DataFrame:
    """A row for each client, by falling total, with where its bar and interval lie in percent."""
    table = tables.read(run / "values.csv", "client", "samples", "noisy", "value", "total", "rank")
    by_client = history.assign(variance=history["stderr"] ** 2).groupby("client")
    table["rounds"] = table["client"].map(by_client.size()).fillna(0).astype(int)
    table["margin"] = 1.96 * table["client"].map(by_client["variance"].sum()).fillna(0) ** 0.5
    if (run / "payouts.csv").is_file():
        paid = tables.read(run / "payouts.csv", "client", "amount").set_index("client")["amount"]
        table["amount"] = table["client"].map(paid)
    total, reach = table["total"], table["margin"].replace(np.inf, 0)
    low, high = min((total - reach).min(), 0), max((total + reach).max(), 0)
    points = {"zero": 0 * total, "end": total, "low": total - reach, "high": total + reach}
    table = table.assign(**{k: 100 * (v - low) / (high - low or 1) for k, v in points.items()})
    order = table.assign(valued=table["rounds"] > 0)
    return order.sort_values(["valued", "total"], ascending=False, kind="stable")


def _samples(run: Path) -> dict[str, Any]:
    if not (run / "samples.csv").is_file():
        return {}
    table = tables.read(run / "samples.csv", "client", "sample", "label", "corrupted", "value")
    ends = {"Most": table.nlargest(_ENDS, "value"), "Least": table.nsmallest(_ENDS, "value")}
    return {name: end.to_dict("records") for name, end in ends.items()}


def _drawn(plot: Any, *data: Any) -> str:
    plot(*data, picture := io.BytesIO())
    return _inline(picture.getvalue())


def _inline(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
