"""Ways for clients to do harm, for experiments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.batching import batched_map
from fedjax_value.core.checks import check_count, check_range
from fedjax_value.core.records import client_keys
from fedjax_value.core.round import Round
from fedjax_value.core.trees import PyTree
from fedjax_value.data.partitions import generator

Corrupt = Callable[[Round, Array], Round]


def flip_labels(
    key: Array, labels: Any, share: float, *, num_classes: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Give `share` of the samples a random other label. Returns the labels, and which changed."""
    check_range("share", share, 0, 1)
    labels, rng = np.asarray(labels), generator(key)
    classes = check_count("num_classes", num_classes or int(labels.max()) + 1, 2)
    flipped = rng.permutation(len(labels)) < round(share * len(labels))
    others = (labels + rng.integers(1, classes, len(labels))) % classes
    return np.where(flipped, others, labels).astype(labels.dtype), flipped


def noisy_updates(noisy: Any, *, sigma: Any, size: Any = None) -> Corrupt:
    """A `corrupt` function for `simulate`: the marked clients send N(0, sigma²) as their update.

    Args:
        noisy: A boolean for each client, in the order of `Clients`.
        sigma: The standard deviation of every element.
        size: How many samples they claim; None leaves their own. With a claimed size they need no
            data, and cost no training.
    """
    check_range("sigma", sigma, 0)
    return jax.tree_util.Partial(_send_noise, jnp.asarray(noisy, bool), sigma, size)


def _on_sent(corrupt: Callable[..., Round]) -> Callable[..., Round]:
    """Compile `corrupt(..., round, key)`. Plain `jit` would copy the model that it returns."""

    @jax.jit
    def changes(*arguments: Any) -> tuple[PyTree, Array]:
        new = corrupt(*arguments)
        return new.sent, new.sizes

    @functools.wraps(corrupt)
    def changed(*arguments: Any) -> Round:
        updates, sizes = changes(*arguments)
        return dataclasses.replace(arguments[-2], updates=updates, sizes=sizes)

    return changed


@_on_sent
def _send_noise(noisy: Array, sigma: Any, size: Any, round: Round, key: Array) -> Round:
    def noise(update: PyTree, key: Array) -> PyTree:
        # One draw compiles much faster than one for each leaf.
        return trees.unravel(update, sigma * jax.random.normal(key, (trees.size(update),)))

    sizes = round.sizes if size is None else jnp.where(_present(noisy, round), size, round.sizes)
    return dataclasses.replace(_rewritten(noisy, noise, round, key), sizes=sizes)


@_on_sent
def jitter(marked: Array, spread: Any, round: Round, key: Array) -> Round:
    """The marked clients scale each element of their update by 1 + U[−spread, spread]."""

    def scaled(update: PyTree, key: Array) -> PyTree:
        factors = jax.random.uniform(key, (trees.size(update),), float, 1 - spread, 1 + spread)
        return trees.unravel(update, factors * trees.ravel(update))

    return _rewritten(marked, scaled, round, key)


@_on_sent
def withhold(marked: Array, round: Round, key: Array) -> Round:
    """The marked clients send zeros."""
    return dataclasses.replace(round, updates=trees.keep_rows(~_present(marked, round), round.sent))


@_on_sent
def copy(marked: Array, round: Round, key: Array) -> Round:
    """Each marked client sends the update of a random unmarked participant, or else zeros."""
    sources = round.included & ~_present(marked, round)

    def pick(key: Array) -> Array:
        tickets = jax.vmap(jax.random.uniform)(client_keys(key, round.codes))
        return jnp.argmax(jnp.where(sources, tickets, -1))

    copies = trees.take(round.sent, jax.vmap(pick)(client_keys(key, round.codes)))
    return _replaced(marked, trees.keep_rows(sources.any()[None], copies), round)


@_on_sent
def resend(marked: Array, updates: PyTree, round: Round, key: Array) -> Round:
    """The marked clients send their rows of `updates`, which has one for each of them."""
    return _replaced(marked, trees.take(updates, (marked.cumsum() - 1)[round.cohort]), round)


def _present(marked: Array, round: Round) -> Array:
    return marked[round.cohort] & (round.cohort >= 0)


def _replaced(marked: Array, updates: PyTree, round: Round) -> Round:
    def choose(new: Array, old: Array) -> Array:
        return jnp.where(trees.along_rows(_present(marked, round), old), new, old)

    return dataclasses.replace(round, updates=jax.tree.map(choose, updates, round.sent))


def _rewritten(marked: Array, change: Callable, round: Round, key: Array) -> Round:
    """Apply `change(update, key)` to the marked clients' float leaves."""
    sent = batched_map(
        lambda item: jax.lax.cond(item[0], change, lambda update, _: update, *item[1:]),
        (_present(marked, round), round.sent, client_keys(key, round.codes)),
    )
    return dataclasses.replace(round, updates=sent)
