"""The stand-in for a round's game: the metric of interpolated outputs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from fedjax_value.client_value import draws
from fedjax_value.client_value.estimates import require_mixture
from fedjax_value.client_value.surrogate.kernel import Kernel, Probes, Targets
from fedjax_value.core import trees
from fedjax_value.core.batching import batched_map
from fedjax_value.core.checks import InputError, check_count, is_concrete
from fedjax_value.core.execution import Execution
from fedjax_value.core.metrics import Metric, scored
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.reduced import RIVALS
from fedjax_value.core.trees import PyTree
from fedjax_value.games.base import BaseGame, Extremes, extreme_masks
from fedjax_value.games.mixture import MixtureGame

# Candidates from which `refine` picks. They are drawn by the Shapley kernel, which weighs them.
_POOL = 1024
# Coalitions in one matrix product. A CPU's usual chunk is too thin to reach its full rate.
_CPU_CHUNK = 128
_MOST_REFINEMENTS = 2048
# A coalition whose weights are this near the full one's differs from it mostly by rounding.
_LEAST_STEP = 1e-4
_LEAST_REST = 1e-5
# The fit holds about so many copies of the outputs. Above so many bytes, it reduces them if it can.
_COPIES, _MOST_HELD = 4, 2**29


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
        evaluations: How many times the real game was evaluated.
    """

    kernel: Kernel
    probes: Targets
    coefficients: PyTree
    measured: Bool[Array, "k n"]
    real: Float[Array, " k"]
    full: PyTree
    sound: Array
    evaluations: Array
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
            room = min(_MOST_HELD, execution.budget) // _COPIES // execution.num_workers
            chunk = max(min(_CPU_CHUNK, room // (4 * trees.size(self.full))), 1)
            execution = dataclasses.replace(execution, chunk=chunk)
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


def surrogate_game(game: BaseGame, key: Array | None = None, *, refine: int = 0) -> SurrogateGame:
    """The surrogate's stand-in for a round's game. It runs no model, and any estimator takes it.

    Fitting it takes 2n + 2 real evaluations, and `refine` more that are chosen with `key`. It
    agrees with the game wherever that was evaluated. An estimate's `evaluations` then count the
    stand-in's, and its `stderr` does not cover the stand-in's own error.
    """
    check_not_dwarfed(game)
    return fitted(game, key, refine)


def fitted(game: BaseGame, key: Array | None, refine: int) -> SurrogateGame:
    """`surrogate_game`, without its check of the sizes."""
    real = require_mixture(game, "the surrogate", "gram")
    gram, extra = real.inner_products(), None
    real = _fitting(real, 2 * real.num_players + 2 + check_refine(refine))
    if refine:
        key = jax.random.key(0) if key is None else key
        masks, needed = refinements(real.sizes, real.active, gram, key, refine)
        extra = masks, needed, real.observe(masks, needed)
    ends = real.observe_extremes()
    if not all(map(trees.is_float, jax.tree.leaves(ends.full[1]))):
        raise InputError(
            "the surrogate interpolates outputs, so they must be floats, such as logits"
        )
    parts = _fit(real.sizes, real.active, gram, ends, extra)
    fields: Any = *parts, real.y_val, real.metric, real.execution
    return SurrogateGame(*fields)


def check_not_dwarfed(game: BaseGame) -> None:
    """Raise if one client is too large for float32 to see the others beside it."""
    game = require_mixture(game, "the surrogate", "gram")
    if not is_concrete(game.sizes, game.active):
        return
    *rest, largest = np.sort(np.asarray(game.sizes, float) * np.asarray(game.active))
    if np.count_nonzero(rest) > 2 and sum(rest) < _LEAST_REST * largest:
        raise InputError(
            "one client holds over 99.999% of the samples, so float32 cannot tell the coalitions "
            "with it apart for the surrogate: use exact or sampled values"
        )


def _fitting(game: MixtureGame, models: int) -> MixtureGame:
    """The game in a form of which so many models' outputs can be held."""

    def held(game: MixtureGame) -> int:
        return _COPIES * models * 4 * trees.size(game.output_shapes)

    large = held(game) > min(_MOST_HELD, game.execution.budget)
    game = game.reduced(RIVALS) if large and game.reducible else game
    advice = "use fewer validation rows, or sampled_shapley"
    game.execution.require(held(game), f"fitting the surrogate to {models} models' outputs", advice)
    return game


def check_refine(refine: int) -> int:
    """Refuse more refinements than can be fitted."""
    if check_count("refine", refine, 0) > _MOST_REFINEMENTS:
        raise InputError(f"refine is limited to {_MOST_REFINEMENTS}; spend the rest on debias")
    return refine


@jax.jit
def _fit(
    sizes: Array, active: Array, gram: Array, ends: Extremes, extra: Any
) -> tuple[Kernel, Targets, PyTree, Array, Array, PyTree, Array, Array]:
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

    telling = used & ((probes.level > 0) | (abs(probes.step).sum(1) > _LEAST_STEP))

    def coefficients(corners: Array, outputs: Array) -> Array:
        corners, outputs = trees.widen(corners), trees.widen(outputs)
        changes = outputs - trees.along_rows(1 - probes.level, outputs) * outputs[0]
        linear = trees.mix(probes.level[:, None] * kernel.centre + probes.step, corners)
        weights = kernel.solve(probes, telling, (changes - linear).reshape(len(used), -1))
        return jnp.concatenate([corners, weights.reshape(outputs.shape)])

    # Rows that were not evaluated become the empty coalition, whose real value comes first.
    alone = extreme_masks(active, True, False)[0]
    measured = jnp.concatenate([alone, masks & used[:, None]])
    real = jnp.concatenate([ends.empty[0][None], ends.solo[0], seen[0]])
    fitted = jax.tree.map(coefficients, solo, others)
    evaluations = 2 * active.sum() + 2 + (extra[1].sum() if extra else 0)
    return kernel, kernel.targets(probes), fitted, measured, real, full, sound, evaluations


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
