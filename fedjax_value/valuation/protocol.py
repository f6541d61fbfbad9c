"""A valuation: pure functions over a state, as a policy and an Optax transformation are."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxtyping import Array

from fedjax_value.core.checks import InputError
from fedjax_value.core.ids import Id
from fedjax_value.core.round import Estimate, Round
from fedjax_value.core.trees import PyTree

Estimates = Estimate | Mapping[str, Estimate] | None
Value = Callable[[Round, Array], Estimates]


@dataclasses.dataclass(frozen=True)
class Valuation:
    """How a run is valued, round by round. `fv.simulate`, `score` and Flower all drive one.

    `fv.valued_by` gives a ready one for a method's name.

    Attributes:
        init: `init(params, ids) -> state`, from the first model and the clients' ids. The state is
            a pytree of arrays whose shapes do not change, and a checkpoint saves it.
        update: `update(state, round, key) -> (state, values)`. The values are an `Estimate` for
            the round's cohort, a dict of them by method, or None.
        finalize: `finalize(state)` gives whatever is known only at the end, as `run.result`.
        enrol: `enrol(state, ids) -> state` makes room for clients that join, as Flower's nodes do.
            `ids` has the new ones after the others.
        follows: True if `update` gives no values. It then sees every round, even one that has no
            samples or that the policy does not score, and cannot drive a policy.
        settings: What a checkpoint knows it by, as JSON. Without them, it goes by the source of
            its functions, and the plain settings that they close over.
        recover: `recover(state, history) -> state` rebuilds the state for a checkpoint that has
            none, since its run had a plain function as `value`. Without it, that is refused.

    >>> import jax, numpy as np, fedjax_value as fv
    >>> attendance = fv.Valuation(
    ...     init=lambda params, ids: jax.numpy.zeros(len(ids), int),
    ...     update=lambda seen, round, key: (seen.at[round.cohort].add(round.sizes), None),
    ...     finalize=lambda seen: seen.tolist(),
    ... )
    >>> clients = fv.Clients.from_arrays([(np.eye(2), [0, 1]), (np.eye(2)[:1], [0])])
    >>> fed, key = fv.fedavg(lambda w, x: x @ w), jax.random.key(0)
    >>> fv.simulate(fed, np.zeros((2, 2)), clients, key, rounds=3, value=attendance).result
    [6, 3]
    """

    init: Callable[[PyTree, Sequence[Id]], Any]
    update: Callable[[Any, Round, Array], tuple[Any, Estimates]]
    finalize: Callable[[Any], Any] = lambda state: None
    _: dataclasses.KW_ONLY
    enrol: Callable[[Any, Sequence[Id]], Any] | None = None
    follows: bool = False
    settings: Mapping[str, Any] | None = None
    recover: Callable[[Any, Sequence[Any]], Any] | None = None


def as_valuation(value: Valuation | Value | None) -> Valuation:
    """Accept a plain `value(round, key)`, or nothing, wherever a `Valuation` is taken."""
    if isinstance(value, Valuation):
        return value
    if value is None:
        return Valuation(_no_state, lambda state, round, key: (None, None), follows=True)
    if not callable(value):
        raise InputError(
            f"value is a function (round, key) or an fv.Valuation, not {value!r:.40}; "
            "fv.valued_by makes one from a method's name"
        )
    return Valuation(_no_state, lambda state, round, key: (None, value(round, key)))


def _no_state(params: PyTree, ids: Sequence[Id]) -> None:
    return None
