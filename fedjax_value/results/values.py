"""What a front door returns: values with their clients' names, as a table, payouts or a report.

pandas and the pages are imported when they are first used, to keep `import fedjax_value` light.
"""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Array, Float

from fedjax_value.core.checks import InputError
from fedjax_value.core.ids import Id
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.round import Estimate
from fedjax_value.core.storage import as_json
from fedjax_value.policies.payouts import payouts_in_cents, to_cents
from fedjax_value.results.about import About
from fedjax_value.training.history import Entry
from fedjax_value.valuation.ledger import Ledger
from fedjax_value.valuation.methods import NO_BASIS_FOR_PAY

if TYPE_CHECKING:
    import pandas as pd


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Values:
    """What each client's update did in a round. `fv.ClientValues` adds to it for a whole run.

    One round's values do not say what anybody's data was worth, so they are no basis for pay.

    Attributes:
        estimate: The method's result.
        sizes: Each client's number of samples. 0 for one that is excluded.
        ids: Their names.
        about: The metric, and its `baseline` and `joint` values.
        settings: The pairs of names and values that a report lists.
    """

    estimate: Estimate
    sizes: np.ndarray
    ids: tuple[Id, ...] = dataclasses.field(metadata=STATIC)
    about: About = dataclasses.field(metadata=STATIC)
    settings: tuple[tuple[str, Any], ...] = dataclasses.field(metadata=STATIC)

    @property
    def values(self) -> Float[Array, " n"]:
        """In the metric's unit. Shapley values sum to the joint score less the baseline."""
        return self.estimate.values

    @property
    def stderr(self) -> Float[Array, " n"]:
        """±1.96 of it is a 95% interval. Zeros mean that nothing was sampled."""
        return self.estimate.stderr

    def table(self) -> "pd.DataFrame":
        """A row for each client, indexed by id: its `value`, `stderr`, `rank` and `samples`."""
        import pandas as pd

        from fedjax_value.results import tables

        columns = {
            "value": np.asarray(self.values, float),
            "stderr": np.asarray(self.stderr, float),
            "rank": tables.ranks(self.values, ~np.asarray(self.estimate.excluded)),
            "samples": self.sizes if (self.sizes % 1).any() else self.sizes.astype(int),
        }
        return pd.DataFrame(columns, pd.Index(self.ids, name="client"))

    def payouts(self, budget: float) -> "pd.Series":
        """Amounts by id, rounded to whole cents that sum to `budget`, for the positive values.

        Only whole-run values can be paid by. For a round's, it raises an `InputError`.
        """
        import pandas as pd

        if dict(self.settings)["method"] != "whole-run":
            raise InputError(
                f"these values cannot share a budget: {NO_BASIS_FOR_PAY}. Use fv.value_clients, "
                "or fv.payouts(values, budget) if you do mean to pay for this round"
            )
        amounts = payouts_in_cents(self.values, budget) / 100
        return pd.Series(amounts, pd.Index(self.ids, name="client"), name="amount")

    def report(
        self,
        folder: str | os.PathLike,
        budget: float | None = None,
        *,
        open_books: bool = False,
        name: str = "",
        overwrite: bool = False,
    ) -> Path:
        """Write the tables and `report.html`, whose path it gives; for a whole run, statements too.

        With a `budget`, they have `payouts`. A statement then has its member's value and share only
        with `open_books`, since those give the budget away. `name` says what the data are. A
        folder that holds a run is refused, unless `overwrite` is true.
        """
        from fedjax_value.results import folder as run_folder
        from fedjax_value.results import report, tables

        out, config = Path(folder), dict(self.settings) | {"budget": None, "open_books": open_books}
        if budget is not None:
            self.payouts(budget)
            config["budget"] = to_cents(budget) / 100
        record = self._record(config, name)
        with run_folder.writing(out, record, overwrite) as (scratch, _):
            self._write(record["data"]["name"], scratch)
            if budget is not None:
                tables.write(tables.amounts(self.ids, self.values, budget), scratch / "payouts.csv")
            self.about.write(scratch)
            report.write(scratch, as_json(record))
        return out / "report.html"

    def _record(self, config: dict[str, Any], name: str) -> dict[str, Any]:
        from fedjax_value.results import folder

        command = "value_clients" if config["method"] == "whole-run" else "value_round"
        return folder.new_record(command, config, name, None)

    def _write(self, name: str, out: Path) -> None:
        from fedjax_value.results import by_round

        method, cohort = dict(self.settings)["method"], np.arange(len(self.ids))
        notes = {"metric_before": self.about.baseline, "metric_after": self.about.joint}
        entry = Entry(cohort, {method: self.estimate}, np.nan, notes)
        ledger = Ledger.start(self.ids, beta=0).record(self.estimate)
        by_round.write([entry], method, ledger, self.table()["samples"], out)

    def __repr__(self) -> str:
        about, method = self.about, dict(self.settings)["method"]
        head = (
            f"What each client's update did in this round, by {method}: {about.title} went from "
            f"{about.baseline:.4g} to {about.joint:.4g}"
        )
        return f"{head}\n{self.table().to_string(float_format='{:.4g}'.format, max_rows=40)}"
