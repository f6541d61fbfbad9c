"""Flax models as `fv.Model`s, with BatchNorm and dropout in the right mode everywhere."""

import collections
import dataclasses
import functools
import inspect
import uuid
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError
from fedjax_value.core.model import Model
from fedjax_value.core.trees import PyTree
from fedjax_value.data.sources.weights import Adapters
from fedjax_value.models.host import is_a

# The usual names of a module's mode argument, and the value that each has in training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}

# The module that was last converted, and its `Model`.
_LAST: list[Any] = []


def from_linen(
    module: nn.Module,
    *,
    train: Mapping[str, Any] | None = None,
    evaluate: Mapping[str, Any] | None = None,
    rngs: tuple[str, ...] = ("dropout",),
) -> Model:
    """A Linen module, called as `module(x)`. Its `params` are all that `module.init` returns.

    The "params" collection is trained. The others, such as "batch_stats", are updated in training
    and averaged. Every `BatchNorm` leaves a short batch's padding out of its statistics.

    Args:
        module: Any Linen module.
        train: Keyword arguments for training. By default, an argument named `train`, `training`,
            `is_training`, `deterministic` or `use_running_average` is found and set. A name
            that is a field of the module, and no argument, is set on the module.
        evaluate: The same for evaluation.
        rngs: The random streams that training needs.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"from_linen takes a Linen module, not {type(module).__name__}")
    fields = {field.name for field in dataclasses.fields(module)} - _arguments(module).keys()
    in_training, in_evaluation = _modes({*_arguments(module), *fields}, train, evaluate)
    trained, evaluated = (
        module.clone(**{name: mode.pop(name) for name in fields & mode.keys()})
        for mode in (in_training, in_evaluation)
    )

    def apply(variables: PyTree, x: Any) -> Any:
        return evaluated.apply(variables, x, **in_evaluation)

    def train_apply(variables: PyTree, x: Any, key: Array, mask: Array) -> tuple[Any, PyTree]:
        def masked(call: Callable, args: Any, options: Any, context: Any) -> Any:
            if isinstance(context.module, nn.BatchNorm) and context.method_name == "__call__":
                options = _with_mask(mask, args, options)
            return call(*args, **options)

        keys = dict(zip(rngs, jax.random.split(key, len(rngs)), strict=True))
        # A new name keeps nn.jit from reusing a trace that holds an earlier step's mask.
        mutable = [*(name for name in variables if name != "params"), f"trace {uuid.uuid4()}"]
        with nn.intercept_methods(masked):
            outputs, moved = trained.apply(variables, x, rngs=keys, mutable=mutable, **in_training)
        return outputs, _updated(variables, {**variables, **moved})

    return Model(apply, train_apply, _in_params_collection)


def from_nnx(
    module: Any,
    *,
    train: Mapping[str, Any] | None = None,
    evaluate: Mapping[str, Any] | None = None,
    trainable: type | None = None,
) -> tuple[Model, PyTree]:
    """An NNX module, called as `module(x)`, and its present state as `params`.

    The module itself is not changed; `nnx.update(module, params)` gives it trained ones. Its
    `nnx.Param`s are trained, and its other variables are averaged. Its random streams are drawn
    afresh for each step, as is an argument named `rngs`. Every `BatchNorm` leaves a short batch's
    padding out. One with `use_running_average` set stays frozen, unless the module has dropout and
    is wholly in evaluation mode.

    Args:
        module: Any NNX module. It is switched by its `train()` and `eval()`.
        train: Keyword arguments for training, found by default as in `from_linen`.
        evaluate: The same for evaluation.
        trainable: The type of the variables to train. None is `nnx.LoRAParam` if the module has
            any, so that their base is frozen, and else `nnx.Param`.
    """
    from flax import nnx  # Slow to import.

    if not isinstance(module, nnx.Module):
        raise InputError(f"from_nnx takes an NNX module, not {type(module).__name__}")
    in_training, in_evaluation = _modes(_arguments(module), train, evaluate)
    rngs = _arguments(module).get("rngs")
    graph, streams, params = nnx.split(nnx.clone(module), nnx.RngState, ...)

    nodes = dict(nnx.iter_graph(module))
    adapted = any(isinstance(node, nnx.LoRAParam) for node in nodes.values())
    trained = trainable or (nnx.LoRAParam if adapted else nnx.Param)
    norms = {p: n.use_running_average for p, n in nodes.items() if isinstance(n, nnx.BatchNorm)}
    dropouts = [node.deterministic for node in nodes.values() if isinstance(node, nnx.Dropout)]
    evaluating = dropouts and all([*dropouts, *norms.values()])

    def rebuilt(params: PyTree) -> Any:
        return nnx.merge(graph, streams, params, copy=True)

    def apply(params: PyTree, x: Any) -> Any:
        (model := rebuilt(params)).eval()
        needed = {"rngs": nnx.Rngs(0)} if rngs and rngs.default is rngs.empty else {}
        return model(x, **needed | in_evaluation)

    def train_apply(params: PyTree, x: Any, key: Array, mask: Array) -> tuple[Any, PyTree]:
        (model := rebuilt(params)).train()
        for path, node in list(nnx.iter_graph(model)):
            if isinstance(node, nnx.RngKey):
                stream = jax.random.fold_in(key, zlib.crc32(repr(path).encode()))
                node.set_value(jax.random.split(stream, node.shape))
            elif isinstance(node, nnx.BatchNorm) and norms.get(path) and not evaluating:
                node.use_running_average = True
            elif isinstance(node, nnx.BatchNorm):
                object.__setattr__(node, "__class__", _masking(type(node)))
                # Held like the statistics, so that it passes through nnx.jit, remat and scan.
                rows = jnp.broadcast_to(mask, (*node.mean.shape[:-1], len(mask)))
                setattr(node, "real_rows", nnx.BatchStat(rows))  # noqa: B010
        fresh = {"rngs": nnx.Rngs(key)} if rngs else {}
        outputs = model(x, **fresh | in_training)
        return outputs, _updated(params, nnx.state(model, nnx.Not(nnx.RngState)))

    def marks(params: PyTree) -> PyTree:
        def flags(variable: Any) -> PyTree:
            return jax.tree.map(lambda _: isinstance(variable, trained), variable)

        return jax.tree.map(flags, params, is_leaf=lambda node: isinstance(node, nnx.Variable))

    return Model(apply, train_apply, marks), params


def model_and_params(model: Any, params: Any) -> tuple[Any, PyTree, Callable[[Any], PyTree]]:
    """A function or a Flax module as a game takes it, its parameters, and a reader for others."""
    if isinstance(model, nn.Module):
        return _reused((id(model), model), from_linen(model)), params, lambda given: given
    if not is_a(model, "flax.Module"):
        return model, _as_saved(params), _as_saved
    from flax import nnx

    def read(given: Any) -> PyTree:
        if not isinstance(given, nnx.Module | nnx.State):
            raise InputError(
                f"an NNX model's parameters are a module or a State, not {given!r:.40}"
            )
        given = given if isinstance(given, nnx.State) else nnx.state(given)
        return nnx.filter_state(given, nnx.Not(nnx.RngState))

    graph, (fresh, state) = nnx.graphdef(model), from_nnx(model)
    return _reused(graph, fresh), nnx.merge_state(state, read(params)), read


def _reused(identity: Any, model: Model) -> Model:
    """The last call's `Model` if it was of the same module, since a new one is compiled anew."""
    if not _LAST or _LAST[0] != identity:
        _LAST[:] = identity, model
    return _LAST[1]


def _as_saved(params: Any) -> PyTree:
    """A state dict is ordered, but JAX's pytrees would then hold the order against other dicts."""
    if isinstance(params, collections.OrderedDict | Adapters):
        params = dict(params)
    if type(params) is dict:
        return {name: trees.without_tensors(leaf) for name, leaf in params.items()}
    return trees.without_tensors(params)


def _arguments(module: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(module.__call__).parameters


def _modes(named: Any, train: Any, evaluate: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    found = {name: value for name, value in _MODE_ARGUMENTS.items() if name in named}
    opposite = {name: not value for name, value in found.items()}
    return dict(found if train is None else train), dict(opposite if evaluate is None else evaluate)


def _updated(params: PyTree, state: PyTree) -> PyTree:
    """`params` with the leaves of `state`, less those that the call added, as `sow` does."""
    leaves = dict(jax.tree.leaves_with_path(state))
    return jax.tree.map_with_path(lambda path, _: leaves[path], params)


def _in_params_collection(variables: PyTree) -> PyTree:
    if "params" not in variables:
        raise InputError('pass all that module.init returns, not only its "params" collection')
    return jax.tree.map_with_path(lambda path, _: path[0].key == "params", variables)


@functools.cache
def _masking(norm: type) -> type:
    """A subclass of an NNX BatchNorm that takes its mask from its own `real_rows`."""

    def __call__(self: Any, *args: Any, **options: Any) -> Array:
        return norm.__call__(self, *args, **_with_mask(self.real_rows[...], args, options))

    return type(norm)(norm.__name__, (norm,), {"__call__": __call__})


def _with_mask(real: Array, args: Any, options: dict[str, Any]) -> dict[str, Any]:
    """A BatchNorm call's options, masking the padding. A sample may have become several rows."""
    x = args[0] if args else options["x"]
    if len(x) % len(real):
        raise InputError(
            f"a BatchNorm was given shape {x.shape} for a batch of {len(real)}, so its padding "
            "cannot be found: keep the batch axis first, or write an fv.Model"
        )
    mask, given = trees.along_rows(jnp.repeat(real, len(x) // len(real)), x), options.get("mask")
    return options | {"mask": mask if given is None else mask & given.astype(bool)}
