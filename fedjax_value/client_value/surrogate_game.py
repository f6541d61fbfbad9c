"""The stand-in for a round's game: the metric of interpolated outputs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from fedjax_value.client_value import draws
from fedjax_value.client_value.games import BaseGame, Extremes, MixtureGame, extreme_masks, scored
from fedjax_value.client_value.kernel import Kernel, Probes, Targets
from fedjax_value.core import trees
from fedjax_value.core.batching import batched_map
from fedjax_value.core.checks import InputError
from fedjax_value.core.execution import Execution
from fedjax_value.core.metrics import Metric
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.trees import PyTree

# Candidates from which `refine` picks. They are drawn by the Shapley kernel, which weighs them.
_POOL = 1024
# Coalitions in one matrix product. A CPU's usual chunk is too thin to reach its full rate.
_CPU_CHUNK = 128


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class SurrogateGame(BaseGame):
    """ṽ(S) = metric(z(λ(S))), and the real v(S) wherever that was measured.

    Attributes:
        kernel: The geometry of the updates. Its centre holds the clients' shares.
        probes: Where the outputs were measured, besides the Solo coalitions.
        coefficients: The Solo outputs, then a weight for each probe, as a stack like the outputs.
        measured: The coalitions with a real value, the empty one included.
        real: Those values.
        full: The full coalition's outputs. Those that are not finite, such as masked logits, are
            taken to be the same in every coalition.
        sound: False if some other output that was measured is not finite.
    """

    kernel: Kernel
    probes: Targets
    coefficients: PyTree
    measured: Bool[Array, "k n"]
    real: Float[Array, " k"]
    full: PyTree
    sound: Array
    y_val: PyTree
    metric: Metric = dataclasses.field(metadata=STATIC)
    execution: Execution = dataclasses.field(metadata=STATIC)

    @property
    def active(self) -> Bool[Array, " n"]:
        return self.kernel.centre > 0

    def evaluate(self, masks: Array, needed: Array | None = None) -> Float[Array, " c"]:
        return self.evaluate_built(Partial(jnp.asarray), masks, needed)

    def evaluate_built(self, build: Callable, recipes: PyTree, needed: Array | None) -> Array:
        """As `evaluate`, for the masks that `build` makes from each chunk of `recipes`."""
        execution = self.execution
        if execution.on_cpu and execution.chunk is None:
            execution = dataclasses.replace(execution, chunk=_CPU_CHUNK)
        score, predict = Partial(SurrogateGame._score, self), Partial(_predict, self, build)
        return batched_map(score, recipes, execution, prepare=predict, cost=needed)

    @jax.jit
    def knows(self, masks: Array) -> Bool[Array, " c"]:
        """Which coalitions have a real value."""
        return self._matches(masks).any(1)

    def _matches(self, masks: Array) -> Bool[Array, "c k"]:
        # Only the coalition itself has all of its members, and nobody else.
        agreement = (masks & self.active) * 1.0 @ jnp.where(self.measured, 1.0, -1.0).T
        return agreement == self.measured.sum(1)

    def _score(self, item: tuple[PyTree, Array, Array]) -> Array:
        outputs, known, real = item
        outputs = jax.tree.map(
            lambda z, full: jnp.where(jnp.isfinite(full), z, full), outputs, self.full
        )
        return jnp.where(known, real, scored(self.metric, False, self.y_val, outputs))


def _predict(game: SurrogateGame, build: Callable, recipes: PyTree) -> tuple[PyTree, Array, Array]:
    masks = build(recipes)
    weights, matches = _weights(game.kernel, masks), game._matches(masks)
    features = game.kernel.covariance(game.kernel.values(weights), game.probes)
    outputs = trees.mix(jnp.hstack([weights, features]), game.coefficients)
    return outputs, matches.any(1), game.real[matches.argmax(1)]


def fit(game: MixtureGame, gram: Array, ends: Extremes, extra: Any) -> SurrogateGame:
    """Fit to the observed extremes, and to `extra`: None, or (masks, used, their observations)."""
    if not all(map(trees.is_float, jax.tree.leaves(ends.full[1]))):
        raise InputError(
            "the surrogate interpolates outputs, so they must be floats, such as logits"
        )
    parts = _fit(game.sizes, game.active, gram, ends, extra)
    return SurrogateGame(*parts, y_val=game.y_val, metric=game.metric, execution=game.execution)


@jax.jit
def _fit(
    sizes: Array, active: Array, gram: Array, ends: Extremes, extra: Any
) -> tuple[Kernel, Targets, PyTree, Array, Array, PyTree, Array]:
    kernel, masks, used = _extremes(sizes, active, gram)
    seen = _joined(jax.tree.map(lambda leaf: leaf[None], ends.full), ends.rest)
    if extra:
        masks, used, seen = _joined((masks, used, seen), extra)
    probes, full = _probes(kernel, masks), ends.full[1]
    solo, others = (
        jax.tree.map(lambda z, full: jnp.where(jnp.isinf(full) & (z == full), 0, z), stack, full)
        for stack in (trees.keep_rows(active, ends.solo[1]), seen[1])
    )
    sound = trees.finite_rows(solo).all() & (trees.finite_rows(others) | ~used).all()

    def coefficients(corners: Array, outputs: Array) -> Array:
        corners, outputs = trees.widen(corners), trees.widen(outputs)
        changes = outputs - trees.along_rows(1 - probes.level, outputs) * outputs[0]
        linear = trees.mix(probes.level[:, None] * kernel.centre + probes.step, corners)
        weights = kernel.solve(probes, used, (changes - linear).reshape(len(used), -1))
        return jnp.concatenate([corners, weights.reshape(outputs.shape)])

    # Rows that were not evaluated become the empty coalition, whose real value comes first.
    alone = extreme_masks(active, True, False)[0]
    measured = jnp.concatenate([alone, masks & used[:, None]])
    real = jnp.concatenate([ends.empty[0][None], ends.solo[0], seen[0]])
    fitted = jax.tree.map(coefficients, solo, others)
    return kernel, kernel.targets(probes), fitted, measured, real, full, sound


@functools.partial(jax.jit, static_argnums=4)
def refinements(
    sizes: Array, active: Array, gram: Array, key: Array, count: int
) -> tuple[Bool[Array, "count n"], Bool[Array, " count"]]:
    """The coalitions that would teach the fit most, and which are real: a small game has few."""
    kernel, masks, used = _extremes(sizes, active, gram)
    pool = draws.kernel_coalitions(key, active, max(_POOL, 2 * count))
    free = pool.any(1) & (draws.first_occurrences(pool) == jnp.arange(len(pool)))
    candidates = kernel.values(_weights(kernel, pool))
    chosen, real = kernel.most_informative(_probes(kernel, masks), used, candidates, free, count)
    return pool[chosen], real


def _extremes(sizes: Array, active: Array, gram: Array) -> tuple[Kernel, Array, Array]:
    """The kernel; the full and leave-one-out coalitions; and which of them are not also Solo."""
    masks, needed = extreme_masks(active, False, True)
    kernel = Kernel.of(trees.shares(sizes, active), gram)
    return kernel, masks, needed & (masks.sum(1) > 1)


def _probes(kernel: Kernel, masks: Array) -> Probes:
    """The value at the first coalition, which is the full one, and the change at the others."""
    probes = kernel.changes(_weights(kernel, masks))
    return Probes(probes.level.at[0].set(1), probes.step.at[0].set(0))


def _weights(kernel: Kernel, masks: Array) -> Float[Array, "c n"]:
    return trees.shares(kernel.centre, masks)


def _joined(first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), first, second)
