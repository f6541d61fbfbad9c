"""The first formulas of `corrected` and `sweep`, by which a checkpoint of theirs is finished.

A run's samples are then all valued alike. No new run uses these, as they are further from
retraining: `corrected` sketched the largest eigenpairs, and damped a sample by the cohort's
curvature in place of its own client's; `sweep` took 4 Lanczos steps.
"""

import dataclasses
import functools
import json
from pathlib import Path

import jax
from jax.tree_util import Partial
from jaxtyping import Array

from fedjax_value.core import wide
from fedjax_value.core.round import Round
from fedjax_value.core.trees import matmul
from fedjax_value.data.clients import Clients
from fedjax_value.sample_value import corrected, low_rank, window
from fedjax_value.sample_value.accounts import Past, SampleValues, when
from fedjax_value.sample_value.client import ClientSide
from fedjax_value.sample_value.lanczos import top_factors
from fedjax_value.sample_value.low_rank import Curvature
from fedjax_value.sample_value.window import Options, RippleState
from fedjax_value.training.checkpoint import Checkpoint
from fedjax_value.training.fedavg import State

init = corrected.init


def wrote(checkpoint: Checkpoint) -> bool:
    """Whether the folder holds such a run. An unreadable one is left for the store to name."""
    record = Path(checkpoint.path, str(checkpoint.step), "record", "metadata")
    try:
        return bool(json.loads(record.read_bytes())["config"].get("superseded", True))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def step(
    options: Options, state: RippleState, clients: Clients, round: Round, server: State
) -> RippleState:
    """As `corrected.step`."""
    state, past = window.admit(options, state, clients, round, server)
    side = options.side(state, clients, past)
    sketch = _sketch(side, past, options.rank, corrected.widest_draw(past))
    state = low_rank.absorbed(options, state, side, sketch, corrected.priced)
    return when(state.window[0].live, functools.partial(_settle, options, clients), state)


def finalize(options: Options, state: RippleState, clients: Clients) -> SampleValues:
    """As `corrected.finalize`."""
    return low_rank.wound_down(state, clients, functools.partial(_settle, options, clients))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sketch(side: ClientSide, past: Past, rank: int, samples: int) -> low_rank.Sketch:
    matvec, steps = corrected.pooled_hessian(side, past, samples), low_rank.lanczos_steps(rank)
    key = jax.random.fold_in(jax.random.key(0), past.index)
    values, rotation, basis = top_factors(matvec, past.gradient, rank, steps, key)
    return values, basis, rotation, corrected.effects(side, past, values)


def _settle(options: Options, clients: Clients, state: RippleState) -> RippleState:
    past, gradients = state.window[0], tuple(round.gradient for round in state.window)
    side, whole = options.side(state, clients, past), corrected.folded(state.curvature, gradients)
    earn, items = ClientSide.at_end, (past.tasks, past.sent)
    if options.replay:
        earn, items = ClientSide.replay, past.tasks
    earnings = options.each(Partial(earn, side, _damped(state.curvature, whole)), items, past)
    state = dataclasses.replace(state, accounts=state.accounts.credit(past, earnings))
    return low_rank.tracked(options, state, side, _by_depth)


@jax.jit
def _damped(curvature: Curvature, vectors: Array) -> Array:
    basis = [curvature.subspace.basis]
    inside = wide.products([vectors], basis)
    return vectors + wide.combined(matmul(inside, curvature.damping[0]), basis)


def _by_depth(curvature: Curvature, gradients: tuple[Array, ...], pushes: Array) -> Array:
    return corrected.by_depth(curvature, gradients, _damped(curvature, pushes))
