"""What a client computes for Ripple Shapley. Only the code here reads a client's samples.

Directions and eigenvectors are flat vectors over the trainable leaves. Results for single samples
come in an array of `capacity` rows, in the client's own order.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fedjax_value.core import trees
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.trees import PyTree, matmul
from fedjax_value.data.clients import Clients
from fedjax_value.sample_value.chain import many_steps
from fedjax_value.sample_value.lanczos import lanczos, top_pairs
from fedjax_value.training.local import Batch, LocalTraining, Progress, Task

SWEEP_STEPS, SWEEP_SAMPLES = 4, 50
_ROWS_AT_ONCE = 64


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class ClientSide:
    """The clients' samples, how they train, and the global model of the round in question."""

    local: LocalTraining
    clients: Clients
    params: PyTree
    capacity: int = dataclasses.field(metadata=STATIC)

    def curvature(
        self, task: Task, update: PyTree, samples: int, limit: Any = None
    ) -> Callable[[Array], Array]:
        """v ↦ H_k·v at `params + update`, on a fixed draw of `samples`, or a traced `limit`.

        The draw and the gradient are worked out once, however many products follow.
        """
        params, batch = trees.shift(self.params, update), self._draw(task, samples)
        if limit is not None:
            batch = dataclasses.replace(batch, mask=batch.mask & (batch.mask.cumsum() <= limit))

        def loss(trainable: PyTree) -> Array:
            return self.local.losses(trainable, params, batch)[0].sum()

        product = jax.linearize(jax.grad(loss), self._trainable(params))[1]
        return lambda vector: trees.ravel(product(self._tree(vector)))

    def sketch(self, task: Task, rank: int, steps: int, samples: int) -> tuple[Array, Array]:
        """The top eigenpairs of H_k at the global model: line 6 of the paper's Algorithm 1."""
        matvec = self.curvature(task, self._no_update(), samples)
        return top_pairs(matvec, trees.ravel(self._trainable(self.params)), rank, steps, task.key)

    def replay(self, directions: Float[Array, "c d"], task: Task) -> Float[Array, "capacity c"]:
        """Σ_steps (η/B) ∇ℓ(w_step, z)·direction for each sample, by training once more."""
        tangents = jax.vmap(self._tree)(directions)

        def earn(params: PyTree, batch: Batch) -> Array:
            return jax.vmap(self._slopes, (None, None, 0), 1)(params, batch, tangents)

        return self._accumulate(earn, task, (len(directions),))

    def at_end(
        self, directions: Float[Array, "c d"], item: tuple[Task, PyTree]
    ) -> Float[Array, "capacity c"]:
        """As `replay`, with every gradient taken near the final model, in one pass."""
        return self._final_terms(item[0], self._update(*item), directions, jnp.array(True))

    def drop(self, held_out: Any, exact: bool, task: Task) -> Float[Array, " capacity"]:
        """Eq. 5: what each sample's own part of each step takes off the validation loss.

        `held_out` is (x, y, weights). `exact` takes the difference of two losses, not its slope.
        """
        objective, (x, y, weights) = self.local.objective, held_out

        def loss(trainable: PyTree, params: PyTree) -> Array:
            losses = objective.losses(trainable, params, (x, y))
            return (weights * jnp.where(weights > 0, losses, 0)).sum()

        def earn(params: PyTree, batch: Batch) -> Array:
            trainable = self._trainable(params)
            if not exact:
                return self._slopes(params, batch, jax.grad(loss)(trainable, params))
            own = jax.jacrev(lambda p: self.local.losses(p, params, batch)[0])(trainable)
            steps = jax.tree.map(lambda gradient: -self.local.learning_rate * gradient, own)
            after = jax.lax.map(lambda step: loss(trees.shift(trainable, step), params), steps)
            return loss(trainable, params) - after

        return self._accumulate(earn, task, ())

    def push(self, item: tuple[Task, Array]) -> Float[Array, " d"]:
        """−Σ_steps (η/B) ∇ℓ(w_step, z) for one sample: its part of the client's update."""
        task, row = item

        def watch(total: Array, _: Array, progress: Progress, batch: Batch) -> Array:
            params, mine = progress[0], (batch.rows == row) & batch.mask
            gradient = jax.grad(lambda p: (self.local.losses(p, params, batch)[0] * mine).sum())

            def add() -> Array:
                change = trees.ravel(gradient(self._trainable(params)))
                return total - self.local.learning_rate * change

            return jax.lax.cond(mine.any(), add, lambda: total)

        zero = 0 * trees.ravel(self._trainable(self.params))
        return self.local.run(self.params, self.clients, task, watch=watch, notes=zero)[1]

    def sweep(
        self, directions: Float[Array, "2 d"], settle: Array, item: tuple[Task, PyTree]
    ) -> tuple[Float[Array, "capacity 2"], Float[Array, " d"]]:
        """One round of the `sweep` variant, given the round's gradient and the later ones' fold.

        Returns the samples' drop and ripple terms if `settle`, and (J_k − I) times the two
        directions' sum. An update of None is recomputed.
        """
        task, update = item[0], self._update(*item)
        rate, steps = self.local.learning_rate, self.local.steps(task.size)
        matvec = self.curvature(task, update, SWEEP_SAMPLES)
        values, rotation, basis = lanczos(
            matvec, directions[0] + directions[1], SWEEP_STEPS, task.key
        )
        before, during = many_steps(values, rate, steps)
        along = matmul(matmul(directions, basis.T), rotation.T)
        changes = matmul(
            matmul(jnp.vstack([during * along, before * along.sum(0)]), rotation), basis
        )
        return self._final_terms(task, update, directions + changes[:2], settle), changes[2]

    def _update(self, task: Task, kept: PyTree) -> PyTree:
        return self.local.update(self.params, self.clients, None, task) if kept is None else kept

    def _trainable(self, params: PyTree) -> PyTree:
        return self.local.model.trainable_part(params)

    def _tree(self, vector: Array) -> PyTree:
        return trees.unravel(self._trainable(self.params), vector)

    def _no_update(self) -> PyTree:
        return jax.tree.map(lambda _: None, self.params)

    def _draw(self, task: Task, samples: int) -> Batch:
        """Up to `samples` of the client's samples, without replacement."""
        wide = dataclasses.replace(self.local, batch_size=min(samples, self.capacity))
        return wide.batch(self.clients, task, jnp.zeros((), int), None)

    def _slopes(self, params: PyTree, batch: Batch, tangent: PyTree) -> Array:
        """(η/B) ∇ℓ(z)·tangent for a whole batch, from one jvp and no per-sample gradient."""

        def losses(trainable: PyTree) -> Array:
            return self.local.losses(trainable, params, batch)[0]

        return self.local.learning_rate * jax.jvp(losses, (self._trainable(params),), (tangent,))[1]

    def _accumulate(self, earn: Any, task: Task, shape: tuple[int, ...]) -> Array:
        """Replay the client's training, and add up `earn(params, batch)` by sample."""

        def watch(totals: Array, _: Array, progress: Progress, batch: Batch) -> Array:
            slots = jnp.where(batch.mask, batch.rows - task.start, self.capacity)
            return totals.at[slots].add(earn(progress[0], batch), mode="drop")

        totals = jnp.zeros((self.capacity, *shape))
        return self.local.run(self.params, self.clients, task, watch=watch, notes=totals)[1]

    def _final_terms(self, task: Task, update: PyTree, directions: Array, wanted: Array) -> Array:
        """(ηS/n) ∇ℓ(last model, z)·direction for each sample, a slice of them at a time."""
        steps, tangents = self.local.steps(task.size), jax.vmap(self._tree)(directions)
        # The last gradient is taken one step short of the final model, which matters if S is small.
        last = jax.tree.map(lambda leaf: (1 - 1 / jnp.maximum(steps, 1)) * leaf, update)
        params = trees.shift(self.params, last)
        width = min(_ROWS_AT_ONCE, self.capacity)

        def add(part: Array, totals: Array) -> Array:
            slots = part * width + jnp.arange(width)
            rows = task.start + jnp.minimum(slots, task.size - 1)
            data = trees.take((self.clients.x, self.clients.y), rows)

            def slopes(tangent: PyTree) -> Array:
                losses = functools.partial(self.local.objective.losses, params=params, data=data)
                return jax.jvp(losses, (self._trainable(params),), (tangent,))[1]

            slots = jnp.where(slots < task.size, slots, self.capacity)
            return totals.at[slots].set(jax.vmap(slopes, out_axes=1)(tangents), mode="drop")

        totals = jnp.zeros((self.capacity, trees.length(tangents)))
        slopes = jax.lax.fori_loop(0, wanted * -(-task.size // width), add, totals)
        return trees.ratio(self.local.learning_rate * steps * slopes, task.size)
