"""What a front door returns: values with their clients' names, as a table, payouts or a report.

pandas and the pages are imported when they are first used, to keep `import fedjax_value` light.
"""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Array, Float

from fedjax_value.clients.whole_run import verdicts
from fedjax_value.clients.whole_run.study import WholeRunStudy
from fedjax_value.core.checks import InputError
from fedjax_value.core.metrics import name_of
from fedjax_value.core.records import STATIC, Id, pytree
from fedjax_value.core.round import Estimate
from fedjax_value.games.base import Game
from fedjax_value.reports.about import About
from fedjax_value.reports.payouts import payouts_in_cents, to_cents
from fedjax_value.training.checkpoint import fingerprint
from fedjax_value.training.history import Entry
from fedjax_value.training.methods import NO_BASIS_FOR_PAY
from fedjax_value.training.storage import as_json
from fedjax_value.training.valuation import Ledger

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

        from fedjax_value.reports import tables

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
        from fedjax_value.reports import folder as run_folder
        from fedjax_value.reports import report, tables

        out, config = Path(folder), dict(self.settings) | {"budget": None, "open_books": open_books}
        if budget is not None:
            self.payouts(budget)
            config["budget"] = to_cents(budget) / 100
        record = self._record(config, name)
        with run_folder.writing(out, record, overwrite) as (scratch, _):
            self.write(record["data"]["name"], scratch)
            if budget is not None:
                tables.write(tables.amounts(self.ids, self.values, budget), scratch / "payouts.csv")
            self.about.write(scratch)
            report.write(scratch, as_json(record))
        return out / "report.html"

    def _record(self, config: dict[str, Any], name: str) -> dict[str, Any]:
        from fedjax_value.reports import folder

        command = "value_clients" if config["method"] == "whole-run" else "value_round"
        return folder.new_record(command, config, name, None)

    def write(self, name: str, out: Path) -> None:
        from fedjax_value.reports import report

        method, cohort = dict(self.settings)["method"], np.arange(len(self.ids))
        notes = {"metric_before": self.about.baseline, "metric_after": self.about.joint}
        entry = Entry(cohort, {method: self.estimate}, np.nan, notes)
        ledger = Ledger.start(self.ids, beta=0).record(self.estimate)
        report.write_rounds([entry], method, ledger, self.table()["samples"], out)

    def __repr__(self) -> str:
        about, method = self.about, dict(self.settings)["method"]
        head = (
            f"What each client's update did in this round, by {method}: {about.title} went from "
            f"{about.baseline:.4g} to {about.joint:.4g}"
        )
        return f"{head}\n{self.table().to_string(float_format='{:.4g}'.format, max_rows=40)}"


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ClientValues(Values):
    """What each client's data was worth: the values to pay by.

    `estimate` is as `fv.WholeRunStudy.estimate` gives it. `about` has the baseline, the cost,
    `advice` on what would shrink the errors most, and the `failed_checks`. `game` is the surrogate,
    for other estimators, such as `fv.banzhaf`.
    """

    game: Game | None = dataclasses.field(default=None, metadata=STATIC)

    @classmethod
    def of(cls, study: WholeRunStudy, **settings: Any) -> "ClientValues":
        """The result of a study. `settings` describe the learner, for the report."""
        estimate = study.estimate()
        about = About(
            metric=name_of(study.metric),
            validation_rows=len(study.y),
            baseline=float(estimate.info["baseline"]),
            baseline_is=study.baseline_is,
            joint=float(estimate.info["joint"]),
            trainings=study.spent,
            seeds=study.seeds,
            exact=bool(estimate.info["exact"]),
            advice=verdicts.advice(estimate),
            failed_checks=tuple(verdicts.failed_checks(estimate)),
        )
        own = {"method": "whole-run", "trainings": study.trainings, "seeds": study.seeds}
        own |= {"metric": about.metric, "outputs": study.kind, "labels": fingerprint(study.y)}
        return cls(
            estimate, study.sizes, study.ids, about, tuple((settings | own).items()), study.game()
        )

    def table(self) -> "pd.DataFrame":
        """A row for each client, indexed by id.

        Besides `value`, `stderr`, `rank` and `samples`, it has the `share` of a budget, with its
        95% interval from `share_low` to `share_high`; the `best_rank` and `worst_rank` that the
        errors allow; the score `alone`, and the `gain` over that by joining; and the parts of
        `stderr`. An excluded client has 0 samples.
        """
        table = super().table()
        info, values = self.estimate.info, np.asarray(self.values, float)
        counted = ~np.asarray(self.estimate.excluded)
        above = self._distinct() & (values[:, None] < values) & counted & counted[:, None]
        ranks = table["rank"].to_numpy()
        low, high = verdicts.share_intervals(values, info["covariance"]) * counted
        alone = np.asarray(info["alone"], float)
        columns = {
            "share": verdicts.shares(values),
            "share_low": low,
            "share_high": high,
            "best_rank": np.where(counted, 1 + above.sum(1), ranks),
            "worst_rank": np.where(counted, counted.sum() - above.sum(0), ranks),
            "alone": alone,
            "gain": float(info["joint"]) - alone,
        }
        parts = {name: np.asarray(info[name], float) for name in info if name.startswith("stderr_")}
        return table.assign(**columns, **parts)

    def ties(self) -> list[tuple[Id, Id]]:
        """The pairs that cannot be told apart: the 95% interval of their difference holds 0."""
        counted = ~np.asarray(self.estimate.excluded)
        pairs = np.argwhere(np.triu(~self._distinct() & counted & counted[:, None], 1))
        return [(self.ids[first], self.ids[second]) for first, second in pairs]

    def write(self, name: str, out: Path) -> None:
        from fedjax_value.reports import plots, tables

        tables.write(table := tables.whole_run_values(self.table()), out / "values.csv")
        tables.write(tables.ties(self.ties()), out / "ties.csv")
        title = f"What each client's data was worth\n{name}".strip()
        plots.intervals(table, out / "values.png", title, self.about.title)

    def __repr__(self) -> str:
        about, shown = self.about, ["value", "stderr", "rank", "samples", "share"]
        head = (
            f"What each client's data was worth, in {about.title}: {about.joint:.4g} together, "
            f"against {about.baseline:.4g} for {about.baseline_is}"
        )
        table = self.table()[shown].to_string(float_format="{:.4g}".format, max_rows=40)
        return "\n".join([head, table, *about.failed_checks, about.advice]).rstrip()

    def _distinct(self) -> np.ndarray:
        return verdicts.distinct(np.asarray(self.values), self.estimate.info["covariance"])
