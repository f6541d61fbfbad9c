"""Whole runs of many coalitions, side by side in one mapped program."""

import dataclasses
import functools
import shutil
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Int

from fedjax_value.core import trees
from fedjax_value.core.batching import batched_map, power_of_two
from fedjax_value.core.records import STATIC, pytree
from fedjax_value.core.round import Round
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.data.scenarios import Corrupt
from fedjax_value.training.checkpoint import Checkpoint, Store, fingerprint
from fedjax_value.training.fedavg import FedAvg, State, Stream

# The most coalitions in a wave, unless there are more clients, and its share of the memory budget.
_WAVE, _WAVE_SHARE = 64, 1 / 8
# A call takes twice as many rounds as the last, until it lasts this many seconds.
_CALL_SECONDS = 0.25


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Runs:
    """One coalition's run, or a stack of them.

    Attributes:
        state: Its server, with None for the leaves that no round changes.
        members: Who belongs to it.
        cohort_size: How many of them train in a round.
        samples: The most samples that a round's aggregate has counted.
        dropped: The members that were left out of some round for an update that is not finite.
    """

    state: State
    members: Bool[Array, "*c n"]
    cohort_size: Int[Array, "*c"]
    samples: Array
    dropped: Bool[Array, "*c n"]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _Rule:
    """What the runs of a wave share. Their cohorts are padded to `width`."""

    fed: FedAvg
    base: PyTree
    clients: Clients
    corrupt: Corrupt | None
    width: int = dataclasses.field(metadata=STATIC)

    def round(self, run: Runs) -> Runs:
        """What `simulate` would do if only the run's members existed."""
        fed, moving = self.fed, run.state.params
        state = dataclasses.replace(run.state, params=trees.overlay(self.base, moving))
        cohort = fed.select_among(state, self.clients, run.members, run.cohort_size, self.width)
        round = fed.train_unchecked(state, self.clients, cohort, None)
        if self.corrupt:
            round = self.corrupt(round, state.round_key(Stream.CORRUPT))
        samples, dropped = _tallied(run.samples, run.dropped, round)
        state = fed.aggregate(state, round)
        state = dataclasses.replace(state, params=trees.part_like(moving, state.params))
        return Runs(state, run.members, run.cohort_size, samples, dropped)

    def rounds(self, count: Any, run: Runs) -> Runs:
        return jax.lax.fori_loop(0, count, lambda _, run: self.round(run), run)


def train_coalitions(
    fed: FedAvg,
    first: State,
    clients: Clients,
    masks: np.ndarray,
    *,
    rounds: int,
    corrupt: Corrupt | None = None,
    checkpoint: Checkpoint | None = None,
    on_progress: Callable[[np.ndarray, int], Any] = lambda masks, rounds: None,
) -> Iterator[tuple[np.ndarray, Runs]]:
    """Train each coalition from `first`, and yield the masks and the runs of one wave at a time.

    A wave holds coalitions of about one size, and its stack may end in padding. Its checkpoint is
    deleted when the next wave is asked for. `on_progress` is given a wave's further rounds.

    A `corrupt` that is a `jax.tree_util.Partial` is traced. Any other may be host code, so the
    coalitions then take turns. So they do if the clients are spread over processes, or if a wave is
    too small to occupy the workers; each round's clients are then what is mapped.
    """
    execution = fed.local.execution
    traceable = isinstance(corrupt, Partial | None) and not clients.spread
    workers = max(execution.num_workers, len(execution.devices()), 2)
    base = first.params
    first = dataclasses.replace(first, params=changing_part(fed, base, clients))
    for width, wave in _waves(fed, first, masks):
        rule, mapped = _Rule(fed, base, clients, corrupt, width), traceable and len(wave) >= workers
        # A CPU skips padding for free, and few lengths mean few programs.
        length = power_of_two(len(wave)) if mapped and execution.on_cpu else len(wave)
        members = np.pad(wave, ((0, length - len(wave)), (0, 0)))
        runs = _started(first, members, np.array([*map(fed.cohort_size, members.sum(1))]))
        # A client with no samples still costs something, since `corrupt` may speak for it.
        cost: Any = members @ (np.asarray(clients.sizes, np.float32) + fed.local.batch_size)

        store = checkpoint and Store(checkpoint.within(f"wave-{fingerprint((first.key, members))}"))
        done, stride = 0, 1
        if store:
            runs, done = store.load(runs)[0], store.checkpoint.step
            on_progress(wave, done)
        while done < rounds:
            began, count = time.perf_counter(), min(stride, rounds - done)
            if mapped:
                runs = batched_map(Partial(_Rule.rounds, rule, count), runs, execution, cost=cost)
            else:
                runs = _stack([_in_turn(rule, count, run) for run in _unstack(runs)])
            jax.block_until_ready(runs)
            done += count
            on_progress(wave, count)
            if store and done < rounds and store.due(last=False):
                store.save(done, runs, [])
            elif time.perf_counter() - began < _CALL_SECONDS:
                stride *= 2
        yield wave, runs
        if store:
            shutil.rmtree(store.path, ignore_errors=True)


def changing_part(fed: FedAvg, params: PyTree, clients: Clients) -> PyTree:
    """The leaves in which the models of two coalitions can differ."""
    return trees.floats(params, fed.local.moving_part(params, clients))


def _waves(fed: FedAvg, first: State, masks: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The coalitions, grouped by the width that their cohorts are padded to."""
    execution, count = fed.local.execution, masks.shape[1]
    # A CPU trains no empty slot, so it takes fewer and coarser widths, and compiles less.
    steps = 8 ** np.arange(7) if execution.on_cpu else 2 ** np.arange(19)
    cohorts = [fed.cohort_size(size) for size in masks.sum(1)]
    widths = np.minimum(steps[np.searchsorted(steps, cohorts)], fed.cohort_size(count))
    size = trees.num_bytes((first.params, first.server_state))
    fitting = int(execution.budget * _WAVE_SHARE // size)
    most = max(min(fitting, max(_WAVE, count)), 1)
    for width in np.unique(widths):
        group = masks[widths == width]
        for start in range(0, len(group), most):
            yield int(width), group[start : start + most]


def _in_turn(rule: _Rule, count: int, run: Runs) -> Runs:
    return functools.reduce(lambda run, _: rule.round(run), range(count), run)


@jax.jit
def _started(first: State, members: Array, cohort_sizes: Array) -> Runs:
    states = jax.vmap(lambda _: first)(members)
    return Runs(states, members, cohort_sizes, jnp.zeros(len(members)), jnp.zeros_like(members))


@jax.jit
def _tallied(samples: Array, dropped: Array, round: Round) -> tuple[Array, Array]:
    counted = jnp.where(round.included, round.sizes, 0).astype(samples.dtype).sum()
    broken = (round.sizes > 0) & ~round.included
    return jnp.maximum(samples, counted), dropped.at[round.cohort].max(broken)


@jax.jit
def _unstack(stack: PyTree) -> list[PyTree]:
    return [trees.take(stack, index) for index in range(trees.length(stack))]


_stack = jax.jit(trees.stack)
