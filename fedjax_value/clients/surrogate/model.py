"""The surrogate of a round's game: the metric of outputs that are interpolated between coalitions.

The form is z(λ) = Σ λ_i c_i + Σ_s a_s ‖Δ(λ) − Δ(λ_s)‖³, with Σ_s a_s λ_s = 0. The Solo coalitions
are the corners of the simplex, so they fix the linear part. What is left, r(λ) = z(λ) − Σ λ_i z_i,
is a Gaussian process whose covariance is the cubic kernel less its own linear interpolants.

Leave-one-out points crowd around the full coalition, within about 1/n. Their covariances then
agree to about 1/n², and float32 would lose what tells them apart. So r is observed at the full
coalition, and everywhere else as a *change* from it, whose covariances are computed directly.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from fedjax_value.clients import estimates
from fedjax_value.clients.estimates import require_mixture
from fedjax_value.core import trees
from fedjax_value.core.batching import batched_map
from fedjax_value.core.checks import InputError, check_count, is_concrete
from fedjax_value.core.execution import Execution
from fedjax_value.core.labels import TOP_K
from fedjax_value.core.metrics import Metric, scored
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.trees import PyTree, matmul
from fedjax_value.games.base import BaseGame, Extremes, extreme_masks
from fedjax_value.games.mixture import MixtureGame

# Added to the diagonal: a share of each observation's own variance, for the solve's sake, and a
# share of the largest, below which a change in the outputs is only rounding.
_RIDGE, _ROUNDING = 1e-4, 1e-10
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
class Probes:
    """Observations of r: `level` times its value at the centre, plus its change over `step`."""

    level: Float[Array, " c"]
    step: Float[Array, "c n"]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Targets:
    """Probes with their steps' squared lengths, and their terms at the Solo coalitions."""

    probes: Probes
    lengths: Float[Array, " c"]
    at_corners: Float[Array, "n c"]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """The covariance of r. `centre` is the full coalition's weights; `gram` is centred there."""

    centre: Float[Array, " n"]
    gram: Float[Array, "n n"]

    @classmethod
    def of(cls, centre: Array, gram: Array) -> "Kernel":
        """From the Gram matrix of the updates themselves."""
        means = matmul(gram, centre)
        gram = gram - means - means[:, None] + matmul(centre, means)
        gram = jnp.where((centre > 0) & (centre > 0)[:, None], gram, 0)
        return cls(centre, trees.ratio(gram, gram.max()))

    def values(self, masks: Bool[Array, "c n"]) -> Probes:
        """r at these coalitions."""
        return Probes(jnp.ones(len(masks)), trees.shares(self.centre, masks) - self.centre)

    def changes(self, masks: Bool[Array, "c n"]) -> Probes:
        """r at the first coalition, which is the full one, and its change at the others."""
        return Probes(jnp.zeros(len(masks)).at[0].set(1), self.values(masks).step.at[0].set(0))

    def weights(self, probes: Probes) -> Float[Array, "c n"]:
        """How the probes observe the Solo outputs, in the linear part."""
        return probes.level[:, None] * self.centre + probes.step

    def covariance(self, first: Probes, second: Targets) -> Float[Array, "a b"]:
        """The covariance of each of `first` with each of `second`."""
        moved, lengths, to_corners = self._terms(first)
        products = matmul(moved, second.probes.step.T)
        direct = _cubic(first.level, lengths, products, second.probes.level, second.lengths)
        linear = matmul(self.weights(first), second.at_corners)
        return direct - (linear + matmul(to_corners, self.weights(second.probes).T))

    def targets(self, probes: Probes) -> Targets:
        """The part of a covariance with `probes` that takes n³ steps, to be done only once."""
        corners = Probes(jnp.ones_like(self.centre), jnp.eye(len(self.centre)) - self.centre)
        (_, lengths, to_corners), among = self._terms(probes), self._terms(corners)[2]
        return Targets(probes, lengths, to_corners.T - matmul(among, self.weights(probes).T))

    def solve(self, probes: Probes, used: Bool[Array, " c"], targets: Array) -> Array:
        """The inverse covariance of the used probes times `targets`, with 0 for the others."""
        covariance = self.covariance(probes, self.targets(probes))
        covariance = jnp.where(used & used[:, None], covariance, 0)
        variances = jnp.maximum(jnp.diagonal(covariance), 0)
        scale = trees.ratio(used, jnp.sqrt(variances + _ROUNDING * variances.max()))[:, None]
        spectrum, basis = jnp.linalg.eigh(scale * covariance * scale.T)
        inverse = matmul(basis / (jnp.maximum(spectrum, 0) + _RIDGE), basis.T)
        return scale * matmul(inverse, scale * jnp.where(used[:, None], targets, 0))

    def most_informative(
        self, known: Probes, used: Array, pool: Probes, free: Bool[Array, " pool"], count: int
    ) -> tuple[Int[Array, " count"], Bool[Array, " count"]]:
        """Greedily pick the `free` members of `pool` that most cut its total predictive variance.

        Returns their indices, and which are real: the pool may run out.
        """
        targets = self.targets(pool)
        across, prior = self.covariance(known, targets), self.covariance(pool, targets)
        posterior = prior - matmul(across.T, self.solve(known, used, across))
        floor = _RIDGE * jnp.diagonal(posterior).max()

        def pick(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple]:
            posterior, free = carry
            variances = jnp.maximum(jnp.diagonal(posterior), 0) + floor
            best = jnp.argmax(jnp.where(free, trees.ratio((posterior**2).sum(1), variances), -1))
            posterior -= trees.ratio(jnp.outer(posterior[best], posterior[best]), variances[best])
            return (posterior, free.at[best].set(False)), (best, free[best])

        return jax.lax.scan(pick, (posterior, free), length=count)[1]

    def _terms(self, probes: Probes) -> tuple[Array, Array, Array]:
        """The steps times `gram`; their squared lengths; and `_cubic` with each Solo coalition."""
        moved = matmul(probes.step, self.gram)  # As `gram` is centred, these are the products too.
        lengths = jnp.maximum((moved * probes.step).sum(1), 0)
        corners = jnp.maximum(jnp.diagonal(self.gram), 0)
        return moved, lengths, _cubic(probes.level, lengths, moved, 1.0, corners)


def _cubic(x_level: Array, xx: Array, xy: Array, y_level: Any, yy: Array) -> Float[Array, "a b"]:
    """‖x − y‖³ as two sets of probes observe it, from their levels and their steps' products."""
    xx = xx[:, None]
    # Write ‖x − y‖³ − ‖x‖³ − ‖y‖³ so that nothing cancels when one of x and y is tiny.
    short, long = jnp.minimum(xx, yy), jnp.maximum(xx, yy)
    apart, reach = jnp.sqrt(jnp.maximum(xx + yy - 2 * xy, 0)), jnp.sqrt(long)
    growth = (short - 2 * xy) * trees.ratio(apart**2 + apart * reach + long, apart + reach)
    cubes = [square * jnp.sqrt(square) for square in (short, xx, yy)]
    return growth - cubes[0] + y_level * cubes[1] + x_level[:, None] * cubes[2]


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
        execution = self.execution
        if execution.on_cpu and execution.chunk is None:
            room = min(_MOST_HELD, execution.budget) // _COPIES // execution.num_workers
            chunk = max(min(_CPU_CHUNK, room // (4 * trees.size(self.full))), 1)
            execution = dataclasses.replace(execution, chunk=chunk)
        score, predict = Partial(SurrogateGame._score, self), Partial(SurrogateGame._predict, self)
        return batched_map(score, masks, execution, prepare=predict, cost=needed)

    @jax.jit
    def knows(self, masks: Array) -> Bool[Array, " c"]:
        """Which coalitions have a real value."""
        return self._matches(masks).any(1)

    def _matches(self, masks: Array) -> Bool[Array, "c k"]:
        # Only the coalition itself has all of its members, and nobody else.
        agreement = (masks & self.active) * 1.0 @ jnp.where(self.measured, 1.0, -1.0).T
        return agreement == self.measured.sum(1)

    def _predict(self, masks: Array) -> tuple[PyTree, Array, Array]:
        weights, matches = trees.shares(self.kernel.centre, masks), self._matches(masks)
        features = self.kernel.covariance(self.kernel.values(masks), self.probes)
        outputs = trees.mix(jnp.hstack([weights, features]), self.coefficients)
        return outputs, matches.any(1), self.real[matches.argmax(1)]

    def _score(self, item: tuple[PyTree, Array, Array]) -> Array:
        outputs, known, real = item
        outputs = jax.tree.map(
            lambda z, full: jnp.where(jnp.isfinite(full), z, full), outputs, self.full
        )
        return jnp.where(known, real, scored(self.metric, False, self.y_val, outputs))


def surrogate_game(game: BaseGame, key: Array | None = None, *, refine: int = 0) -> SurrogateGame:
    """The surrogate of a round's game. It runs no model, and any estimator takes it.

    Fitting it takes 2n + 2 real evaluations, and `refine` more that are chosen with `key`. It
    agrees with the game wherever that was evaluated. An estimate's `evaluations` then count the
    surrogate's, and its `stderr` does not cover the surrogate's error.
    """
    check_not_dwarfed(game)
    return fitted(game, key, refine)


def fitted(game: BaseGame, key: Array | None, refine: int) -> SurrogateGame:
    """`surrogate_game`, without its check of the sizes."""
    real = require_mixture(game, "the surrogate", "gram")
    gram, extra = real.inner_products(), None
    real = _within_memory(real, 2 * real.num_players + 2 + check_refine(refine))
    if refine:
        key = jax.random.key(0) if key is None else key
        masks, needed = _refinements(real.sizes, real.active, gram, key, refine)
        extra = masks, needed, real.observe(masks, needed)
    ends = real.observe_extremes()
    if not all(map(trees.is_float, jax.tree.leaves(ends.full[1]))):
        raise InputError(
            "the surrogate interpolates outputs, so they must be floats, such as logits"
        )
    parts = _fit(real.sizes, real.active, gram, ends, extra)
    return SurrogateGame(*parts, y_val=real.y_val, metric=real.metric, execution=real.execution)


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


def _within_memory(game: MixtureGame, models: int) -> MixtureGame:
    """The game in a form of which so many models' outputs can be held."""

    def held(game: MixtureGame) -> int:
        return _COPIES * models * 4 * trees.size(game.output_shapes)

    large = held(game) > min(_MOST_HELD, game.execution.budget)
    game = game.reduced(TOP_K) if large and game.reducible else game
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
    probes, full = kernel.changes(masks), ends.full[1]
    solo, others = (
        jax.tree.map(lambda z, full: jnp.where(jnp.isinf(full) & (z == full), 0, z), stack, full)
        for stack in (trees.keep_rows(active, ends.solo[1]), seen[1])
    )
    sound = trees.finite_rows(solo).all() & (trees.finite_rows(others) | ~used).all()

    distinct = used & ((probes.level > 0) | (abs(probes.step).sum(1) > _LEAST_STEP))

    def coefficients(corners: Array, outputs: Array) -> Array:
        corners, outputs = trees.widen(corners), trees.widen(outputs)
        changes = outputs - trees.along_rows(1 - probes.level, outputs) * outputs[0]
        linear = trees.mix(kernel.weights(probes), corners)
        weights = kernel.solve(probes, distinct, (changes - linear).reshape(len(used), -1))
        return jnp.concatenate([corners, weights.reshape(outputs.shape)])

    # Rows that were not evaluated become the empty coalition, whose real value comes first.
    alone = extreme_masks(active, True, False)[0]
    measured = jnp.concatenate([alone, masks & used[:, None]])
    real = jnp.concatenate([ends.empty[0][None], ends.solo[0], seen[0]])
    fitted = jax.tree.map(coefficients, solo, others)
    evaluations = 2 * active.sum() + 2 + (extra[1].sum() if extra else 0)
    return kernel, kernel.targets(probes), fitted, measured, real, full, sound, evaluations


@functools.partial(jax.jit, static_argnums=4)
def _refinements(
    sizes: Array, active: Array, gram: Array, key: Array, count: int
) -> tuple[Bool[Array, "count n"], Bool[Array, " count"]]:
    """The coalitions that would teach the fit most, and which are real: a small game has few."""
    kernel, masks, used = _extremes(sizes, active, gram)
    pool = estimates.kernel_coalitions(key, active, max(_POOL, 2 * count))
    free = pool.any(1) & (estimates.first_occurrences(pool) == jnp.arange(len(pool)))
    candidates = kernel.values(pool)
    chosen, real = kernel.most_informative(kernel.changes(masks), used, candidates, free, count)
    return pool[chosen], real


def _extremes(sizes: Array, active: Array, gram: Array) -> tuple[Kernel, Array, Array]:
    """The kernel; the full and leave-one-out coalitions; and which of them are not also Solo."""
    masks, needed = extreme_masks(active, False, True)
    kernel = Kernel.of(trees.shares(sizes, active), gram)
    return kernel, masks, needed & (masks.sum(1) > 1)


def _joined(first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), first, second)
