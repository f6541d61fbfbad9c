"""The parts of the validation set whose loss is explained."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, check_choice
from fedjax_value.core.metrics import Loss, cross_entropy
from fedjax_value.sample_value.saved_run.models import SavedRun
from fedjax_value.sample_value.saved_run.part import Part


def groups_of(groups: Any, y: Any, explain: str, loss: Loss) -> dict[Any, np.ndarray]:
    """By name, each group's rows. `fv.value_samples` lists the forms that `groups` takes."""
    check_choice("explain", explain, ("label", "prediction"))
    if explain == "prediction" and (groups is None or loss is not cross_entropy):
        raise InputError('explain="prediction" needs groups, and classes under the cross-entropy')
    count = trees.length(y)
    if groups is None:
        return {}
    if isinstance(groups, Mapping):
        return {name: _rows(name, rows, count) for name, rows in groups.items()}
    if isinstance(groups, str) and groups == "classes":
        (y,) = jax.tree.leaves(y)
        if y.size != count or (y != y // 1).any():
            raise InputError('groups="classes" needs one class for each validation row')
        labels = y.ravel().astype(int)
        return {
            int(label): np.flatnonzero(labels == label) for label in np.unique(labels[labels >= 0])
        }
    if np.shape(groups) != (count,):
        raise InputError(
            f'groups is "classes", a name for each of the {count} validation rows, or a dict of '
            "rows by name, such as {'that one': [7]}"
        )
    names, places = np.unique(trees.as_numpy(groups), return_inverse=True)
    return {name: np.flatnonzero(places == place) for place, name in enumerate(names.tolist())}


def relabelled(held: Part, run: SavedRun) -> Part:
    """The validation set, with the last checkpoint's predictions as its labels."""
    return dataclasses.replace(held, data=(held.data[0], held.evaluate(*run.at(run.rounds))[2]))


def _rows(name: Any, given: Any, count: int) -> np.ndarray:
    rows = np.atleast_1d(trees.as_numpy(given))
    if rows.dtype == bool and rows.shape == (count,):
        rows = np.flatnonzero(rows)
    if not rows.size:
        raise InputError(f"the group {name!r} has no rows")
    if rows.ndim > 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= count:
        raise InputError(
            f"the group {name!r} must list validation rows from 0 to {count - 1}, or be a mask of "
            "them"
        )
    return np.unique(rows)
