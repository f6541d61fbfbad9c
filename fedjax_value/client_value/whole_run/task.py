"""Labels and outputs as scikit-learn and pandas have them, put as a study takes them."""

from typing import Any

import numpy as np

from fedjax_value.client_value.whole_run.reader import Reader
from fedjax_value.client_value.whole_run.scoring import LEAST_PROBABILITY
from fedjax_value.core import metrics, trees
from fedjax_value.core.checks import InputError
from fedjax_value.models.adapters import is_a

_REGRESSION = 'for a regression, pass metric=fv.r_squared, or outputs="values" with your own'


class Task:
    """The validation set, and how a learner's outputs on it are put as a study takes them.

    Attributes:
        classes: What the columns stand for, unless the labels are their numbers.
        per_token: Whether a row has several labels. Its outputs then go to the study as they are.
    """

    def __init__(self, y_val: Any, x: Any, metric: Any, kind: str | None, classes: Any) -> None:
        y, self.x, self.index = _labels(y_val), x, getattr(y_val, "index", None)
        self.metric, self.built_in = metric, metric in metrics.BUILT_IN
        fractions = y.dtype.kind == "f" and (y % 1 > 0).any() and classes is None
        if fractions and self.built_in:
            raise InputError(f"y_val has fractions, so it holds no classes: {_REGRESSION}")
        self.kind = kind or ("values" if fractions or metric in metrics.REGRESSION else None)
        self.per_token = self.kind != "values" and y.shape[1:] not in ((), (1,))
        self.y, self.classes = y, None
        if self.kind == "values" or self.per_token:
            return
        seen, codes = np.unique(y.ravel(), return_inverse=True)
        if classes is None and y.dtype.kind in "biuf" and seen[:1].tolist() == [0]:
            return
        self.classes = seen.tolist() if classes is None else np.asarray(classes).tolist()
        if len(set(self.classes)) < max(len(self.classes), 2):
            raise InputError(
                "classes= must list two or more, each once; by default they are y_val's"
            )
        self.y = self._places(seen.tolist(), "y_val")[codes].reshape(y.shape)
        if not self.built_in:  # The user's metric gets the labels as they were given.
            metrics.check_order(metric)
            labels = np.array(self.classes)
            self.metric = lambda outputs, y: metric(outputs, labels[y])
            self.metric.__name__ = metrics.name_of(metric)

    def outputs(self, given: Any, earlier: str | None = None) -> Any:
        """An array, with a column for each class. `earlier` is the kind of any outputs so far."""
        if self.per_token:
            return given
        found, titles = self._predicted(given)
        if self.kind == "values" or found.shape[:1] != self.y.shape[:1]:
            return found
        count = len(self.classes or range(int(self.y.max()) + 1))
        if titles is not None:
            places = self._places(titles, "its model")
            unseen = 0.0 if found.min() >= 0 and np.allclose(found.sum(1), 1, 0.02) else -np.inf
            whole = np.full((len(found), max(count, places.max() + 1)), unseen)
            whole[:, places] = found
            return whole
        single = found.size == len(found)
        # A model that starts from 0 gives logits.
        logits = earlier == "logits" if earlier else found.dtype.kind == "f" and not found.any()
        guessed = single and self.built_in and not (self.kind or logits)
        if guessed and self._are_labels(found):
            seen, codes = np.unique(found.ravel(), return_inverse=True)
            places = self._places(seen.tolist(), "its prediction")[codes]
            return (places[:, None] == np.arange(max(count, places.max() + 1))) * 1.0
        if single and count > 2:
            raise InputError(
                f"it gives one column for {count} classes. Give one for each, seen or not; or "
                + _REGRESSION
            )
        if self.classes and not single and found.shape[-1] != count:
            raise InputError(
                f"it gives {found.shape[-1]} columns for the classes {self.classes!r:.100}. Give "
                "one for each, seen or not; if y_val lacks some, list them all in classes="
            )
        if guessed and ((found >= 0) & (found <= 1)).all():
            return np.column_stack([1 - found, found])
        return found

    def _predicted(self, given: Any) -> tuple[np.ndarray, list[Any] | None]:
        """The outputs, and the classes of their columns if those are named."""
        if self.x is None and _is_model(given):
            raise InputError("it is a model, which needs the validation inputs: pass x_val=")
        if self.kind != "values" and hasattr(given, "classes_"):
            found = _probabilities(given, self.x)
            found = np.log(np.maximum(found, LEAST_PROBABILITY)) if self.kind == "logits" else found
            return found, np.asarray(given.classes_).tolist()
        if hasattr(given, "predict") and not callable(given):
            given = given.predict(self.x)
        elif callable(given) and hasattr(self.x, "iloc") and not is_a(given, "torch.Module"):
            given = given(self.x)
        elif callable(given):
            given = Reader(self.x, self.y, self.metric, "values")(given)
        titles = None
        if hasattr(given, "iloc"):
            if not _counts(given.index) and _same_rows(given.index, self.index):
                given = given.loc[self.index]
            if given.ndim == 2 and given.shape[1] > 1 and not _counts(given.columns):
                known = set(self.classes or range(int(self.y.max()) + 1))
                titles = given.columns.tolist() if known.issuperset(given.columns) else None
        if given is None:
            raise InputError("train returned None, and not its outputs or its model")
        return _array(getattr(given, "logits", given)), titles

    def _are_labels(self, found: np.ndarray) -> bool:
        """Whether one column holds predicted classes, and not a score."""
        known = self.classes or np.unique(self.y).tolist()
        alike = isinstance(known[0], float) and found.dtype.kind == "f"
        return bool(np.isin(found, known).all()) if alike else found.dtype.kind != "f"

    def _places(self, labels: list[Any], whose: str) -> np.ndarray:
        if self.classes is None and all(isinstance(n, int | float) and n >= 0 for n in labels):
            return np.array(labels, int)
        places = {label: place for place, label in enumerate(self.classes or ())}
        for label in (label for label in labels if label not in places):
            raise InputError(
                f"{whose} has the class {label!r}, which is not among "
                f"{self.classes or np.unique(self.y).tolist()!r:.100}: list them all in classes="
            )
        return np.array([places[label] for label in labels])


def _labels(y_val: Any) -> np.ndarray:
    if hasattr(y_val, "isna"):
        missing = np.any(y_val.isna())
    else:
        cells = np.array(y_val, object) if isinstance(y_val, list) else trees.as_numpy(y_val)
        missing = (cells != cells).any() or (cells.dtype == object and None in cells)
    if missing:
        raise InputError("y_val has missing labels: leave those rows out")
    return _array(y_val)


def _array(given: Any) -> np.ndarray:
    """pandas holds text, and numbers that may be missing, as objects."""
    array = trees.as_numpy(given)
    return np.array(array.tolist()) if array.dtype == object else array


def _is_model(given: Any) -> bool:
    return callable(given) or hasattr(given, "predict")


def _probabilities(model: Any, x: Any) -> np.ndarray:
    """A scikit-learn classifier's, with a column for each of its `classes_`."""
    from scipy.special import softmax  # Slow to import.

    if hasattr(model, "predict_proba"):
        return np.asarray(model.predict_proba(x))
    if not hasattr(model, "decision_function"):
        return (np.asarray(model.predict(x))[:, None] == np.asarray(model.classes_)) * 1.0
    scores = np.asarray(model.decision_function(x))
    return softmax(np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores, 1)


def _counts(index: Any) -> bool:
    """Whether it is the 0, 1, … that pandas gives by default, and so names nothing."""
    return index.tolist() == [*range(len(index))]


def _same_rows(index: Any, other: Any) -> bool:
    unique = getattr(other, "is_unique", False) and index.is_unique
    return unique and len(index) == len(other) and index.isin(other).all()
