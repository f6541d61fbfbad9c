"""Ripple Shapley (Zeng et al.), and two variants of ours: every sample's value from one run."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fedjax_value import migrations
from fedjax_value.core import trees
from fedjax_value.core.checks import (
    InputError,
    check_choice,
    check_count,
    is_concrete,
)
from fedjax_value.core.objective import as_validation
from fedjax_value.core.records import pytree
from fedjax_value.core.round import Round
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.samples import corrected, published, sweep
from fedjax_value.samples.accounts import SampleValues, check_plain_server
from fedjax_value.samples.window import Options, RippleState
from fedjax_value.training.checkpoint import as_checkpoint, fingerprint
from fedjax_value.training.fedavg import FedAvg, State
from fedjax_value.training.history import Report
from fedjax_value.training.loop import simulate
from fedjax_value.training.methods import declare
from fedjax_value.training.valuation import Valuation

VARIANTS = {"corrected": corrected, "sweep": sweep, "published": published}
_SETTINGS = ("variant", "depth", "rank", "subspace", "local", "exact_drop", "prices", "replay")
_NOT_TAKEN = {
    **dict.fromkeys(
        ["local", "exact_drop"], 'validation="local" and exact_drop are for variant="published"'
    ),
    **dict.fromkeys(
        ["prices", "track"], 'variant="sweep" gives no prices or trajectories: use "corrected"'
    ),
}


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Ripple(Options):
    """What `fv.ripple` returns: pure `init`, `step` and `finalize` functions."""

    def init(
        self, server: State, clients: Clients, *, cohort_size: int | None = None, rounds: int = 0
    ) -> RippleState:
        """The state before training.

        Args:
            server: From `fed.init`.
            clients: The federation.
            cohort_size: The largest cohort to come. None is what `fed` draws.
            rounds: For how many rounds to keep `by_round`.
        """
        self.fed.local.objective.check(server.params, self.data)
        width = cohort_size or self.fed.cohort_size(len(clients))
        return VARIANTS[self.variant].init(self, server, clients, width, rounds)

    def step(
        self, state: RippleState, clients: Clients, round: Round, server: State
    ) -> RippleState:
        """Take in one round of FedAvg: `server, round = fed.step(server, clients)`."""
        if not self.in_place:
            self._check_mean(state.server, round, server)
        return VARIANTS[self.variant].step(self, state, clients, round, server)

    def finalize(self, state: RippleState, clients: Clients) -> SampleValues:
        """The values if training stopped now. The state is not changed, so training can go on.

        If training has diverged they are NaN, and outside `jit` there is a warning.
        """
        found = VARIANTS[self.variant].finalize(self, state, clients)
        return state.stability.judged(found, state.server.round) if state.stability else found

    def _check_mean(self, before: State, round: Round, after: State) -> None:
        """Refuse a round that was aggregated in another way. Under `jit` that cannot be seen."""
        if not all(map(is_concrete, jax.tree.leaves((before, round.sizes, after)))):
            return
        models = before.params, after.params, self.fed.aggregate(before, round).params
        old, new, own = (trees.ravel(self.fed.local.model.trainable_part(p)) for p in models)
        miss, step, size = map(jnp.linalg.norm, (new - own, new - old, old))
        if miss > 0.01 * step + 1e-6 * size:
            raise InputError(
                "this round's model is not the one that fed.step gives: Ripple Shapley needs "
                "every round in turn, with the clients averaged by size"
            )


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
    its weight were 0. The clients must train unweighted, and be averaged by size. Only "sweep"
    takes an `optimizer`, a `server_optimizer` or `proximal`.

    Args:
        fed: From `fv.fedavg`.
        validation_set: `(x_val, y_val)`.
        depth: For how many rounds an effect is followed, its own included.
        rank: Pairs in each sketch of the curvature. Past 10, "corrected" takes at most a fifth
            of `subspace`.
        subspace: Directions in the shared basis.
        variant: "sweep" is the smallest and the nearest to retraining; it ignores `rank` and
            `subspace`. "corrected" also gives prices and trajectories. "published" is the paper's.
        validation: For "published": "local" takes the drop term on each client's own data.
        held_out: Those data, under the same ids. Without them, "local" weights the shared rows to
            each client's mix of labels.
        exact_drop: For "published": take Eq. 5's differences themselves, not their slopes.
        prices: Keep `state.prices` live, which holds `depth` rounds of updates. Not for "sweep".
        track: Positions of samples whose `trajectories` to keep. Not for "sweep".
        replay: For "corrected": train once more, to take each sample's gradient at its own steps.
            False takes it near the client's final model, which is faster. None replays
            only for `track`, for `prices`, which the values then add up to, and for a model with
            a training mode, such as dropout.
    """
    check_choice("variant", variant, VARIANTS)
    if variant != "sweep":
        if fed.local.optimizer is not None or fed.local.proximal is not None:
            raise InputError(
                f'variant="{variant}" assumes plain SGD: leave optimizer and proximal at None and '
                'set learning_rate, or use variant="sweep" or fv.exact_influence'
            )
        check_plain_server(fed, f'variant="{variant}"')
    check_choice("validation", validation, ("shared", "local"))
    if held_out is not None and validation != "local":
        raise InputError('held_out is for validation="local"')
    counts = {"depth": depth, "rank": rank, "subspace": subspace}
    flags = {"local": validation == "local", "exact_drop": exact_drop, "prices": prices}
    given = {name for name, on in (flags | {"track": track is not None}).items() if on}
    for name in sorted(given - VARIANTS[variant].TAKES):
        raise InputError(_NOT_TAKEN[name])
    track = None if track is None else jnp.asarray(track, int).ravel()
    settings: Any = {name: check_count(name, count) for name, count in counts.items()} | flags
    method = Ripple(fed, as_validation(validation_set), held_out, track, variant, **settings)
    if replay not in (None, *(choices := VARIANTS[variant].replays(method))):
        raise InputError('"sweep" never replays, and "published" and track= always do')
    return dataclasses.replace(method, replay=choices[0] if replay is None else replay)


@declare(
    "ripple",
    about="A sample's value estimates how much the validation loss, added up over the rounds, "
    "would have risen without that sample. A client's total is the sum over its samples.",
    question="sample",
    shapley_scale=False,
    unit="loss",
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
    """Train as `fv.simulate` does, and value every sample. `fv.ripple` describes the options.

    >>> import jax, numpy as np, fedjax_value as fv
    >>> x, y = np.tile(np.eye(2), (3, 1)), np.array([0, 1, 0, 1, 1, 1])  # Row 4's label is wrong.
    >>> clients = fv.Clients.from_arrays([(x[:3], y[:3]), (x[3:], y[3:])])
    >>> problem = fv.fedavg(lambda w, x: x @ w), np.zeros((2, 2)), clients, (x[:2], y[:2])
    >>> found = fv.ripple_shapley(*problem, jax.random.key(0), rounds=2, variant="sweep")
    >>> np.sign(found.values).tolist()
    [1.0, 1.0, 1.0, 1.0, -1.0, 1.0]
    """
    depth = min(check_count("depth", depth), check_count("rounds", rounds))
    method = ripple(
        fed, validation_set, depth=depth, rank=rank, subspace=subspace, variant=variant, **options
    )
    # No earlier state is read again, so each step may use up the one before.
    method = dataclasses.replace(method, in_place=True)

    def init(params: PyTree, _: Any) -> RippleState:
        return method.init(fed.init(params, key), clients, rounds=rounds)

    def update(state: RippleState, round: Round, _: Array) -> tuple[RippleState, None]:
        return method.step(state, clients, round, fed.aggregate(state.server, round)), None

    value = Valuation(init, update, lambda state: method.finalize(state, clients), follows=True)
    if checkpoint is not None:
        settings = {name: getattr(method, name) for name in _SETTINGS}
        data = fingerprint((method.data, method.held_out, method.track))
        checkpoint = as_checkpoint(checkpoint).including(rounds=rounds, validation=data, **settings)
        start = fed, fed.init(params, key), clients
        checkpoint, on_round = migrations.ripple_checkpoint(
            checkpoint, start, value, method.data, on_round
        )
    hooks = {"value": value, "on_round": on_round, "checkpoint": checkpoint}
    run = simulate(fed, params, clients, key, rounds=rounds, **hooks)
    return dataclasses.replace(run.result, history=run.history)
