"""What `fv.value_samples` returns."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, check_count
from fedjax_value.core.records import Id
from fedjax_value.reports.about import About
from fedjax_value.samples.accounts import listed
from fedjax_value.training.storage import as_json

if TYPE_CHECKING:
    import pandas as pd

Text = Callable[[Any], str]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Attribution:
    """What each of N samples did in a saved run, in the order of the clients and of their rows.

    Attributes:
        values: To first order, how much the validation loss would rise without each sample.
        by_group: By name, the same for the loss of each group of validation rows.
        ids: The clients' names.
        sizes: Their numbers of samples.
        diverged: Whether training was unstable. The values are then NaN, and have no ranks.
        about: The first and the last validation loss, and any reasons for doubt.
        groups: By name, each group's rows.
        validation: Its `x`, and the labels that the groups' losses were taken on.
        data: Each client's `(x, y)`, or None if it ran its own part.
        settings: Those that a report lists.
    """

    values: np.ndarray
    by_group: dict[Any, np.ndarray]
    ids: tuple[Id, ...]
    sizes: np.ndarray
    diverged: bool
    about: About
    groups: dict[Any, np.ndarray]
    validation: tuple[Any, Any]
    data: tuple[Any, ...]
    settings: dict[str, Any]
    _losses: Callable[[], np.ndarray]

    @functools.cached_property
    def loss(self) -> np.ndarray:
        """Each sample's own loss under the last checkpoint: the baseline.

        It takes a pass over the samples, which is made when it or a table is first asked for.
        """
        return self._losses()

    @property
    def client_values(self) -> np.ndarray:
        """The values' sum for each client. It is not what the client's data was worth."""
        return np.array([own.sum() for own in np.split(self.values, self.sizes.cumsum()[:-1])])

    def table(self, group: Any = None) -> "pd.DataFrame":
        """Each sample's `client`, `row`, `value`, `rank`, `label` and `loss`; or for one group."""
        if group is not None and group not in self.by_group:
            raise InputError(f"there is no group {group!r}; the groups are {[*self.by_group]}")
        values = self.values if group is None else self.by_group[group]
        return listed(self.ids, self.sizes, values, label=self._labels(), loss=self.loss)

    def top(self, group: Any = None, count: int = 5, *, text: Text | None = None) -> "pd.DataFrame":
        """The rows of `table` that did most for a group, and then those that did most against it.

        `text(x)` puts one sample's input into words, as a tokenizer's `decode` does.
        """
        table = self.table(group).dropna(subset="value").sort_values("rank")
        table = table.assign(side=np.where(table["value"] > 0, "for", "against"))
        good, bad = table[table["value"] > 0], table[table["value"] < 0]
        ends = table.loc[[*good.index[: check_count("count", count)], *bad.index[::-1][:count]]]
        if text:
            inputs = map(self.input, ends.index)
            ends = ends.assign(text=["" if x is None else str(text(x)) for x in inputs])
        return ends

    def input(self, sample: int) -> Any:
        """The `x` of the sample at that position, or None if it stayed with its client."""
        ends = self.sizes.cumsum()
        owner = int(np.searchsorted(ends, sample, side="right"))
        own, row = self.data[owner], sample - ends[owner] + self.sizes[owner]
        return None if own is None else trees.take(own[0], row)

    def report(
        self,
        folder: str | os.PathLike,
        *,
        name: str = "",
        class_names: Sequence[str] = (),
        text: Text | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write the tables and `report.html`, whose path it gives.

        The page shows the top samples of each group: as pictures if they are images, and in words
        if there is `text`. `name` says what the data are.
        """
        from fedjax_value.reports import attribution_files, report
        from fedjax_value.reports import folder as run_folder

        out, record = Path(folder), run_folder.new_record("samples", self.settings, name, None)
        with run_folder.writing(out, record, overwrite) as (scratch, _):
            attribution_files.write(self, scratch, class_names, text)
            report.write(scratch, as_json(record))
        return out / "report.html"

    def _labels(self) -> np.ndarray | None:
        """If every sample is at hand, and has one."""
        held = [own and own[1] for own, size in zip(self.data, self.sizes, strict=True) if size]
        if any(not hasattr(y, "shape") or y.size != len(y) for y in held):
            return None
        return np.concatenate([y.ravel() for y in jax.tree.leaves(held)])

    def __repr__(self) -> str:
        about = self.about
        if self.diverged:
            return f"No values: {about.failed_checks[0]}"
        head = (
            f"What each of {len(self.values):,} samples did: the validation loss went from "
            f"{about.baseline:.4g} to {about.joint:.4g}"
        )
        return f"{head}\n{self.top().drop(columns='side').to_string(float_format='{:.3g}'.format)}"
