"""Matching a saved array's name to a model's, and what a name says of its array."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from fedjax_value.core.checks import InputError
from fedjax_value.core.model import Apply, Model, as_model
from fedjax_value.core.trees import PyTree

# What DataParallel, torch.compile, Opacus, FSDP and activation checkpointing put before the name
# of a model or of one block; and the adapter's name, which peft has in a model but not in a file.
_WRAPPERS = re.compile(
    r"(?<![^.])(_?module|_orig_mod|_(fsdp|checkpoint)_wrapped_module)\."
    r"|\.modules_to_save\.default(?=\.)"
    r"|(?<=\.lora_[AB])\.default(?=\.)"
    r"|(?<=\.lora_embedding_[AB])\.default$"
    r"|(?<=\.lora_magnitude_vector)\.default\.weight$"
)
# BatchNorm's statistics, as PyTorch, Keras and Flax call them.
_STATISTICS = re.compile(r"(running|moving)_(mean|var)|batch_stats")


def renamed(
    source: object,
    arrays: Mapping[str, Any],
    like: Mapping[str, Any],
    owner: str = "the global model",
) -> dict[str, Any]:
    """`arrays`, which are some or all of those in `like`, under the names that they have there.

    Names may differ by what wrappers add, and by a prefix that all on one side share, as when a
    Lightning module holds the network. Raises for no array, a further one or a wrong shape.
    """
    if not arrays:
        raise InputError(f"{source} holds no arrays")
    names = _names(source, arrays, like, owner)
    for name, array in arrays.items():
        if (shape := tuple(np.shape(array))) != (wanted := tuple(np.shape(like[names[name]]))):
            raise InputError(
                f"{source} has shape {shape} at {name or 'its one array'}, but {owner} has {wanted}"
            )
    return {names[name]: array for name, array in arrays.items()}


def matched(source: object, part: PyTree, params: PyTree) -> PyTree:
    """`renamed` for pytrees: one like `params`, with the leaves of `part` and None elsewhere."""
    own = _by_name(params)
    found = renamed(source, _by_name(part), own)
    return jax.tree.structure(params).unflatten([found.get(name) for name in own])


def _by_name(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    found = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    if len(found) < len(leaves):
        raise InputError("two of the parameters have the same name, if paths are joined with dots")
    return found


def _names(
    source: object, given: Collection[str], like: Collection[str], owner: str
) -> dict[str, str]:
    """For each name that is given, the one in `like`, by the closest reading that places all."""
    if all(name in like for name in given):
        return {name: name for name in given}
    # A model may call a block of its own "module", so names are tried as they are first.
    for form in (str, _plain):
        known: dict[str, list[str]] = {}
        for name in like:
            known.setdefault(form(name), []).append(name)
        ours, theirs = _prefixes(known), _prefixes([*map(form, given)])
        readings = [*((prefix, "") for prefix in theirs), *(("", prefix) for prefix in ours[1:])]
        for dropped, added in readings:
            found = {name: known.get(added + form(name)[len(dropped) :]) for name in given}
            if all(found.values()):
                return _one_to_one(source, found, owner)
    plain = {*map(_plain, like)}
    name = next(name for name in given if _plain(name) not in plain)
    what = f"the key {name}" if name else "one bare array"
    raise InputError(f"{source} has {what}, which {owner} lacks")


def _one_to_one(source: object, found: dict[str, Any], owner: str) -> dict[str, str]:
    taken: dict[str, str] = {}
    for name, (own, *others) in found.items():
        if others:
            raise InputError(f"{source} has {name}, which in {owner} may be {own} or {others[0]}")
        if taken.setdefault(own, name) != name:
            raise InputError(f"{source} has {own} twice, as {taken[own]} and as {name}")
    return {name: own for own, name in taken.items()}


def _plain(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _prefixes(names: Collection[str]) -> list[str]:
    """Those that all the names share, from the empty one on."""
    first = next(iter(names), "")
    ends = [0, *(dot.end() for dot in re.finditer(r"\.", first))]
    return [first[:end] for end in ends if all(name.startswith(first[:end]) for name in names)]


def named_model(apply: Model | Apply, params: PyTree) -> Model:
    """A plain function of a model from elsewhere, as a `Model`.

    It is given a dict in the order of `params`, where JAX would sort it. The leaves whose names
    are those of BatchNorm's statistics make no part of the Gram matrix.
    """
    if isinstance(apply, Model):
        return apply
    apply = as_model(apply).apply
    if type(params) is dict and list(params) != sorted(params):
        apply = _InOrder(apply, tuple(params))
    return Model(apply, trainable=_is_weight)


@dataclasses.dataclass(frozen=True)
class _InOrder:
    apply: Apply
    names: tuple[Any, ...]

    def __call__(self, params: dict[Any, Any], x: Any) -> Any:
        return self.apply({name: params[name] for name in self.names}, x)


def _is_weight(params: PyTree) -> PyTree:
    return jax.tree.map_with_path(
        lambda path, _: not _STATISTICS.search(jax.tree_util.keystr(path)), params
    )
