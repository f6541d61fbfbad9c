"""The three results for samples. Each has `values`, `table()` and `report(folder)`."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, ValuationWarning, check_count, is_concrete
from fedjax_value.core.records import STATIC, Id, pytree
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.reports.about import About
from fedjax_value.samples.divergence import DIVERGED, Stability
from fedjax_value.samples.labels import RunningLogits, scores
from fedjax_value.samples.window import Accounts
from fedjax_value.training.storage import as_json

if TYPE_CHECKING:  # pandas and the writers are slow to import, so they are imported where needed.
    import pandas as pd

Folder = str | os.PathLike
Names = Sequence[str]
Text = Callable[[Any], str]

# How many samples a page shows at either end: of all, and for each group of validation rows. And
# the most groups that are drawn.
_SHOWN, _SHOWN_A_GROUP, _MOST_DRAWN = 10, 5, 24


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class SampleValues:
    """Values for N samples, in the order in which the clients' samples were given.

    Attributes:
        values: How much each sample lowered the validation loss. Higher means more helpful.
        client_values: Their sum for each client.
        params: The trained model.
        drop: Ripple Shapley: the part of `values` earned in the rounds that used the sample.
        ripple: Ripple Shapley: the part earned in later rounds.
        by_round: Each client's value, by the round in which its samples were used.
        trajectories: For each tracked sample, what it earned at depth 1, 2, …
        history: Ripple Shapley: the run's `Entry` for each round.
        diverged: Whether training was unstable. The values are then NaN.
        sizes, roster: The clients' numbers of samples, and their ids.
        labels: Each sample's label, or None unless it has just one.
        settings: Those that a report lists.
    """

    values: Float[Array, " samples"]
    client_values: Float[Array, " n"]
    params: PyTree
    drop: Any = None
    ripple: Any = None
    by_round: Any = None
    trajectories: Any = None
    history: Any = None
    diverged: bool = dataclasses.field(default=False, metadata=STATIC)
    sizes: Any = None
    roster: Any = None
    labels: Any = None
    settings: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), metadata=STATIC)

    @classmethod
    def of(
        cls,
        accounts: Accounts,
        params: PyTree,
        stability: Stability,
        clients: Clients,
        rounds: Any,
        settings: dict[str, Any],
        **parts: Any,
    ) -> "SampleValues":
        # Under `jit`, a run that diverged gets its NaN values but no warning.
        values, by_client = accounts.sums(clients)
        parts |= {"values": values, "client_values": by_client, "by_round": accounts.by_round}
        stable = stability.holds(by_client, rounds)
        if diverged := is_concrete(stable) and not stable:
            warnings.warn(DIVERGED, ValuationWarning, stacklevel=3)
        if diverged or not is_concrete(stable):
            parts = jax.tree.map(lambda leaf: jnp.where(stable, leaf, jnp.nan), parts)
        parts |= {
            "sizes": clients.sizes,
            "roster": clients.roster,
            "settings": (*settings.items(),),
        }
        labels = clients.y if _is_one_each(clients.y) else None
        return cls(params=params, diverged=diverged, labels=labels, **parts)

    @property
    def ids(self) -> tuple[Id, ...]:
        """The clients' names."""
        return self.roster.ids

    def table(self) -> "pd.DataFrame":
        """Each sample's `client`, `row`, `value`, `rank`, and any `label`, `drop` and `ripple`."""
        return _table(self, self.values, label=self.labels, drop=self.drop, ripple=self.ripple)

    def report(
        self, folder: Folder, *, name: str = "", class_names: Names = (), overwrite: bool = False
    ) -> Path:
        """Write the tables and `report.html`, whose path it gives. `name` is that of the data."""
        with _reporting(folder, dict(self.settings), name, overwrite) as out:
            table, totals = self.table(), np.asarray(self.client_values)
            _write(self, out, table, _named(_ends(table, _SHOWN), class_names), total=totals)
        return Path(folder, "report.html")


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LabelScores:
    """How far each of N labels can be trusted, in the order of the clients' samples.

    Attributes:
        values: The log odds that the label is right. Below 0 it is more likely wrong. Where labels
            are no classes, it is minus the sample's loss before the model memorised.
        suggested: The given class, or for a value below 0 the likeliest other.
            None where labels are no classes.
        labels: The given classes, or None likewise.
        loss: Each sample's loss under the last global model: the free baseline.
        worth_checking: How many of the lowest are worth a look.
        params: The trained model.
        sizes: Each client's number of samples.
        ids: Their names.
        diverged: Whether training was unstable. The values are then NaN.
        settings: Those that a report lists.
    """

    values: np.ndarray
    suggested: np.ndarray | None
    labels: np.ndarray | None
    loss: np.ndarray
    worth_checking: int
    params: PyTree
    sizes: np.ndarray
    ids: tuple[Id, ...] = dataclasses.field(metadata=STATIC)
    diverged: bool = dataclasses.field(default=False, metadata=STATIC)
    settings: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), metadata=STATIC)

    @classmethod
    def of(
        cls, seen: RunningLogits, clients: Clients, params: PyTree, **settings: Any
    ) -> "LabelScores":
        unranked = np.full(len(seen.loss), np.nan), None, None, 0
        values, suggested, given, count = scores(seen.blend, clients) if seen.sound else unranked
        run = params, np.diff(np.asarray(clients.offsets)), clients.ids, not seen.sound
        listed = ("method", "label scores"), *settings.items()
        return cls(values, suggested, given, seen.loss, count, *run, listed)

    @property
    def suspects(self) -> np.ndarray:
        """The positions of the samples that are worth checking, the worst first."""
        return np.argsort(self.values, kind="stable")[: self.worth_checking]

    def table(self) -> "pd.DataFrame":
        """Each sample's `client`, `row`, `value`, `rank`, `label`, `suggested`, `loss`, `check`."""
        check = np.isin(np.arange(len(self.values)), self.suspects)
        classes = {"label": self.labels, "suggested": self.suggested}
        return _table(self, self.values, **classes, loss=self.loss, check=check)

    def report(
        self, folder: Folder, *, name: str = "", class_names: Names = (), overwrite: bool = False
    ) -> Path:
        """Write the tables and `report.html`, whose path it gives. `name` is that of the data."""
        with _reporting(folder, dict(self.settings), name, overwrite) as out:
            table = self.table()
            worst = _named(table.iloc[self.suspects[: 2 * _SHOWN]], class_names)
            _write(self, out, table, worst, worth_checking=_sums(table["check"], self.sizes))
        return Path(folder, "report.html")

    def __repr__(self) -> str:
        if self.diverged:
            return f"No scores: {DIVERGED}"
        head = f"{self.worth_checking:,} of {len(self.values):,} labels are worth checking"
        worst = self.table().drop(columns=["rank", "check"]).iloc[self.suspects[:10]]
        return f"{head}\n{worst.to_string(float_format='{:.3g}'.format)}" if len(worst) else head


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Attribution:
    """What each of N samples did in a saved run, in the order of the clients and of their rows.

    Attributes:
        values: To first order, how much the validation loss would rise without each sample.
        by_group: By name, the same for the loss of each group of validation rows.
        ids: The clients' names.
        sizes: Their numbers of samples.
        diverged: Whether training was unstable. The values are then NaN, and have no ranks.
        about: The first and the last validation loss, and any failed checks.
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
        return _sums(self.values, self.sizes)

    def table(self, group: Any = None) -> "pd.DataFrame":
        """Each sample's `client`, `row`, `value`, `rank`, `label` and `loss`; or for one group."""
        if group is not None and group not in self.by_group:
            raise InputError(f"there is no group {group!r}; the groups are {[*self.by_group]}")
        values = self.values if group is None else self.by_group[group]
        return _table(self, values, label=self._labels(), loss=self.loss)

    def top(self, group: Any = None, count: int = 5, *, text: Text | None = None) -> "pd.DataFrame":
        """The rows of `table` that did most for a group, and then those that did most against it.

        `text(x)` puts one sample's input into words, as a tokenizer's `decode` does.
        """
        ends = _ends(self.table(group), check_count("count", count))
        if text:
            inputs = map(self.input, ends.index)
            ends = ends.assign(text=["" if x is None else str(text(x)) for x in inputs])
        return ends

    def input(self, sample: int) -> Any:
        """The `x` of the sample at that position, or None if it stayed with its client."""
        ends = self.sizes.cumsum()
        owner = int(np.searchsorted(ends, sample, side="right"))
        data, row = self.data[owner], sample - ends[owner] + self.sizes[owner]
        return None if data is None else trees.take(data[0], row)

    def report(
        self,
        folder: Folder,
        *,
        name: str = "",
        class_names: Names = (),
        text: Text | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write the tables and `report.html`, whose path it gives.

        The page shows the top samples of each group: as pictures if they are images, and in words
        if there is `text`. `name` says what the data are.
        """
        with _reporting(folder, self.settings, name, overwrite) as out:
            self.write(out, class_names, text)
        return Path(folder, "report.html")

    def write(self, out: Path, class_names: Names, text: Text | None) -> None:
        # The tables and the picture that the page is made from.
        import pandas as pd

        from fedjax_value.reports import plots, tables

        (x, y), groups, causes, strips = self.validation, [], [], []
        for number, (group, rows) in enumerate([(None, None), *self.groups.items()]):
            top = _named(self.top(group, _SHOWN_A_GROUP, text=text), class_names)
            about = {"group": number, "name": "all validation rows", "rows": trees.length(y)}
            example = None if rows is None else trees.take(x, rows[0])
            if rows is not None:
                given = np.unique(y[rows]) if hasattr(y, "shape") else []
                label = _name(given[0].item(), class_names) if len(given) == 1 else ""
                is_class = label and not isinstance(group, str) and group == given[0]
                about |= {"name": label if is_class else str(group), "rows": len(rows)}
                about |= {"label": label} | ({"text": str(text(example))} if text else {})
            groups.append(about)
            causes.append(top.assign(group=number))
            strips.append((about, example, top.assign(x=[*map(self.input, top.index)])))
        by_group = {f"value for {group}": values for group, values in self.by_group.items()}
        samples = pd.concat([self.table(), pd.DataFrame(by_group)], axis=1).rename_axis("sample")
        _write(self, out, samples, pd.concat(causes), self.about, total=self.client_values)
        tables.write(pd.DataFrame(groups), out / "groups.csv")
        if not self.diverged and plots.as_picture(trees.take(x, 0)) is not None:
            plots.causes(strips[:_MOST_DRAWN], _SHOWN_A_GROUP, out / "causes.png")

    def _labels(self) -> np.ndarray | None:
        """If every sample is at hand, and has one."""
        held = [data and data[1] for data, size in zip(self.data, self.sizes, strict=True) if size]
        return np.concatenate([*map(np.ravel, held)]) if all(map(_is_one_each, held)) else None

    def __repr__(self) -> str:
        about = self.about
        if self.diverged:
            return f"No values: {about.failed_checks[0]}"
        head = (
            f"What each of {len(self.values):,} samples did: the validation loss went from "
            f"{about.baseline:.4g} to {about.joint:.4g}"
        )
        return f"{head}\n{self.top().drop(columns='side').to_string(float_format='{:.3g}'.format)}"


Result = SampleValues | LabelScores | Attribution


def _table(result: Result, values: Any, **more: Any) -> "pd.DataFrame":
    """Each sample's `client`, its `row` there, its `value`, its `rank`, and any `more` columns.

    The highest value has the rank 1. A value of NaN has none.
    """
    import pandas as pd

    sizes, values = np.asarray(result.sizes), pd.Series(np.asarray(values, float))
    columns = {
        "client": pd.Series(result.ids).repeat(sizes.tolist()).to_numpy(),
        "row": np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes),
        "value": values,
        "rank": values.rank(method="first", ascending=False).astype("Int64"),
    }
    more = {name: np.ravel(column) for name, column in more.items() if column is not None}
    return pd.DataFrame(columns | more).rename_axis("sample")


def _ends(table: "pd.DataFrame", count: int) -> "pd.DataFrame":
    """The rows that helped most, and then those that hurt most, each with its `side`."""
    table = table.dropna(subset="value").sort_values("rank")
    table = table.assign(side=np.where(table["value"] > 0, "for", "against"))
    good, bad = table[table["value"] > 0], table[table["value"] < 0]
    return table.loc[[*good.index[:count], *bad.index[::-1][:count]]]


def _sums(column: Any, sizes: np.ndarray) -> np.ndarray:
    return np.array([part.sum() for part in np.split(np.asarray(column), sizes.cumsum()[:-1])])


def _is_one_each(y: Any) -> bool:
    return hasattr(y, "shape") and y.size == len(y)


def _name(label: Any, class_names: Names) -> str:
    names: dict[Any, str] = dict(enumerate(class_names))
    return str(names.get(label, f"{label:.4g}" if isinstance(label, float) else label))


def _named(table: "pd.DataFrame", class_names: Names) -> "pd.DataFrame":
    """With names in place of the classes' numbers."""
    name, columns = functools.partial(_name, class_names=class_names), ("label", "suggested")
    return table.assign(**{c: table[c].map(name) for c in columns if c in table})


def _write(
    result: Result, out: Path, samples: Any, shown: Any, about: About | None = None, **totals: Any
) -> None:
    """What every result writes: all samples, those that the page shows, and the clients."""
    import pandas as pd

    from fedjax_value.reports import tables

    clients = pd.DataFrame({"client": result.ids, "samples": np.asarray(result.sizes), **totals})
    tables.write(samples.reset_index(), out / "samples.csv")
    tables.write(shown.reset_index(), out / "causes.csv")
    tables.write(clients, out / "values.csv")
    (about or About("loss", failed_checks=(DIVERGED,) * result.diverged)).write(out)


@contextlib.contextmanager
def _reporting(out: Folder, settings: dict[str, Any], name: str, overwrite: bool) -> Iterator[Path]:
    """A folder for the tables. When the block ends, they and their page are moved to `out`."""
    from fedjax_value.reports import folder, report

    record = folder.new_record("samples", settings, name, None)
    with folder.writing(Path(out), record, overwrite) as (scratch, _):
        yield scratch
        report.write(scratch, as_json(record))
