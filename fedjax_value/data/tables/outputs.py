"""Tables of a model's predictions, matched to the validation labels by row and by class."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedjax_value.core.checks import InputError
from fedjax_value.data.tables import Reading, columns
from fedjax_value.data.tables.formats import read_table
from fedjax_value.data.tables.matching import Matching
from fedjax_value.data.tables.table import Stack, Table, is_number, key_of, plain

KINDS = ("auto", "probabilities", "percent", "logits")
# What tools put before a class's name, as in prob_yes, p1, .pred_yes and P(yes).
_PREFIX = re.compile(
    r"(?i)^\W*(probability|proba?|pred(iction)?|score|logit|class|p)[\W_]*|\s*\(%\)$|\s*%$|\)$"
)
_SCORE = re.compile(r"score|prob|logit|risk|percent|pct|%")
_PREDICTED_CLASS = re.compile(r"(y[\W_]*)?(pred(icted|iction)?|hat)?[\W_]*(class|label)?")
# Another order of the classes is taken to be the real one if it fits better by so many standard
# errors for each class that it moves.
_MISPLACED = 5


class _Scores(NamedTuple):
    """A file's column for each class, or NaN; their kind, if known; and a note of a guess."""

    values: np.ndarray
    kind: str = ""
    guess: str = ""


class ValidationLabels:
    """The validation labels.

    Attributes:
        y: Class numbers, or a regression's targets.
        class_names: Empty for a regression. `outputs` adds those that only the models know.
    """

    def __init__(self, path: Path, label: str, reading: Reading) -> None:
        self.path, self.label, self.reading = path, key_of(label), reading
        self._table = table = read_table(path, [label], reading, lambda title: True, index=True)
        labels, labelled, notes = columns.read_labels(Stack([table]), self.label)
        table.refuse(self.label, ~labelled, "is no label")
        classes, numbers = np.unique(labels, return_inverse=True)
        regression = labels.dtype.kind == "f"
        self.y, self.notes = labels if regression else numbers, [*notes, *table.notes]
        self.class_names = () if regression else tuple(map(str, classes))
        if reading.id_column and key_of(reading.id_column) not in table.columns:
            raise InputError(f"--id-column: {path} has no column {reading.id_column}")

    def outputs(self, paths: Sequence[Path], kind: str) -> tuple[str, dict[Path, np.ndarray], list]:
        """What the files' numbers are, each file's in the labels' order, and notes on the choice.

        A classifier's have a column for each class. `kind` is one of `KINDS`.
        """
        as_text = columns.kept_as_text(self.reading, *self._table.titles)
        tables = [read_table(path, (), self.reading, as_text, index=True) for path in paths]
        rows = Matching(self._table, self.label, tables, lambda key: self._place(key) is not None)
        notes = [note for table in tables for note in table.notes] + rows.notes
        for table, keys in rows.keys.items():
            keys[:] = [key for key in keys if not self._is_remark(table, key)] or keys
        if self.class_names:
            added = self._add_classes(rows.keys)
            scores = {table: self._by_class(table, keys) for table, keys in rows.keys.items()}
            notes += [*added, *(each.guess for each in scores.values())]
            kind, found = _alike(scores, kind)
            notes.append(f"The predictions are read as {kind}")
        else:
            kind, scores, added = "values", {}, []
            found = {table: self._targets(table, keys) for table, keys in rows.keys.items()}
        rows.check_unsorted(found, regression=not self.class_names)
        ordered = {table.path: values[rows.orders[table]] for table, values in found.items()}
        for table, keys in rows.keys.items():
            if self.label in table.columns.keys() - {*keys, *rows.ignored}:
                self._check_labels(table, rows.orders[table])
        if guessed := [ordered[t.path] for t, each in scores.items() if added or each.guess]:
            self._check_classes(guessed)
        return kind, ordered, [*dict.fromkeys(filter(None, notes))]

    def _is_remark(self, table: Table, key: str) -> bool:
        """Whether a column neither is named for a class, nor holds any number or class."""
        if self._place(key) is not None or table.tally(key)[0]:
            return False
        return self._places.keys().isdisjoint(map(plain, set(table.text(key))))

    def _targets(self, table: Table, keys: list[str]) -> np.ndarray:
        if len(keys) != 1:
            raise InputError(f"{table.path} must have one column of predictions, not {len(keys)}")
        values = _numbers(table, keys)[:, 0]
        if (table.unit(keys[0]) == "%") != (self._table.unit(self.label) == "%"):
            raise InputError(f"only one of {table.path} and {self.path} is in %: write them alike")
        return values

    def _check_labels(self, table: Table, order: np.ndarray) -> None:
        """A file that has the labels too shows whether its rows are in the right order."""
        if self.class_names:
            names = np.array([*map(plain, self.class_names)])
            same = np.array([*map(plain, table.text(self.label))], object)[order] == names[self.y]
        else:
            same = np.isclose(table.numbers(self.label)[order], self.y, 1e-3, 1e-2 * self.y.std())
        advice = "are the rows in another order? If it is a prediction, pass --ignore"
        table.refuse(self.label, order[~same], f"is not the label in {self.path}: {advice}")

    def _check_classes(self, outputs: list[np.ndarray]) -> None:
        """Refuse columns that were guessed to be classes, if they fit other classes far better."""
        from scipy.optimize import linear_sum_assignment  # Slow to import.
        from scipy.special import softmax

        mean = np.mean([softmax(z, 1) if z.min() < 0 else z for z in outputs], 0)
        standard = pd.DataFrame((mean - mean.mean(0)) / np.maximum(mean.std(0), 1e-9))
        present, counts = np.unique(self.y, return_counts=True)
        fits = standard.groupby(self.y).sum().to_numpy() / np.sqrt(counts)[:, None]
        rows, best = linear_sum_assignment(fits, maximize=True)
        gains = fits[rows, best] - fits[rows, present]
        if gains.sum() > _MISPLACED * max((best != present).sum(), 1):
            real, taken = (self.class_names[side[gains.argmax()]] for side in (present, best))
            raise InputError(
                f"the predictions that were taken for the class {taken} fit {real}: name each "
                f"column, or predicted class, as in {self.path}"
            )

    @property
    def _places(self) -> dict[str, int]:
        """Each class's number, by its plain name."""
        return {plain(name): place for place, name in enumerate(self.class_names)}

    def _place(self, key: str) -> int | None:
        """The class that a column is named for."""
        places = self._places
        return places.get(plain(key), places.get(plain(_PREFIX.sub("", key))))

    def _add_classes(self, keys: dict[Table, list[str]]) -> list[str]:
        """Add the classes that the models know and no validation row has, and return a note."""
        known, names = set(map(plain, self.class_names)), []
        predicted: collections.Counter[str] = collections.Counter()
        for table, found in keys.items():
            matched = [key for key in found if self._place(key) is not None]
            rest = [key for key in found if key not in matched]
            for key in rest[:]:
                named = len(found) == 1 or _PREDICTED_CLASS.fullmatch(key)
                if table.tally(key)[1] or (named and not _SCORE.search(key)):
                    predicted.update(table.text(key))
                    rest.remove(key)
            if rest and len(matched) == len(known):
                values, titles = _numbers(table, matched + rest), [table.titles[k] for k in rest]
                logits = values.min() < 0 and (values % 1).any(0).all()
                if logits or _sums_to(values, 1) or _sums_to(values, 100):
                    bare = plain(matched[0]) in known
                    names += titles if bare else [_PREFIX.sub("", title) for title in titles]
        strange = [cell for cell in predicted if plain(cell) not in known]
        numbered = all(map(is_number, known))
        if (
            2 * sum(predicted[cell] for cell in strange) < predicted.total()
            and all(cell.casefold() not in self.reading.blanks for cell in strange)
            and all(plain(c).isdigit() if numbered else not is_number(c) for c in strange)
            and (len(strange) <= columns.MOST_NUMBERED_CLASSES or len(known) > 2)
        ):
            names += strange
        if not (names := [*{plain(name): name for name in names}.values()]):
            return []
        every = [*self.class_names, *names]
        numbered = all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in every)
        every.sort(key=lambda name: float(name) if numbered else name)
        self.y = np.array([*map(every.index, self.class_names)])[self.y]
        self.class_names = tuple(every)
        return [f"The models also know classes that no validation row has: {', '.join(names):.200}"]

    def _by_class(self, table: Table, keys: list[str]) -> _Scores:
        count = len(self.class_names)
        matched = {key: place for key in keys if (place := self._place(key)) is not None}
        values, guess = np.full((len(self.y), count), np.nan), ""
        if keys == ["0"]:
            raise InputError(
                f"{table.path}: its one column is named 0, as pandas names any: name it for the "
                "class that it scores, as in p1, or else prediction"
            )
        # Beside the scores, tools write the likeliest class.
        scores = [key for key in keys if key in matched or not self._predicted_classes(table, key)]
        if not matched and len(scores) in (count, *[1] * (count == 2)):
            keys = scores
        if matched:
            if len(set(matched.values())) < len(scores):
                raise InputError(
                    f"{table.path}: its columns {', '.join(keys):.200} are not one for each of the "
                    f"classes {', '.join(self.class_names):.200}; rename them, or pass --ignore "
                    "with any that is no class"
                )
            values[:, [*matched.values()]] = _numbers(table, keys := [*matched])
        elif len(keys) == 1 and (predicted := self._predicted_classes(table, keys[0])):
            return _Scores((np.array(predicted)[:, None] == np.arange(count)) * 1.0, "classes")
        elif len(keys) == count or (len(keys), count) == (1, 2):
            values[:, -len(keys) :] = _numbers(table, keys)
            taken = ", ".join(self.class_names[-len(keys) :])
            guess = f"Columns that name no class are taken for {taken}"
        else:
            raise InputError(
                f"{table.path} has {len(keys)} columns of predictions for {count} classes: "
                "name each for its class"
            )
        signed = all(table.unit(key) == "%" or "%" in key for key in keys)
        return _Scores(values, "percent" * signed, guess)

    def _predicted_classes(self, table: Table, key: str) -> list[int]:
        """The column's classes, if every cell is one."""
        places, cells = self._places, [*map(plain, table.text(key))]
        return [places[cell] for cell in cells] if places.keys() >= set(cells) else []


def _alike(scores: dict[Table, _Scores], asked: str) -> tuple[str, dict[Table, np.ndarray]]:
    """Whether the files hold probabilities or logits, and all of them as that."""
    kinds = {
        t: s.kind or (_kind(s.values) if asked == "auto" else asked) for t, s in scores.items()
    }
    example = {kind: table.path for table, kind in kinds.items()}
    if "" in example and not example.keys() & {"logits", "percent"}:
        raise InputError(
            f"{example['']} has numbers over 1 and none under 0, so they are neither probabilities "
            "nor plainly logits: pass --outputs percent or --outputs logits if they are that; "
            "predicted classes must be written as the labels are"
        )
    logits = "logits" in example
    if logits and (other := example.get("probabilities") or example.get("percent")):
        raise InputError(
            f"{example['logits']} has numbers outside 0 to 1, but {other} looks like "
            "probabilities: save them alike, or pass --outputs logits if all are logits"
        )
    found = {}
    for table, (values, *_) in scores.items():
        if logits and kinds[table] == "classes":
            values = np.where(values, 0, np.log(1e-15))
        elif not logits and kinds[table] in ("percent", ""):
            values = values / 100
        # Of two classes, one's score gives the other's. Of more, one with no column is ruled out.
        if values.shape[1] == 2:
            found[table] = np.where(np.isnan(values), 0 if logits else 1 - values[:, ::-1], values)
        else:
            found[table] = np.where(np.isnan(values), -np.inf if logits else 0, values)
    return "logits" if logits else "probabilities", found


def _kind(values: np.ndarray) -> str:
    """What a file's numbers are by their range, or "" if that does not tell."""
    low, high = np.nanmin(values), np.nanmax(values)
    if low < -1e-6:
        return "logits"
    if high <= 1 + 1e-6:
        return "probabilities"
    single = np.isfinite(values[0]).sum() == 1
    return "percent" if (50 < high <= 100 if single else _sums_to(values, 100)) else ""


def _sums_to(values: np.ndarray, total: float) -> bool:
    return bool(np.nanmin(values) >= 0 and np.allclose(np.nansum(values, 1), total, 0.021, 0))


def _numbers(table: Table, keys: Sequence[str]) -> np.ndarray:
    values = np.stack([table.numbers(key) for key in keys], 1)
    for key, column in zip(keys, values.T, strict=True):
        table.refuse(key, np.isnan(column), "is no prediction")
    return values
