"""Exact influence: the derivative of the validation loss in every sample's weight.

After SGD-influence (Hara et al., 2019) and MAGIC (Ilyas and Engstrom, 2025). One reverse sweep
goes back through the rounds, each replayed from its saved global model.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from fedjax_value.core import trees
from fedjax_value.core.batching import batched_map
from fedjax_value.core.checks import InputError, check_choice, check_count
from fedjax_value.core.model import Model
from fedjax_value.core.objective import Objective, as_validation
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.sample_value.accounts import Accounts, Past, SampleValues
from fedjax_value.training.checkpoint import Store, as_checkpoint, fingerprint
from fedjax_value.training.fedavg import FedAvg, State
from fedjax_value.training.history import Report
from fedjax_value.training.local import LocalTraining, Progress, Task
from fedjax_value.training.loop import simulate

# A client's local models are stored up to this size. Past it, they are recomputed in stretches.
# On a CPU, recomputing is faster than a tape that leaves the cache.
_TAPE_BYTES, _CPU_TAPE_BYTES = 2**28, 2**22


def exact_influence(
    fed: FedAvg,
    params: PyTree,
    clients: Clients,
    validation_set: Any,
    key: Array,
    *,
    rounds: int = 20,
    target: str = "final",
    on_round: Callable[[Report], Any] | None = None,
    checkpoint: Any = None,
) -> SampleValues:
    """−∂target/∂weight for every sample, through the whole run and any Optax optimiser.

    It is a derivative, not a Shapley value: the first-order rise in the target if the sample were
    removed. It keeps one model for each round.

    Args:
        fed: From `fv.fedavg`. Adam and its kin need `eps_root > 0`.
        params: The first global model.
        clients: The federation.
        validation_set: `(x_val, y_val)`.
        key: As in `fv.simulate`, which trains the same model from it.
        rounds: How many rounds to run.
        target: "final" is the validation loss after the last round. "trajectory" is its sum over
            the rounds, which Ripple Shapley approximates.
        on_round: Called with a `Report` after each round of the forward pass.
        checkpoint: As in `fv.simulate`. Both passes are saved, each in a subfolder.
    """
    check_choice("target", target, ("final", "trajectory"))
    local, params, data = fed.local, trees.as_arrays(params), as_validation(validation_set)
    # Statistics reach the loss too, so every float leaf counts as trainable here.
    objective = Objective(Model(local.model.apply), local.loss, local.execution)
    objective.check(params, data)
    local.execution.require(
        check_count("rounds", rounds) * trees.num_bytes(params),
        f"the models of {rounds} rounds",
        "run fewer rounds, or use fv.ripple_shapley",
    )

    moving = jax.tree.structure(trees.floats(params, params))

    def keep(report: Report) -> Any:
        if on_round:
            on_round(report)
        round = report.round
        return jax.tree.leaves(trees.floats(params, round.params)), round.shares

    forward = store = None
    if checkpoint is not None:
        forward = as_checkpoint(checkpoint).within("forward")
        settings = {"rounds": rounds, "target": target, "validation": fingerprint(data)}
        store = Store(as_checkpoint(checkpoint).within("reverse").including(**settings))
        forward = dataclasses.replace(forward, at_end=True).including(**settings)
    run = simulate(fed, params, clients, key, rounds=rounds, on_round=keep, checkpoint=forward)
    accounts, adjoint = Accounts.start(clients, 1, rounds), objective.gradient(run.params, data)
    reverse, done = _Reverse.of(local, clients, params, accounts.capacity), 0
    if store:
        done, ((accounts, adjoint), _) = store.checkpoint.step, store.load((accounts, adjoint))
    for number in reversed(range(rounds - done)):
        cohort, (leaves, shares) = run.history[number].cohort, run.history[number].notes
        start = State(trees.overlay(params, moving.unflatten(leaves)), key, jnp.int32(number))
        tasks = fed.tasks(start, clients, cohort)
        past = Past(start.params, start.round, jnp.asarray(cohort), tasks, shares, None, None)
        work = Partial(_Reverse.client, reverse, past.params, adjoint)
        earnings, changes = batched_map(work, past.tasks, local.execution, cost=past.cost)
        accounts = accounts.credit(past, earnings)
        direct = objective.gradient(past.params, data) if target == "trajectory" else None
        adjoint = _before(adjoint, past.shares, changes, direct)
        if store and store.due(last=number == 0):
            store.save(rounds - number, (accounts, adjoint), [])

    found = accounts.values(clients, run.params)
    if not np.isfinite(found.values).all():
        raise InputError(
            "the derivative of training is not finite. Adam, RMSProp and their kin take a square "
            "root at 0: pass eps_root > 0, as in optax.adam(1e-3, eps_root=1e-8). Otherwise "
            "training is unstable: lower the learning rate"
        )
    return found


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _Reverse:
    """Reverse-mode differentiation of a client's training, whose number of steps is traced.

    JAX cannot reverse such a loop by itself, and a static length would pad every client to the
    largest. The steps are cut into `stretches` of `length`, each recorded and then reversed.
    """

    local: LocalTraining
    clients: Clients
    capacity: int = dataclasses.field(metadata=STATIC)
    length: int = dataclasses.field(metadata=STATIC)
    stretches: int = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(
        cls, local: LocalTraining, clients: Clients, params: PyTree, capacity: int
    ) -> "_Reverse":
        steps = local.steps(int(np.diff(np.asarray(clients.offsets)).max()))
        size = trees.num_bytes(jax.eval_shape(local.start, params))
        most = _CPU_TAPE_BYTES if local.execution.on_cpu else _TAPE_BYTES
        room = min(most, local.execution.budget // 32) // size
        length = min(steps, max(room, math.isqrt(steps)))
        return cls(local, clients, capacity, length, -(-steps // length))

    def client(
        self, params: PyTree, adjoint: PyTree, task: Task
    ) -> tuple[Float[Array, "capacity 1"], PyTree]:
        """Pull `adjoint` back from the local model: to −weights, and to the global model."""
        steps, first = self.local.steps(task.size), self.local.start(params)
        count = -(-steps // self.length)

        def advance(step: Array, progress: Progress) -> Progress:
            return self.local.step(progress, self.local.batch(self.clients, task, step, None))

        def leap(stretch: Array, progress: Progress) -> Progress:
            start = stretch * self.length
            return jax.lax.fori_loop(start, start + self.length, advance, progress)

        marks = _record(leap, first, count, self.stretches) if self.stretches > 1 else None

        def undo_stretch(done: Array, carry: Any) -> Any:
            stretch = count - 1 - done
            start, origin = (
                stretch * self.length,
                first if marks is None else trees.take(marks, stretch),
            )
            length = jnp.minimum(steps - start, self.length)
            tape = _record(lambda i, p: advance(start + i, p), origin, length, self.length)

            def undo(done: Array, carry: Any) -> Any:
                place = length - 1 - done
                return self._undo(task, start + place, trees.take(tape, place), *carry)

            return jax.lax.fori_loop(0, length, undo, carry)

        model, *rest = trees.floats(first, first)
        seed = trees.cast_like(model, adjoint), *jax.tree.map(jnp.zeros_like, rest)
        earnings, seed = jax.lax.fori_loop(0, count, undo_stretch, (jnp.zeros(self.capacity), seed))

        def start(model: PyTree) -> PyTree:  # The optimiser, or FedProx, may copy the model.
            return trees.floats(first, self.local.start(trees.overlay(params, model)))

        return earnings[:, None], jax.vjp(start, model)[1](seed)[0]

    def _undo(
        self, task: Task, step: Array, progress: Progress, earnings: Array, seed: PyTree
    ) -> tuple[Array, PyTree]:
        batch = self.local.batch(self.clients, task, step, None)

        def take_step(part: PyTree, weights: Array) -> PyTree:
            weighted = dataclasses.replace(batch, weights=weights)
            return trees.floats(progress, self.local.step(trees.overlay(progress, part), weighted))

        seed, slopes = jax.vjp(take_step, trees.floats(progress, progress), batch.weights)[1](seed)
        slots = jnp.where(batch.mask, batch.rows - task.start, self.capacity)
        return earnings.at[slots].add(-slopes, mode="drop"), seed


def _record(move: Callable, start: PyTree, count: Array, room: int) -> PyTree:
    """`start` and the next `count − 1` results of `move(i, state)`, in a stack of `room`."""

    def extend(i: Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        tape, state = carry
        state = move(i - 1, state)
        return _put(tape, i, state), state

    tape = jax.tree.map(lambda leaf: jax.lax.empty((room, *leaf.shape), leaf.dtype), start)
    return jax.lax.fori_loop(1, count, extend, (_put(tape, 0, start), start))[0]


def _put(tape: PyTree, place: Any, state: PyTree) -> PyTree:
    return jax.tree.map(
        lambda t, s: jax.lax.dynamic_update_index_in_dim(t, s, place, 0), tape, state
    )


@jax.jit
def _before(adjoint: PyTree, shares: Array, changes: PyTree, direct: PyTree) -> PyTree:
    """The adjoint one round earlier. A round in which nobody counted passes it through."""
    unmoved = jax.tree.map(lambda leaf: jnp.where(shares.any(), 0, leaf), adjoint)
    parts = [trees.mix(shares, changes), unmoved] + ([] if direct is None else [direct])
    return jax.tree.map(lambda *leaves: sum(leaves), *parts)
