"""The clients of a saved run, from the forms in which a user may give them."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from fedjax_value.backends.learner import Learner
from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, check_count
from fedjax_value.core.ids import Id, Roster
from fedjax_value.data.clients import Clients
from fedjax_value.sample_value.saved_run.part import Part, checked
from fedjax_value.sample_value.saved_run.rule import Rule


def parts_of(clients: Any, learner: Learner, rule: Rule) -> dict[Id, Any]:
    """By id, what answers for each client: a `Part` for its `(x, y)`, or the user's own object."""
    if isinstance(clients, Clients):
        if clients.spread:
            raise InputError("give each process's clients as an fv.ClientPart, or call it in each")
        data, ends = jax.device_get(((clients.x, clients.y), clients.offsets))
        own = [trees.take(data, slice(*pair)) for pair in itertools.pairwise(ends)]
        clients = dict(zip(clients.ids, own, strict=True))
    given = dict(clients.items() if isinstance(clients, Mapping) else enumerate(clients))
    parts = {
        name: own
        if hasattr(own, "answer")
        else Part(learner, rule, checked(f"the client {name!r}", learner, own))
        for name, own in zip(Roster.of(given).ids, given.values(), strict=True)
    }
    if not any(part.size for part in parts.values()):
        raise InputError("every client is empty: at least one needs a sample")
    return parts


def sizes_of(parts: Mapping[Id, Any], sizes: Any) -> dict[Id, int]:
    """Every client's number of samples, with those whose samples are not at hand."""
    if not isinstance(sizes, Mapping | None):
        raise InputError("sizes must be a dict by client id")
    found = {name: int(part.size) for name, part in parts.items()}
    for name, size in (sizes or {}).items():
        if found.setdefault(name, check_count(f"the size of {name!r}", size, 0)) != size:
            raise InputError(f"sizes gives the client {name!r} {size}, but it has {found[name]}")
    return found


def cohorts_of(
    cohorts: Any, local_models: Any, ids: list[Id], rounds: int
) -> tuple[list[list[Id]], list[Mapping[Id, Any]]]:
    """For each round, who trained and which of their models were saved."""
    saved: list[Any] = [models or {} for models in _by_round("client_models", local_models, rounds)]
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
