"""The tables and pictures of `fv.value_samples`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedjax_value.core import trees
from fedjax_value.reports import plots, tables

if TYPE_CHECKING:
    from fedjax_value.reports.attribution import Attribution

EVERYTHING = "all validation rows"

# How many samples are shown for and against a group; and the most groups that are drawn.
_EACH, _MOST_DRAWN = 5, 24


def write(
    found: "Attribution", out: Path, class_names: Sequence[str], text: Callable[[Any], str] | None
) -> None:
    """All that the report is made from."""
    names = dict(enumerate(map(str, class_names)))

    def named(label: Any) -> str:
        return names.get(label, f"{label:.4g}" if isinstance(label, float) else str(label))

    samples = found.table().reset_index()
    by_group = {f"value for {group}": values for group, values in found.by_group.items()}
    tables.write(pd.concat([samples, pd.DataFrame(by_group)], axis=1), out / "samples.csv")
    totals = {"client": found.ids, "samples": found.sizes, "total": found.client_values}
    tables.write(pd.DataFrame(totals), out / "values.csv")
    found.about.write(out)

    (x, y), groups, causes, strips = found.validation, [], [], []
    for number, (group, rows) in enumerate([(None, None), *found.groups.items()]):
        top = found.top(group, _EACH, text=text).reset_index()
        top = top.assign(label=top["label"].map(named)) if "label" in top else top
        about, example = {"group": number, "name": EVERYTHING, "rows": trees.length(y)}, None
        if rows is not None:
            example, own = trees.take(x, rows[0]), np.unique(y[rows]) if hasattr(y, "shape") else []
            label = named(own[0].item()) if len(own) == 1 else ""
            name = label if label and not isinstance(group, str) and group == own[0] else str(group)
            about |= {"name": name, "rows": len(rows), "label": label}
            about |= {"text": str(text(example))} if text else {}
        groups.append(about)
        causes.append(top.assign(group=number))
        strips.append((about, example, top.assign(x=[*map(found.input, top["sample"])])))
    tables.write(pd.DataFrame(groups), out / "groups.csv")
    tables.write(pd.concat(causes), out / "causes.csv")
    if not found.diverged and plots.as_picture(trees.take(x, 0)) is not None:
        plots.causes(strips[:_MOST_DRAWN], _EACH, out / "causes.png")
