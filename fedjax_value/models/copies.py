"""Saved models that are no copies, but views of a model that went on training."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError
from fedjax_value.models.flax import is_a

_ADVICE = "A state dict is a view of its model, so keep a copy.deepcopy of it"


def check_copies(before: Any, after: Mapping[str, Any]) -> None:
    """Raise if the models in `after`, by what messages call them, are views of one model.

    They may share what is frozen with `before`, and some of them may be one and the same object.
    """
    start = _by_place(before)
    holders: dict[Hashable, dict[str, Any]] = {}
    for name, own in after.items():
        for place, leaf in _by_place(own).items():
            holders.setdefault(place, {})[name] = leaf
    shared = {
        place: [*held]
        for place, held in holders.items()
        if len(held) == len(after) or len({*map(id, held.values())}) > 1
    }
    if holders and holders.keys() == shared.keys() <= start.keys():
        leaves = (leaf for own in after.values() for leaf in _leaves(own))
        if not any(isinstance(leaf, jax.Array) for leaf in leaves):
            raise InputError(f"all the models share their memory with the first one. {_ADVICE}")
    for place, (first, *others) in shared.items():
        if others and place not in start and not _is_frozen(holders[place][first], before):
            raise InputError(f"{first} and {others[0]} share their memory. {_ADVICE}")


def check_not_overwritten(module: Any, before: Any, updates: Any, sizes: Any) -> None:
    """Raise if `before` is a view of a PyTorch module that now holds a model of the round's end."""
    if not is_a(module, "torch.Module"):
        return
    start = _by_place(before)
    if not (live := [p for p in module.parameters() if p.requires_grad and _place(p) in start]):
        return
    counted = np.flatnonzero(sizes := np.asarray(sizes))
    gram, sizes = np.asarray(_gram(updates), float)[np.ix_(counted, counted)], sizes[counted]
    shares = sizes / sizes.sum(), np.full(len(sizes), 1 / len(sizes))
    if min(w @ gram @ w for w in shares) < 1e-6 * gram.diagonal().min():
        raise InputError(f"before is already the mean of the clients' models. {_ADVICE}")
    if gram[-1, -1] == 0 and any(p.grad is not None for p in live):
        raise InputError(f"before is the module that the last client trained. {_ADVICE}")


_gram = jax.jit(trees.gram)


def _leaves(model: Any) -> list[Any]:
    """Arrays, tensors and NNX's variables."""
    if is_a(model, "torch.Module"):
        return [*model.state_dict().values()]
    if is_a(model, "flax.Module"):
        from flax import nnx

        model = nnx.state(model)
    return jax.tree.leaves(model, lambda node: is_a(node, "flax.Variable"))


def _place(leaf: Any) -> Hashable:
    """Where a leaf's floats are, if they can be changed there."""
    if is_a(leaf, "torch.Tensor"):
        return leaf.data_ptr() if leaf.is_floating_point() and leaf.numel() else None
    if isinstance(leaf, np.ndarray):
        writable = leaf.flags.writeable and trees.is_float(leaf) and leaf.size
        return leaf.ctypes.data if writable else None
    return ("variable", id(leaf)) if is_a(leaf, "flax.Variable") else None


def _by_place(model: Any) -> dict[Hashable, Any]:
    return {place: leaf for leaf in _leaves(model) if (place := _place(leaf))}


def _is_frozen(leaf: Any, before: Any) -> bool:
    """Whether `before` has its numbers, or it is a random stream."""
    own, known = (
        [*filter(trees.is_float, jax.tree.leaves(trees.without_tensors(tree)))]
        for tree in (leaf, _leaves(before))
    )
    return all(any(_equal(array, other) for other in known) for array in own)


def _equal(first: Any, second: Any) -> bool:
    first, second = np.asarray(first), np.asarray(second)
    return np.array_equal(first.flat[:8], second.flat[:8]) and np.array_equal(first, second)
