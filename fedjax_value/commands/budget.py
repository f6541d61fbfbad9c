"""The `--budget` flag."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedjax_value.commands import console
from fedjax_value.core.checks import InputError
from fedjax_value.core.ids import Id
from fedjax_value.policies.payouts import to_cents
from fedjax_value.results import folder, tables
from fedjax_value.valuation.methods import METHODS, NO_BASIS_FOR_PAY


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    """For the commands that value clients."""

    budget: float | None = None
    """Share this amount among the clients with a positive value, and write payouts.csv. Only
    whole-run values can be paid by."""
    open_books: bool = False
    """Give a member's value and share in its statement, beside its payout. It can then work out
    the budget."""

    def check_budget(self, method: str, advice: str = "") -> None:
        """Refuse an amount that cannot be paid, or a method that is no basis for pay."""
        if self.budget is None:
            return
        to_cents(self.budget, "--budget")
        stored = [record["config"].get("budget") for record in folder.resumed(self)]
        if METHODS[method].question != "data" and self.budget not in stored:
            raise InputError(f"--budget cannot be shared by {method}: {NO_BASIS_FOR_PAY}{advice}")

    def unset_budget(self, method: str) -> list[str]:
        """For `folder.as_started`: a budget that cannot be paid need not be given again."""
        return ["budget"] * (self.budget is None and METHODS[method].question != "data")

    def pay(self, method: str, ids: Sequence[Id], totals: Any, out: Path) -> None:
        """Write `payouts.csv`, if there is a budget."""
        if self.budget is None:
            return
        if METHODS[method].question != "data":  # The run was resumed with its budget.
            return console.say(f"warning: nobody is paid: {NO_BASIS_FOR_PAY}", error=True)
        table = tables.amounts(ids, totals, self.budget)
        tables.write(table, out / "payouts.csv")
        if paid := (table["amount"] > 0).sum():
            console.say(f"Paid {self.budget:,.2f} to {paid} of {len(table)} clients")
        elif self.budget:
            console.say("warning: no client's total is positive, so nobody is paid", error=True)
