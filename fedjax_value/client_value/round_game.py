"""The game of one federated round."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from fedjax_value.client_value.evaluator import Evaluator
from fedjax_value.client_value.games import (
    Extremes,
    MixtureGame,
    OutputGame,
    checked_sizes,
    mixture_weights,
    split_extremes,
)
from fedjax_value.core import trees, wide
from fedjax_value.core.checks import InputError, is_concrete
from fedjax_value.core.execution import AUTO, Execution
from fedjax_value.core.metrics import Metric, accuracy, check_labels
from fedjax_value.core.model import Apply, Model, as_model
from fedjax_value.core.objective import as_validation
from fedjax_value.core.records import STATIC, assign, pytree
from fedjax_value.core.round import included
from fedjax_value.core.trees import PyTree


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class RoundGame(MixtureGame):
    """v(S) = metric of w + Σ_{i∈S} (n_i / Σ_{j∈S} n_j)·Δ_i on the validation set; v(∅) is w's.

    It is an `OutputGame`, and can be built and used under `jit`, `vmap` and `scan`. A client whose
    size is 0, or whose update is not finite, is excluded.

    Attributes:
        apply: `apply(params, x) -> outputs`, or an `fv.Model`.
        params: The global model w. Leaves that are not floats are carried over unchanged.
        updates: Like `params`, with a leading client axis: local model minus global model.
            The game keeps the float leaves, with zeros for excluded clients.
        sizes: Each client's number of samples.
        validation: `(x_val, y_val)`.
        metric: `metric(outputs, y) -> scalar` over the whole validation set. Higher is better.
        execution: How the coalitions are mapped.
    """

    apply: Model | Apply = dataclasses.field(metadata=STATIC)
    params: PyTree
    updates: PyTree
    sizes: Any
    validation: tuple[PyTree, PyTree]
    _: dataclasses.KW_ONLY
    metric: Metric = dataclasses.field(default=accuracy, metadata=STATIC)
    execution: Execution = dataclasses.field(default=AUTO, metadata=STATIC)
    _active: Array = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        validation = as_validation(self.validation)
        sizes, params = checked_sizes(self.sizes), trees.as_arrays(self.params)
        _check_updates(params, self.updates, len(sizes))
        self.execution.require(
            len(sizes) * trees.num_bytes(params),
            f"a stack of {len(sizes)} updates",
            "value fewer clients at a time",
        )
        assign(
            self,
            apply=as_model(self.apply),
            params=params,
            updates=trees.as_arrays(trees.floats(params, self.updates)),
            sizes=sizes,
            validation=validation,
        )
        check_labels(self.metric, self.model, params, *self.validation)
        active = included(params, self.updates, sizes)
        assign(self, _active=active)
        if not (is_concrete(active) and np.asarray(active).all()):
            assign(self, updates=jax.jit(trees.keep_rows)(active, self.updates))

    @property
    def model(self) -> Model:
        """`apply`, as an `fv.Model`."""
        return as_model(self.apply)

    @property
    def y_val(self) -> PyTree:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The validation labels."""
        return self.validation[1]

    @property
    def active(self) -> Bool[Array, " n"]:
        return self._active

    @property
    @jax.jit
    def gram(self) -> Float[Array, "n n"]:
        """The dot products of the updates' trainable parts."""
        return wide.gram(self._directions())

    def outputs(self, weights: Float[Array, "c n"]) -> PyTree:
        """The validation outputs of each model w + Σ weight_i·Δ_i."""
        weights = jnp.asarray(weights, float)
        return self._evaluator().mixtures(Partial(jnp.asarray), weights, None, keep=True)[1]

    def evaluate(self, masks: Array, needed: Array | None = None) -> Float[Array, " c"]:
        return self._evaluator().mixtures(self._weigher(), masks, needed, keep=False)

    def observe(self, masks: Array, needed: Array | None = None) -> tuple[Array, PyTree]:
        return self._evaluator().mixtures(self._weigher(), masks, needed, keep=True)

    def extremes(self, *, solo: bool = True, rest: bool = True) -> Extremes:
        results = self._evaluator().extremes(self.weights(self.active), solo, rest, keep=False)
        return split_extremes(results, solo, rest)

    def observe_extremes(self, *, rest: bool = True) -> Extremes:
        results = self._evaluator().extremes(self.weights(self.active), True, rest, keep=True)
        return split_extremes(results, True, rest)

    def cosines(self) -> Float[Array, " n"]:
        return _cosines(self.weights(self.active), self._directions())

    def inner_products(self) -> Float[Array, "n n"]:
        return _scaled_gram(self._directions())

    def _directions(self) -> PyTree:
        return self.model.trainable_part(self.params, self.updates)

    def _weigher(self) -> Partial:
        return Partial(mixture_weights, self.sizes, self.active)

    def _evaluator(self) -> Evaluator:
        """Built on first use, and kept unless it holds tracers, which would outlive their trace."""
        if "_kept" in vars(self):
            return vars(self)["_kept"]
        base, stack = (self.params, None), (self.updates, None)
        plain = Evaluator(base, stack, self.validation, self.model, self.metric, self.execution)
        evaluator = plain.with_first_layer()
        if is_concrete(evaluator):
            assign(self, _kept=evaluator)
        return evaluator


OutputGame.register(RoundGame)


def host_game(
    apply: Callable[[Any, Any], Any],
    params: PyTree,
    updates: PyTree,
    sizes: Any,
    validation: tuple[Any, Any],
    *,
    metric: Metric = accuracy,
) -> OutputGame:
    """A round's game for a model in any framework, as an `OutputGame` with `host=True`.

    The arguments are `RoundGame`'s, but `apply(params, x)` is given NumPy parameters, one model at
    a time, and `x` as it was passed. It returns something that NumPy can read.
    """
    sizes, (x, y) = checked_sizes(sizes), validation
    _check_updates(trees.as_arrays(params), updates, len(sizes))
    params, updates = trees.to_numpy(params), trees.as_arrays(trees.floats(params, updates))
    active = included(params, updates, sizes)
    updates = updates if active.all() else trees.keep_rows(active, updates)

    def outputs(mixtures: np.ndarray) -> PyTree:
        found = []
        for weights in mixtures:
            model = jax.tree.map(_moved, params, jax.jit(trees.mix)(weights, updates))
            found.append(trees.to_numpy(apply(model, x)))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *found)

    gram = _scaled_gram(updates)
    return OutputGame(outputs, sizes * active, y, gram=gram, metric=metric, host=True)


def _moved(leaf: np.ndarray, step: Array | None) -> np.ndarray:
    return np.array(leaf if step is None else leaf + np.asarray(step), leaf.dtype)


@jax.jit
def _cosines(shares: Array, updates: PyTree) -> Array:
    return trees.cosines(updates, trees.mix(shares, updates))


@jax.jit
def _scaled_gram(updates: PyTree) -> Array:
    return wide.gram(updates, jnp.minimum(trees.row_maxima(updates).max(), 1e37))


def _check_updates(params: PyTree, updates: PyTree, count: int) -> None:
    given = dict(jax.tree.leaves_with_path(updates))
    expected = dict(jax.tree.leaves_with_path(params))
    if not any(map(trees.is_float, expected.values())):
        raise InputError("params has no float leaf")
    for path in given.keys() - expected.keys():
        raise InputError(f"updates{jax.tree_util.keystr(path)} is not a leaf of params")
    for path, leaf in expected.items():
        name, shape = f"updates{jax.tree_util.keystr(path)}", (count, *leaf.shape)
        if trees.is_float(leaf) and (path not in given or np.shape(given[path]) != shape):
            found = f"has shape {np.shape(given[path])}" if path in given else "is missing"
            raise InputError(f"{name} {found}, but {count} clients need shape {shape}")
