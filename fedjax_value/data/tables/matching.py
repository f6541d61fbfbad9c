"""Which row of a table of predictions belongs to which validation label."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from fedjax_value.core.checks import InputError
from fedjax_value.data.tables import columns
from fedjax_value.data.tables.table import UNNAMED, Table, key_of

# So many distinct predictions are not in order by chance.
_FEWEST_SORTED = 10
_ADVICE = "give every table, the labels too, a column of the rows' ids"


class Matching:
    """Rows are matched by an id under any name, or else by position if nothing speaks against it.

    Attributes:
        keys: Each table's columns of predictions.
        orders: Where each label's row stands in each table.
    """

    def __init__(
        self, labels: Table, label: str, tables: Sequence[Table], is_class: Callable[[str], bool]
    ) -> None:
        self.labels, count = labels, len(labels.lines)
        self.ignored = set(map(key_of, labels.reading.ignore))
        for table in tables:
            if len(table.lines) != count:
                raise InputError(
                    f"{table.path} has {len(table.lines):,} rows under its header, but "
                    f"{labels.path} has {count:,}"
                )
        self._ids = _ids([labels, *tables], lambda key: key == label or is_class(key))
        self.keys, self.orders, self._unmatched = {}, {}, []
        for table in tables:
            order = self._by_id(table)
            self._unmatched += [table] * (order is None)
            self.orders[table] = np.arange(count) if order is None else order
            keys = [k for k in table.titles if k not in self._ids[table] and k not in self.ignored]
            keys = [key for key in keys if key != label] or keys
            carried = [key for key in keys if not is_class(key) and self._is_carried(table, key)]
            self.keys[table] = [key for key in keys if key not in carried] or keys
        self._check_same_order()
        ways = ("position" if table in self._unmatched else "id" for table in tables)
        self.notes = [f"Predictions are matched to the labels by {way}" for way in ways]

    def check_unsorted(self, outputs: Mapping[Table, np.ndarray], regression: bool) -> None:
        """Refuse a table that has no ids to match by, and is sorted by its predictions."""
        found = [table for table in self._unmatched if _is_sorted(outputs[table])]
        # A regression's rows may be in the order of its one feature.
        if found and not (regression and len(found) == len(outputs)):
            raise InputError(
                f"{found[0].path} is sorted by its predictions, so its rows may be in another "
                f"order than the labels: {_ADVICE}"
            )

    def _usable(self, table: Table) -> dict[str, pd.Index]:
        return {key: ids for key, ids in self._ids[table].items() if key not in self.ignored}

    def _by_id(self, table: Table) -> np.ndarray | None:
        ids, theirs = self._usable(table), self._usable(self.labels)
        if named := key_of(table.reading.id_column or ""):
            theirs = {key: cells for key, cells in theirs.items() if key == named}
        pairs = [(key, other) for key in sorted(ids) for other in theirs]

        # Ids come before a program's row numbers, and of those the ones that tell most rows apart.
        def rank(pair: tuple[str, str]) -> tuple:
            given, wanted = ids[pair[0]], theirs[pair[1]]
            renamed = pair[0] != pair[1]
            foreign = renamed and not given.isin(wanted).all()
            counting = _counts_up(given) and _counts_up(wanted)
            return any(map(_is_index, pair)), foreign, counting, -given.nunique(), renamed

        for key, other in sorted(pairs, key=rank):
            given, wanted = ids[key], theirs[other]
            if given.equals(wanted):
                # Row numbers that a program added after sorting would agree too.
                return None if _is_index(key) and _counts_up(given) else np.arange(len(given))
            strange = np.flatnonzero(given.duplicated() | ~given.isin(wanted))
            if not len(strange):
                # A shuffled index beside the labels' index is what sorting leaves behind.
                if _is_index(key) and _counts_up(given):
                    raise _shuffled(table, self.labels)
                if not _is_index(key) and _is_index(other) and _counts_up(wanted):
                    raise _shuffled(self.labels, table)
                return given.get_indexer(wanted)
            if not (_is_index(key) or _is_index(other)):
                problem = f"is there twice, or is not in {self.labels.path}"
                table.refuse(key, strange, problem)
        return None

    def _is_carried(self, table: Table, key: str) -> bool:
        """Whether the labels' table has this column too. If so, it must agree row by row."""
        if key not in self.labels.columns:
            return False
        given, wanted = table.text(key)[self.orders[table]], self.labels.text(key)
        if sorted(given) != sorted(wanted):
            return False
        problem = f"is not as in {self.labels.path}, so the rows are in another order: {_ADVICE}"
        table.refuse(key, self.orders[table][given != wanted], problem)
        return True

    def _check_same_order(self) -> None:
        """Tables that are matched by position must agree in whatever ids they share."""
        seen: dict[frozenset[str], tuple[Table, pd.Index]] = {}
        bare = [table for table in self._unmatched if not self._usable(table)]
        counted = pd.Index([*map(str, range(len(self.labels.lines)))], dtype=object)
        for table in sorted(self.orders, key=self._unmatched.__contains__):
            for key, ids in self._usable(table).items():
                if table not in self._unmatched and _is_index(key):
                    continue
                ids = ids[self.orders[table]]
                other, theirs = seen.setdefault(frozenset(ids), (table, ids))
                if _is_index(key) and bare and frozenset(ids) == frozenset(counted):
                    other, theirs = bare[0], counted  # Its index was in order, and was not saved.
                if other is not table and table in self._unmatched and not ids.equals(theirs):
                    raise InputError(
                        f"{other.path} and {table.path} have their ids in different orders, and "
                        f"{self.labels.path} does not say which is its own: {_ADVICE}"
                    )


def _shuffled(ordered: Table, other: Table) -> InputError:
    return InputError(
        f"{ordered.path} numbers its rows in order, but {other.path} has those numbers shuffled: "
        "give both an id, or save them with no index to match by position"
    )


def _ids(tables: Sequence[Table], taken: Callable[[str], bool]) -> dict[Table, dict[str, pd.Index]]:
    """Each table's id columns: by their names, or for distinct cells that another table has too."""
    labels, named = tables[0], key_of(tables[0].reading.id_column or "")
    distinct = {
        (table, key): frozenset(cells)
        for table in tables
        for key, column in table.columns.items()
        if not taken(key) and (column.dtype == object or not (column % 1).any())
        if len(table.columns) > 1 and (cells := _cells(table, key)).is_unique
        if not any(re.fullmatch(r"-?\d*[.,]\d+([eE].*)?|.*%", cell) for cell in cells)
    }
    holders, perhaps = collections.Counter(distinct.values()), columns.kept_as_text(labels.reading)

    def is_id(table: Table, key: str) -> bool:
        if key == named or _is_index(key) or columns.is_id(table.titles[key]):
            return not taken(key) or key == named
        if (table, key) not in distinct:
            return False
        shared = (labels, key) in distinct and sum(key in other.columns for other in tables) > 1
        words = table is not labels and len(table.lines) > _FEWEST_SORTED
        words = words and table.tally(key)[1] > 0
        return shared or words or holders[distinct[table, key]] > 1 or perhaps(table.titles[key])

    return {t: {key: _cells(t, key) for key in t.titles if is_id(t, key)} for t in tables}


def _cells(table: Table, key: str) -> pd.Index:
    """The ids, without the zeros that a spreadsheet drops or pandas adds, unless those matter."""
    cells = table.text(key)
    bare = [re.sub(r"^0*(\d+)(\.0)?$", r"\1", cell) for cell in cells]
    return pd.Index(bare if len(set(bare)) == len(set(cells)) else cells, dtype=object)


def _is_index(key: str) -> bool:
    return key == "index" or key.startswith((UNNAMED, "unnamed: "))


def _counts_up(cells: pd.Index) -> bool:
    return any([*cells] == [*map(str, range(first, first + len(cells)))] for first in (0, 1))


def _is_sorted(outputs: np.ndarray) -> bool:
    """Whether some column only rises or only falls."""
    table = np.nan_to_num(outputs.reshape(len(outputs), -1), neginf=0)
    rises, falls = ((sign * np.diff(table, axis=0) > 0).sum(0) for sign in (1, -1))
    return bool(((np.minimum(rises, falls) == 0) & (rises + falls >= _FEWEST_SORTED)).any())
