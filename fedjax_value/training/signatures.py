"""What can be seen of the code that a run was given, so that a checkpoint refuses other code.

An optimiser or a loss is known by what it does to fixed numbers, which a new release of Optax does
not change. A policy or a valuation cannot be run apart from a round, so it is known by how it was
made. Ours are known by the names of their factories and of the rules that those are given, such
as `_policy` and `_uniform`: renaming one would refuse the checkpoints that hold it.
"""

import contextlib
import dis
import functools
import hashlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_value.core import metrics, trees
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.training.checkpoint import fingerprint
from fedjax_value.training.fedavg import FedAvg
from fedjax_value.training.storage import signature
from fedjax_value.training.valuation import Policy, Valuation, Value

_ROWS, _STEPS = 4, 3
_HOOKS = ("init", "select", "weigh", "update", "scores")


def of_rule(fed: FedAvg, params: PyTree, clients: Clients) -> dict[str, Any]:
    """The signatures of the loss, and of each optimiser that was given."""
    local = fed.local
    made = local.optimizer(local.learning_rate) if callable(local.optimizer) else local.optimizer
    found = {
        name: _probed(_steps, optimizer, local.model.trainable_part(params))
        for name, optimizer in {"optimiser": made, "server optimiser": fed.server_optimizer}.items()
        if optimizer is not None
    }
    if not clients.spread:  # Each process would see other labels.
        found["loss"] = _probed(_losses, fed, params, clients)
    return found


def of_policy(policy: Policy) -> dict[str, Any]:
    """Its hooks' origins, and the plain settings that they close over."""
    hooks = {name: getattr(policy, name) for name in _HOOKS}
    return signature(**described(relative=policy.relative, **hooks))


def of_valuation(value: Valuation | Value | None) -> dict[str, Any]:
    """The same for a `value=`."""
    if not isinstance(value, Valuation):
        return signature(**described(method=value))
    if value.settings is not None:
        return signature(**value.settings)
    if _is_built_in(value.update):  # Sample values put their settings in the checkpoint themselves.
        return signature(method="built in")
    return signature(**described(method=value.update, init=value.init))


def described(**parts: Any) -> dict[str, Any]:
    """Plain settings; and functions' origins and settings, with those of their helpers."""
    seen: dict[str, Any] = {}
    for name, part in parts.items():
        seen |= _parts(name, part, built_in=False, path=())
    return seen


def _probed(probe: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    try:
        return signature(numbers=np.asarray(probe(*arguments), float).tolist())
    except Exception:  # The user's code may take only its own shapes. It then stays unseen.
        return signature()


def _wave(shape: tuple[int, ...], phase: int) -> np.ndarray:
    return np.sin(np.arange(math.prod(shape), dtype=np.float32) + phase).reshape(shape)


def _steps(optimizer: Any, trainable: PyTree) -> Any:
    """The lengths of a few steps, on a model of the same structure with tiny leaves."""

    def filled(phase: int) -> PyTree:
        return jax.tree.map(lambda leaf: _wave(tuple(np.minimum(leaf.shape, 2)), phase), trainable)

    def step(state: Any, grad: PyTree) -> tuple[Any, Any]:
        change, state = optimizer.update(grad, state, filled(0))
        return state, optax.tree.norm(change)

    grads = [filled(phase + 1) for phase in range(_STEPS)]
    return jax.jit(lambda: jax.lax.scan(step, optimizer.init(filled(0)), trees.stack(grads))[1])()


def _losses(fed: FedAvg, params: PyTree, clients: Clients) -> Any:
    """The loss of made-up outputs, against the first labels."""
    x, y = jax.tree.map(lambda leaf: np.asarray(leaf[:_ROWS]), (clients.x, clients.y))
    shapes = metrics.output_shapes(fed.local.model, params, x)
    return _summed(fed.local.loss, jax.tree.map(lambda leaf: _wave(leaf.shape, 0), shapes), y)


_summed = jax.jit(lambda loss, outputs, y: jnp.sum(loss(outputs, y))[None], static_argnums=0)


def _parts(name: str, part: Any, built_in: bool, path: tuple[Any, ...]) -> dict[str, Any]:
    """What is seen of `part`, held by the last function in `path`, which may be `built_in`."""
    if part is None or isinstance(part, int | float | str):
        return {name: part} if part == part else {}
    if isinstance(part, functools.partial):
        seen = _parts(name, part.func, built_in, path)
        within, built_in = {**dict(enumerate(part.args)), **part.keywords}, _is_built_in(part.func)
    elif callable(part) and inspect.isfunction(function := inspect.unwrap(part)):
        if path and (function in path or function.__module__ != path[-1].__module__):
            return {name: function.__name__}  # Another module's source changes with its release.
        seen, within = {name: _origin(function)}, _settings(function)
        built_in, path = _is_built_in(function), (*path, function)
    else:  # The user's own arrays and lists may be a log, which grows.
        arrays = built_in and all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(part))
        return {name: fingerprint(part)} if arrays else {}
    for key, value in within.items():
        seen |= _parts(f"{name}.{key}", value, built_in, path)
    return seen


def _is_built_in(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("fedjax_value.")


def _origin(hook: Any) -> str:
    """For one of ours, the name of its factory, which no release changes. Otherwise its source."""
    if _is_built_in(hook):
        return hook.__qualname__.partition(".")[0]
    with contextlib.suppress(OSError):
        return hashlib.sha256("".join(inspect.getsource(hook).split()).encode()).hexdigest()[:12]
    return hook.__qualname__


def _settings(hook: Any) -> dict[str, Any]:
    # A variable that the hook assigns to is its state, and no setting.
    steps = dis.get_instructions(hook)
    assigned = {step.argval for step in steps if step.opname in ("STORE_DEREF", "STORE_GLOBAL")}
    closed = inspect.getclosurevars(hook)
    found = dict(closed.nonlocals)
    if not _is_built_in(hook):
        # Its names tell apart functions that have no source, or share a line.
        found |= {**closed.globals, "(names)": " ".join(hook.__code__.co_names)}
        found |= {f"(default {i})": value for i, value in enumerate(hook.__defaults__ or ())}
    return {name: value for name, value in found.items() if name not in assigned}
