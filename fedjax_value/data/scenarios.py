"""Corruptions of a federation that compose, and that record whom and what they touched.

The defaults are those of Ripple Shapley's robustness study, after ShapleyFL (Sun et al., 2023).
Where a corruption takes `who`, that is a share of the clients, drawn at random, or a boolean for
each client.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, check_choice, check_range
from fedjax_value.core.records import client_keys
from fedjax_value.core.round import Round
from fedjax_value.data import corruptions
from fedjax_value.data.clients import Clients
from fedjax_value.data.corruptions import Corrupt
from fedjax_value.data.partitions import generator


@dataclasses.dataclass(frozen=True, eq=False)
class Touch:
    """What one corruption did: its name, and a boolean for each client and each original sample."""

    name: str
    clients: np.ndarray
    samples: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Scenario:
    """A federation after its corruptions.

    Attributes:
        clients: What to train on.
        rows: For each of their samples, its position among the original ones.
        classes: A boolean for each class: whether validation and testing keep it.
        touches: What each corruption did, in order.
        tampering: The corruptions of updates, which `corrupt` runs in order.
    """

    clients: Clients
    rows: np.ndarray
    classes: np.ndarray
    touches: tuple[Touch, ...]
    tampering: tuple[Corrupt, ...]
    _original: int

    @property
    def touched_clients(self) -> np.ndarray:
        """A boolean for each client: whether any corruption touched it."""
        return np.any([np.zeros(len(self.clients)), *(t.clients for t in self.touches)], 0)

    @property
    def touched_samples(self) -> np.ndarray:
        """The same for each sample of `clients`."""
        return np.any([np.zeros(self._original), *(t.samples for t in self.touches)], 0)[self.rows]

    def corrupt(self, round: Round, key: Array) -> Round:
        """The `corrupt` function for `fv.simulate`."""
        for number, tamper in enumerate(self.tampering):
            round = tamper(round, jax.random.fold_in(key, number))
        return round

    def held_out(self, x: Any, y: Any) -> tuple[Any, Any]:
        """The rows of a validation or test set whose classes are kept."""
        return trees.take((x, y), np.flatnonzero(self.classes[np.asarray(y)]))


Corruption = Callable[[Scenario, Array], Scenario]


def build(
    key: Array, clients: Clients, *steps: Corruption, num_classes: int | None = None
) -> Scenario:
    """Apply corruptions in order. `num_classes` defaults to one more than the largest label."""
    labels, count = jax.tree.leaves(clients.y)[0], clients.num_samples
    classes = np.ones(num_classes or max(int(labels.max()), 0) + 1, bool)
    scenario = Scenario(clients, np.arange(count), classes, (), (), count)
    for number, step in enumerate(steps):
        scenario = step(scenario, jax.random.fold_in(key, number))
    return scenario


def long_tail(*, ratio: float = 0.01) -> Corruption:
    """Class c of K keeps a share ratio^(c/(K − 1)) of its samples. The dropped ones are touched."""
    check_range("ratio", ratio, 0, 1, open_low=True)

    def corruption(scenario: Scenario, key: Array) -> Scenario:
        old, labels, rng = scenario.clients, _labels(scenario), generator(key)
        keep = np.zeros(len(labels), bool)
        for label, share in enumerate(np.geomspace(1, ratio, len(scenario.classes))):
            members = rng.permutation(np.flatnonzero(labels == label))
            keep[members[: max(1, round(share * len(members)))]] = True
        x, y = trees.take((old.x, old.y), np.flatnonzero(keep))
        offsets = jnp.asarray(np.append(0, keep.cumsum())[np.asarray(old.offsets)], jnp.int32)
        noted = _touched(scenario, "long-tail", ~keep, x=x, y=y, offsets=offsets)
        return dataclasses.replace(noted, rows=scenario.rows[keep])

    return corruption


def open_set() -> Corruption:
    """Each even class takes the next one's label, and is left out of validation and testing."""

    def corruption(scenario: Scenario, key: Array) -> Scenario:
        labels, count = _labels(scenario), len(scenario.classes)
        wrong = np.where(labels + 1 < count, labels + 1, labels - 1)  # The last may be even.
        noted = _relabelled(scenario, "open-set", np.where(labels % 2, labels, wrong))
        return dataclasses.replace(noted, classes=scenario.classes & (np.arange(count) % 2 == 1))

    return corruption


def closed_set(who: Any = 0.25) -> Corruption:
    """Some clients label every sample with the next class."""

    def corruption(scenario: Scenario, key: Array) -> Scenario:
        shifted = _chosen(who, scenario, key)[np.asarray(scenario.clients.owners)]
        labels = (_labels(scenario) + shifted) % len(scenario.classes)
        return _relabelled(scenario, "closed-set", labels)

    return corruption


def label_flips(share: float = 0.1) -> Corruption:
    """A share of all the samples get a random other label."""

    def corruption(scenario: Scenario, key: Array) -> Scenario:
        count = len(scenario.classes)
        labels, _ = corruptions.flip_labels(key, _labels(scenario), share, num_classes=count)
        return _relabelled(scenario, "label-flips", labels)

    return corruption


def data_noise(who: Any = 0.5, *, sigma: float = 1.0) -> Corruption:
    """Some clients add N(0, sigma²) to their float inputs, clipped to the range of the clean."""
    check_range("sigma", sigma, 0)

    def corruption(scenario: Scenario, key: Array) -> Scenario:
        rows, rng = (
            _chosen(who, scenario, key)[np.asarray(scenario.clients.owners)],
            generator(key),
        )

        def noisy(leaf: Array) -> Array:
            x = np.array(leaf)
            noise = sigma * rng.standard_normal(x[rows].shape, np.float32)
            x[rows] = np.clip(x[rows] + noise, x.min(), x.max())
            return jnp.asarray(x)

        inputs = scenario.clients.x
        if not jax.tree.leaves(floats := trees.floats(inputs, inputs)):
            raise InputError("data_noise needs float inputs: scale the pixels first")
        x = trees.overlay(inputs, jax.tree.map(noisy, floats))
        return _touched(scenario, "data-noise", rows, x=x)

    return corruption


def gradient_poisoning(who: Any = 0.25, *, spread: float = 0.5) -> Corruption:
    """Some clients scale each element of their update by 1 + U[−spread, spread]."""
    check_range("spread", spread, 0)
    return _tampering(
        "gradient-poisoning", who, lambda _, marked: Partial(corruptions.jitter, marked, spread)
    )


def noisy_users(who: Any, *, sigma: float = 0.1, size: Any = None) -> Corruption:
    """DuoShapley's noisy users: see `fv.noisy_updates`."""
    noise = functools.partial(corruptions.noisy_updates, sigma=sigma, size=size)
    return _tampering("noisy-users", who, lambda _, marked: noise(marked))


def free_riders(
    kind: str, who: Any = 0.25, *, train: Callable[[Clients, Any], Round] | None = None
) -> Corruption:
    """Some clients claim their size, but send an update that cost them nothing in this round.

    Args:
        kind: "zero"; "copied" for that of a random other participant who is no free rider, or
            zeros if there is none; or "stale" for their own from one old model, in every round.
        who: A share of the clients, or a boolean for each.
        train: For "stale", `train(clients, cohort) -> round` from that old model, such as
            `functools.partial(fed.train, fed.init(params, key))`.
    """
    check_choice("kind", kind, ("zero", "copied", "stale"))
    if (kind == "stale") != (train is not None):
        raise InputError('train= is needed for kind="stale", and only for that')

    def tamper(scenario: Scenario, marked: Array) -> Corrupt:
        if train is None:
            return Partial(corruptions.copy if kind == "copied" else corruptions.withhold, marked)
        old = train(scenario.clients, np.flatnonzero(marked))
        return Partial(corruptions.resend, marked, old.sent)

    return _tampering(f"{kind}-updates", who, tamper)


def _tampering(name: str, who: Any, make: Callable[[Scenario, Array], Corrupt]) -> Corruption:
    def corruption(scenario: Scenario, key: Array) -> Scenario:
        marked = _chosen(who, scenario, key)
        tamper = (make(scenario, jnp.asarray(marked)),) if marked.any() else ()
        touches = *scenario.touches, Touch(name, marked, np.zeros(scenario._original, bool))
        return dataclasses.replace(scenario, touches=touches, tampering=scenario.tampering + tamper)

    return corruption


def _chosen(who: Any, scenario: Scenario, key: Array) -> np.ndarray:
    count = len(scenario.clients)
    if np.ndim(who) == 0:
        check_range("the share of clients", who, 0, 1)
        tickets = jax.vmap(jax.random.bits)(client_keys(key, scenario.clients.roster.codes))
        return np.argsort(np.argsort(np.asarray(tickets))) < round(who * count)
    if np.shape(who) != (count,) or np.asarray(who).dtype != bool:
        raise InputError(f"who must be a share, or a boolean for each of the {count} clients")
    return np.asarray(who)


def _labels(scenario: Scenario) -> np.ndarray:
    labels, count = np.asarray(scenario.clients.y), len(scenario.classes)
    if labels.ndim != 1 or count < 2 or not np.isin(labels, np.arange(count)).all():
        raise InputError("this corruption needs one class number a sample, and two or more classes")
    return labels


def _relabelled(scenario: Scenario, name: str, labels: np.ndarray) -> Scenario:
    old = _labels(scenario)
    return _touched(scenario, name, labels != old, y=jnp.asarray(labels, old.dtype))


def _touched(scenario: Scenario, name: str, samples: np.ndarray, **changes: Any) -> Scenario:
    """Record a corruption of these of the clients' samples, and make its changes to the clients."""
    old = scenario.clients
    touch = Touch(
        name,
        np.isin(np.arange(len(old)), np.asarray(old.owners)[samples]),
        np.isin(np.arange(scenario._original), scenario.rows[samples]),
    )
    clients = dataclasses.replace(old, **changes)
    return dataclasses.replace(scenario, clients=clients, touches=(*scenario.touches, touch))
