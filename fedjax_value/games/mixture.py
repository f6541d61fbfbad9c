"""Games whose coalitions mix their members' updates, and the one that knows only their outputs."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from fedjax_value.core import labels, metrics, model, trees
from fedjax_value.core.batching import batched_map
from fedjax_value.core.checks import InputError, check_range, is_concrete
from fedjax_value.core.execution import AUTO, Execution
from fedjax_value.core.labels import check_resolution, layout, logits_of
from fedjax_value.core.metrics import BUILT_IN, REDUCED, REGRESSION, Loss, Metric, accuracy, scored
from fedjax_value.core.records import STATIC, assign, pytree
from fedjax_value.core.trees import PyTree
from fedjax_value.games.base import (
    BaseGame,
    Extremes,
    extreme_masks,
    on_host,
    padded,
    require,
    split_extremes,
    wanted_rows,
)

# How many mixtures an `OutputGame` asks its function for at a time, by default.
_OUTPUT_CHUNK = 64
# A model's outputs are reduced as they are made, if they would be more numbers than this.
_MOST_OUTPUTS = 2**24


class MixtureGame(BaseGame):
    """A game in which a coalition's model mixes its members' updates by their sizes."""

    sizes: Any
    y_val: PyTree
    metric: Metric
    execution: Execution

    @property
    def num_players(self) -> int:
        """The number of clients, excluded ones too."""
        return self.sizes.shape[-1]

    def weights(self, masks: Array) -> Float[Array, "*c n"]:
        """Each coalition's mixture weights: its active members' shares of its samples."""
        return mixture_weights(self.sizes, self.active, masks)

    @abc.abstractmethod
    def mixed(self, weights: Array, needed: Array | None = None) -> tuple[Array, PyTree]:
        """The value and the validation outputs of the model with each row of mixture weights."""

    def observe(self, masks: Array, needed: Array | None = None) -> tuple[Array, PyTree]:
        """As `evaluate`, with each coalition's outputs on the validation set beside its value."""
        return self.mixed(self.weights(masks), needed)

    def observe_extremes(self, *, rest: bool = True) -> Extremes:
        """As `extremes`, with outputs beside the values."""
        results = self.observe(*extreme_masks(self.active, True, rest))
        return split_extremes(results, True, rest)

    @abc.abstractmethod
    def check(self, score: Metric | Loss, outputs: PyTree = None) -> None:
        """Raise if the model or the labels don't suit `score`. `outputs` are some model's."""

    def check_inputs(self, x: PyTree) -> None:
        """Refuse validation inputs that hold NaN, unless the model makes numbers of it."""
        leaves = [leaf for leaf in jax.tree.leaves(x) if isinstance(leaf, np.ndarray | jax.Array)]
        if not is_concrete(self, leaves):
            return
        holes = (np.argwhere(np.isnan(np.asarray(a)))[:1, :1] for a in filter(_has_nan, leaves))
        if (first := next(holes, None)) is not None and np.isnan(self.ends()[0]):
            raise InputError(
                f"row {first.item()} of the validation set holds NaN, and so do the model's "
                "outputs: fill it in, or leave it out"
            )

    @property
    def output_shapes(self) -> Any:
        """Those of one model's outputs. None if only running it would tell."""
        return None

    @property
    def reducible(self) -> bool:
        """Whether the outputs are logits of many classes, of which the metric needs few."""
        if self.metric not in REDUCED or (shapes := self.output_shapes) is None:
            return False
        return layout(shapes, self.y_val).classes >= labels.FEWEST_CLASSES

    @property
    def too_wide(self) -> bool:
        """Whether even one model's outputs are better reduced."""
        return self.reducible and math.prod(logits_of(self.output_shapes).shape) > _MOST_OUTPUTS

    def reduced(self, top_k: int) -> "MixtureGame":
        """If `reducible`: the same values, with `labels.logit_gaps` for outputs.

        The top classes are those of the full coalition's model.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def cosines(self) -> Float[Array, " n"]:
        """The cosine of each update with the aggregate, and 0 where either is zero."""

    @abc.abstractmethod
    def inner_products(self) -> Float[Array, "n n"]:
        """The Gram matrix of the active updates, up to a common factor. The rest is zeros."""


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class OutputGame(MixtureGame):
    """A round's game, given only the outputs of mixed models. The model can be any framework's.

    Attributes:
        outputs: Maps mixture weights, float[c, n], to the validation outputs of the c models
            w + Σ weight_i·Δ_i. A row of zeros is the model before the round. An excluded client
            always has weight 0: take care that its NaN is not multiplied in.
        sizes: Each client's number of samples. 0 excludes it.
        y_val: The validation labels.
        gram: The updates' dot products, which adaptive DuoShapley and the surrogate need. A
            diagonal entry that is not finite excludes that client.
        metric: `metric(outputs, y) -> scalar`, in JAX. Higher is better.
        host: True if `outputs` is not JAX code. It is then given NumPy arrays, also under `jit`.
        execution: Its `chunk` is the most mixtures that `outputs` is given at once.
    """

    outputs: Callable[[Any], Any] = dataclasses.field(metadata=STATIC)
    sizes: Any
    y_val: PyTree
    _: dataclasses.KW_ONLY
    gram: Any = None
    metric: Metric = dataclasses.field(default=accuracy, metadata=STATIC)
    host: bool = dataclasses.field(default=False, metadata=STATIC)
    execution: Execution = dataclasses.field(default=AUTO, metadata=STATIC)

    def __post_init__(self) -> None:
        given = self.y_val
        assign(self, sizes=checked_sizes(self.sizes), y_val=trees.as_targets(given))
        if trees.length(self.y_val) == 0:
            raise InputError("the validation set has no rows")
        check_resolution(given)
        metrics.check_order(self.metric)
        if self.gram is not None:
            assign(self, gram=trees.widen(jnp.asarray(_within_float32(self.gram))))
            if self.gram.shape != 2 * self.sizes.shape:
                raise InputError(f"gram has shape {self.gram.shape} for {len(self.sizes)} clients")

    @property
    def gives(self) -> frozenset[str]:
        return frozenset({"outputs"} if self.gram is None else {"outputs", "gram"})

    @property
    def active(self) -> Bool[Array, " n"]:
        return (self.sizes > 0) & (self.gram is None or jnp.isfinite(jnp.diagonal(self.gram)))

    def evaluate(self, masks: Array, needed: Array | None = None) -> Float[Array, " c"]:
        return self._run(self.weights(masks), needed, keep=False)

    def mixed(self, weights: Array, needed: Array | None = None) -> tuple[Array, PyTree]:
        return self._run(weights, needed, keep=True)

    def inner_products(self) -> Float[Array, "n n"]:
        require(self.gives, "this method", "gram")
        gram = jnp.where(self.active & self.active[:, None], self.gram, 0)
        return trees.ratio(gram, jnp.minimum(gram.max(), 1e37))

    def cosines(self) -> Float[Array, " n"]:
        gram, weights = self.inner_products(), self.weights(self.active)
        dots = (gram * weights).sum(1)
        lengths = jnp.sqrt(jnp.diagonal(gram)) * jnp.sqrt(jnp.maximum((weights * dots).sum(), 0))
        return jnp.clip(trees.ratio(dots, lengths), -1, 1)

    def check(self, score: Metric | Loss, outputs: PyTree = None) -> None:
        if score in (*BUILT_IN, *REGRESSION):
            self._check_on(score, logits_of(outputs)[None])

    def _check_on(self, score: Metric | Loss, stack: Any) -> None:
        """With no parameters at hand, outputs that look like probabilities are extrapolated."""

        def probe(one_logit: bool) -> str | None:
            found = model.activation_of(stack, one_logit) if is_concrete(stack) else None
            if found not in (model.SIGMOID, model.SOFTMAX):
                return None
            active = np.asarray(self.active)
            return model.probe_activation(
                lambda weights: self.outputs((weights * active)[None]),
                np.zeros(self.num_players, np.float32),
                one_logit,
            )

        one = jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype)
        metrics.check_outputs(score, one, None, self.y_val, probe)

    def _run(self, weights: Array, needed: Array | None, keep: bool) -> Any:
        size = self.execution.chunk or _OUTPUT_CHUNK
        if not is_concrete(weights, needed, self):
            score = functools.partial(_score, self.metric, keep, self.y_val)
            execution = dataclasses.replace(self.execution, chunk=size)
            return batched_map(score, weights, execution, prepare=self._traced, cost=needed)

        # Tracing `outputs` would compile afresh for each round's closure, so just call it.
        table, parts = np.asarray(weights), []
        wanted, slots = wanted_rows(len(weights), needed)
        for chunk in np.split(wanted, range(size, len(wanted), size)):
            rows = padded(np.arange(len(chunk)), size)
            if self.host:
                outputs = trees.take(trees.to_numpy(self.outputs(table[chunk])), rows)
            else:
                outputs = self.outputs(jax.device_put(table[chunk[rows]]))
            if not parts and self.metric in (*BUILT_IN, *REGRESSION):
                self._check_on(self.metric, logits_of(outputs))
            anybody = table[chunk[rows]].any(1)
            parts.append(_score_all(self.metric, keep, self.y_val, (outputs, anybody)))
        join = np.concatenate if is_concrete(parts) else jnp.concatenate
        return trees.as_arrays(jax.tree.map(lambda *leaves: join(leaves)[slots], *parts))

    def _traced(self, weights: Array) -> tuple[PyTree, Array]:
        if not self.host:
            return self.outputs(weights), weights.any(1)
        probe = np.zeros((1, self.num_players), np.float32)
        return on_host(self.outputs, weights, None, lambda: self.outputs(probe)), weights.any(1)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class HostGame(OutputGame):
    """One whose model is at hand. `checker(score)` is `metrics.check_outputs` for that model."""

    checker: Callable[[Any], None] = dataclasses.field(metadata=STATIC, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check(self.metric)

    def check(self, score: Metric | Loss, outputs: PyTree = None) -> None:
        if score in (*BUILT_IN, *REGRESSION):
            self.checker(score)

    def _check_on(self, score: Metric | Loss, stack: Any) -> None:
        """The metric was checked when the game was built."""


@jax.jit
def mixture_weights(sizes: Array, active: Array, masks: Array) -> Float[Array, "*c n"]:
    """λ_i(S) = n_i / Σ_{j∈S} n_j for the active members of S, and 0 for the others."""
    return trees.shares(sizes, masks & active)


def _score(metric: Metric, keep: bool, y_val: PyTree, item: tuple[PyTree, Array]) -> Any:
    return scored(metric, keep, y_val, *item)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _score_all(metric: Metric, keep: bool, y_val: PyTree, items: tuple[PyTree, Array]) -> Any:
    return jax.vmap(functools.partial(_score, metric, keep, y_val))(items)


def checked_sizes(sizes: Any) -> Array:
    """Clients' sizes as floats, whose sums cannot overflow."""
    if np.ndim(sizes) != 1 or len(sizes) == 0:
        raise InputError(f"sizes must list one or more clients' sizes, not shape {np.shape(sizes)}")
    check_range("sizes", sizes, 0)
    if is_concrete(sizes) and not np.asarray(sizes).any():
        raise InputError("every client is empty: at least one needs a size above 0")
    return jnp.asarray(sizes, float)


def _has_nan(leaf: Any) -> bool:
    return trees.is_float(leaf) and bool(np.isnan(np.asarray(leaf).max(initial=0)))


def _within_float32(gram: Any) -> Any:
    """Rescale a float64 Gram matrix that float32 cannot hold. Only its ratios are used."""
    if isinstance(gram, np.ndarray):
        largest = np.abs(gram[np.isfinite(gram)]).max(initial=0)
        if largest > 1e30 or 0 < largest < 1e-20:
            return gram / largest * 1e30
    return gram
