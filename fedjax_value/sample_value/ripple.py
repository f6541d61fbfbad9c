"""Ripple Shapley (Zeng et al.), and two variants of ours: every sample's value from one run."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array

from fedjax_value.core.checks import InputError, check_choice, check_count
from fedjax_value.core.objective import as_validation
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.sample_value.accounts import SampleValues
from fedjax_value.sample_value.window import Ripple, RippleState
from fedjax_value.training.checkpoint import as_checkpoint, fingerprint
from fedjax_value.training.fedavg import FedAvg
from fedjax_value.training.history import Report
from fedjax_value.training.loop import simulate

__all__ = ["VARIANTS", "Ripple", "RippleState", "ripple", "ripple_shapley"]

VARIANTS = ("corrected", "sweep", "published")
_SETTINGS = ("variant", "depth", "rank", "subspace", "local", "exact_drop", "prices", "replay")


def ripple(
    fed: FedAvg,
    validation_set: Any,
    *,
    depth: int = 20,
    rank: int = 20,
    subspace: int = 50,
    variant: str = "corrected",
    validation: Literal["shared", "local"] = "shared",
    held_out: Clients | None = None,
    exact_drop: bool = False,
    prices: bool = False,
    track: Any = None,
    replay: bool | None = None,
) -> Ripple:
    """Ripple Shapley as pure functions, to follow a training loop of your own.

    A sample's value estimates how much the validation loss, summed over the rounds, would rise if
    its weight were 0. The clients must train by plain SGD, unweighted, and be averaged by size.

    Args:
        fed: From `fv.fedavg`.
        validation_set: `(x_val, y_val)`.
        depth: For how many rounds an effect is followed, its own included.
        rank: Eigenpairs in each sketch of the curvature.
        subspace: Directions in the shared basis.
        variant: "corrected" is best at finding bad labels. "sweep" is the cheapest and the
            nearest to retraining; it ignores `rank` and `subspace`. "published" is the paper's.
        validation: For "published": "local" takes the drop term on each client's own data.
        held_out: Those data, under the same ids. Without them, "local" weights the shared rows to
            each client's mix of labels.
        exact_drop: For "published": take Eq. 5's differences themselves, not their slopes.
        prices: Keep `state.prices` live, which holds `depth` rounds of updates. Not for "sweep".
        track: Positions of samples whose `trajectories` to keep. Not for "sweep".
        replay: For "corrected": train once more, to take each sample's gradient at its own steps.
            False takes it near the client's final model, in about half the time. None replays
            only for `track`, for `prices`, which the values then add up to, and for a model with
            a training mode, such as dropout.
    """
    if fed.local.optimizer is not None or fed.local.proximal is not None:
        raise InputError(
            "Ripple Shapley's formulas assume plain SGD: leave optimizer and proximal at None and "
            "set learning_rate, or use fv.exact_influence, which takes any optimiser"
        )
    check_choice("variant", variant, VARIANTS)
    check_choice("validation", validation, ("shared", "local"))
    if variant != "published" and (validation == "local" or exact_drop):
        raise InputError('validation="local" and exact_drop are for variant="published"')
    if held_out is not None and validation != "local":
        raise InputError('held_out is for validation="local"')
    if variant == "sweep" and (prices or track is not None):
        raise InputError('variant="sweep" gives no prices or trajectories: use "corrected"')
    needed = variant == "published" or track is not None
    if replay is None:
        better = prices or fed.local.model.train_apply is not None
        replay = needed or (better and variant == "corrected")
    if (variant == "sweep") if replay else needed:
        raise InputError('"sweep" never replays, and "published" and track= always do')
    return Ripple(
        fed,
        as_validation(validation_set),
        held_out,
        None if track is None else jnp.asarray(track, int).ravel(),
        variant,
        check_count("depth", depth),
        check_count("rank", rank),
        check_count("subspace", subspace),
        validation == "local",
        exact_drop,
        prices,
        replay,
    )


def ripple_shapley(
    fed: FedAvg,
    params: PyTree,
    clients: Clients,
    validation_set: Any,
    key: Array,
    *,
    rounds: int = 20,
    depth: int = 20,
    rank: int = 20,
    subspace: int = 50,
    variant: str = "corrected",
    on_round: Callable[[Report], Any] | None = None,
    checkpoint: Any = None,
    **options: Any,
) -> SampleValues:
    """Train as `fv.simulate` does, and value every sample. `fv.ripple` describes the options."""
    depth = min(check_count("depth", depth), check_count("rounds", rounds))
    method = ripple(
        fed, validation_set, depth=depth, rank=rank, subspace=subspace, variant=variant, **options
    )
    method = dataclasses.replace(method, in_place=True)  # No earlier state is read again.
    follower: Any = types.SimpleNamespace(
        kept=method.init(fed.init(params, key), clients, rounds=rounds)
    )

    def follow(report: Report) -> Any:
        follower.kept = method.step(follower.kept, clients, report.round, report.state)
        return on_round(report) if on_round else None

    if checkpoint is not None:
        settings = {name: getattr(method, name) for name in _SETTINGS}
        data = fingerprint((method.data, method.held_out, method.track))
        checkpoint = as_checkpoint(checkpoint).including(
            follower, rounds=rounds, validation=data, **settings
        )
    run = simulate(fed, params, clients, key, rounds=rounds, on_round=follow, checkpoint=checkpoint)
    return dataclasses.replace(method.finalize(follower.kept, clients), history=run.history)
