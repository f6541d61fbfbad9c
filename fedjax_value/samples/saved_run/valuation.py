"""The steps of `fv.value_samples`: check what is given, look for divergence, sweep, and verify."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, ValuationWarning, check_choice, check_count
from fedjax_value.core.metrics import Loss, cross_entropy
from fedjax_value.core.records import Id, Roster
from fedjax_value.data.clients import Clients
from fedjax_value.models.learner import Flat, Learner
from fedjax_value.samples.divergence import allowed_rise, is_dead
from fedjax_value.samples.saved_run import consistency
from fedjax_value.samples.saved_run.client import Part
from fedjax_value.samples.saved_run.models import SavedRun
from fedjax_value.samples.saved_run.replay import Rule
from fedjax_value.samples.saved_run.server import Server

_UNSTABLE = (
    "training as described has diverged, so no sample is ranked: check learning_rate and optimizer"
)
# Between the first checkpoint and the last, so many validation rows are enough to see divergence.
_FEW_ROWS = 16


def server_of(
    run: SavedRun,
    rule: Rule,
    clients: Any,
    validation: Any,
    sizes: Any,
    cohorts: Any,
    client_models: Any,
    seed: int,
    shuffles: int,
) -> Server:
    """From the user's arguments, checked."""
    held = Part.of("the validation set", run.learner, rule, validation, is_validation=True)
    parts = _parts(clients, run.learner, rule)
    sizes = _sizes(parts, sizes)
    cohorts, client_models = _cohorts(cohorts, client_models, [*sizes], run.rounds)
    run.check_copies(client_models)
    draws = check_count("seed", seed, 0), check_count("shuffles", shuffles)
    return Server(run, parts, sizes, held, cohorts, client_models, *draws)


def attribute(
    server: Server, target: str, groups: Any, explain: str, on_round: Callable[[int], Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of an `fv.Attribution`, and those of its `about`."""
    run, held, parts = server.run, server.validation, server.parts
    rows = _groups(groups, held.data[1], explain, run.learner.loss)
    first, last, failure = _losses_and_divergence(run, held)
    explained = held
    if explain == "prediction" and not failure:
        predictions = held.evaluate(*run.at(run.rounds))[2]
        explained = dataclasses.replace(held, data=(held.data[0], predictions))
    targets = [(held, np.arange(held.size)), *((explained, some) for some in rows.values())]
    sizes = np.array([server.sizes[name] for name in parts])
    values, failed = np.full((sizes.sum(), len(targets)), np.nan), []
    losses = values[:, 0].copy
    if not failure:
        failed = consistency.check_client_models(server)
        server = consistency.with_batch_norm(server)
        found, misses = server.sweep(targets, target == "trajectory", on_round)
        if np.isfinite(found).all() and (other := consistency.check_steps(server, misses)).batching:
            found = other.sweep(targets, target == "trajectory")[0]
        if np.isfinite(found).all():
            values, losses = found, server.losses()
        else:
            failure = _UNSTABLE
    if failure:
        failed = [failure]
    elif last > first + 0.1 * abs(first):
        failed.append(f"training raised the validation loss, from {first:.4g} to {last:.4g}")
    for message in failed:
        warnings.warn(message, ValuationWarning, stacklevel=3)

    settings = {"rounds": run.rounds, **held.rule.settings(), "target": target, "explain": explain}
    fields = {
        "values": values[:, 0],
        "by_group": dict(zip(rows, values.T[1:], strict=True)),
        "ids": tuple(parts),
        "sizes": sizes,
        "diverged": bool(failure),
        "groups": rows,
        "validation": explained.data,
        "data": tuple(part.data if isinstance(part, Part) else None for part in parts.values()),
        "settings": settings,
        "_losses": losses,
    }
    about = {"validation_rows": held.size, "baseline": first, "joint": last}
    return fields, about | {"failed_checks": tuple(failed)}


def _losses_and_divergence(run: SavedRun, held: Part) -> tuple[float, float, str]:
    """The first and the last validation loss; and if training diverged, where."""

    def loss(part: Part, number: int) -> float:
        sums, counts, _ = part.evaluate(*run.at(number))
        return float(sums.sum() / max(counts.sum(), 1))

    def diverged(number: int, how: str) -> str:
        return f"training diverged, so no sample is ranked: {run.labels[number]} {how}"

    if not math.isfinite(first := loss(held, 0)):
        raise InputError(f"the validation loss of {run.labels[0]} is not finite")
    if run.broken is not None:
        return first, math.nan, diverged(run.broken, "is not finite")
    some = np.linspace(0, held.size - 1, min(held.size, _FEW_ROWS)).astype(int)
    few, last = dataclasses.replace(held, data=trees.take(held.data, some)), loss(held, run.rounds)
    ceiling = first + float(allowed_rise(first))
    for number in range(1, run.rounds + 1):
        if number < run.rounds and loss(few, number) <= ceiling:
            continue
        if not (whole := last if number == run.rounds else loss(held, number)) <= ceiling:
            how = f"has a validation loss of {whole:.3g}, and the first has {first:.3g}"
            return first, last, diverged(number, how)
    if _ignores_inputs(few, *run.at(run.rounds)):
        return first, last, diverged(run.rounds, "gives the same outputs whatever the input")
    return first, last, ""


def _ignores_inputs(few: Part, trained: Flat, statistics: Flat) -> bool:
    """Whether the rows' losses stay as they are when each is given another's input."""
    (x, y), others = few.data, trees.take(few.data[0], np.roll(np.arange(few.size), 1))
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(others), strict=True)
    differ = np.any([(one != other).reshape(few.size, -1).any(1) for one, other in pairs], 0)
    parts = few, dataclasses.replace(few, data=(others, y))
    losses, swapped = (part.losses(trained, statistics) for part in parts)
    return is_dead((losses == swapped)[differ & (losses != 0)])


def _parts(clients: Any, learner: Learner, rule: Rule) -> dict[Id, Any]:
    """By id, what answers for each client: a `Part` for its `(x, y)`, or the user's own object."""
    if isinstance(clients, Clients):
        if clients.spread:
            raise InputError("give each process's clients as an fv.ClientPart, or call it in each")
        data, ends = jax.device_get(((clients.x, clients.y), clients.offsets))
        pairs = [trees.take(data, slice(*pair)) for pair in itertools.pairwise(ends)]
        clients = dict(zip(clients.ids, pairs, strict=True))
    given = dict(clients.items() if isinstance(clients, Mapping) else enumerate(clients))
    parts = dict(zip(Roster.of(given).ids, given.values(), strict=True))
    for name, part in parts.items():
        if not hasattr(part, "answer"):
            parts[name] = Part.of(f"the client {name!r}", learner, rule, part)
    if not any(part.size for part in parts.values()):
        raise InputError("every client is empty: at least one needs a sample")
    return parts


def _sizes(parts: Mapping[Id, Any], sizes: Any) -> dict[Id, int]:
    """Every client's number of samples, with those whose samples are not at hand."""
    if not isinstance(sizes, Mapping | None):
        raise InputError("sizes must be a dict by client id")
    found = {name: int(part.size) for name, part in parts.items()}
    for name, size in (sizes or {}).items():
        if found.setdefault(name, check_count(f"the size of {name!r}", size, 0)) != size:
            raise InputError(f"sizes gives the client {name!r} {size}, but it has {found[name]}")
    return found


def _cohorts(
    cohorts: Any, client_models: Any, ids: list[Id], rounds: int
) -> tuple[list[list[Id]], list[Mapping[Id, Any]]]:
    """For each round, who trained and which of their models were saved."""
    saved: list[Any] = [
        models or {} for models in _by_round("client_models", client_models, rounds)
    ]
    found, known = [], set(ids)
    for number, cohort in enumerate(_by_round("cohorts", cohorts, rounds)):
        if not isinstance(models := saved[number], Mapping):
            raise InputError(f"client_models[{number}] must be a dict of models by client id")
        cohort = (models or ids) if cohort is None else cohort
        cohort = np.asarray(cohort).tolist() if hasattr(cohort, "shape") else [*cohort]
        cohort = [name for name in cohort if name != -1 or name in known]  # An empty slot.
        for name in [*cohort, *models]:
            if isinstance(name, bool) or name not in known:
                raise InputError(
                    f"round {number} names the client {name!r}, whose samples and size are unknown"
                )
        found.append([*dict.fromkeys(cohort)])
    return found, saved


def _by_round(name: str, given: Any, rounds: int) -> list[Any]:
    if isinstance(given, Mapping):
        if not set(given) <= set(range(rounds)):
            raise InputError(f"{name} is a list, or a dict by the rounds 0 to {rounds - 1}")
        given = [given.get(number) for number in range(rounds)]
    if len(given := [None] * rounds if given is None else [*given]) != rounds:
        raise InputError(
            f"{name} has {len(given)} rounds, but {rounds + 1} checkpoints make {rounds}: the "
            "model is needed before the first round and after each"
        )
    return given


def _groups(groups: Any, y: Any, explain: str, loss: Loss) -> dict[Any, np.ndarray]:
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
