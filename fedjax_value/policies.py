"""What is done with values in training: who trains, and what their updates count for."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from fedjax_value.clients.gradient import fitted_weights
from fedjax_value.core import trees
from fedjax_value.core.checks import check_count, check_range
from fedjax_value.core.execution import AUTO, Execution
from fedjax_value.core.metrics import Loss, cross_entropy
from fedjax_value.core.model import Apply, Model
from fedjax_value.core.objective import as_validation
from fedjax_value.core.records import client_keys, pytree
from fedjax_value.core.round import Estimate, Round
from fedjax_value.games.round import RoundGame
from fedjax_value.training.fedavg import share_of
from fedjax_value.training.valuation import Ledger, Policy

__all__ = [
    "afedsv",
    "afedsv_plus",
    "duo_selection",
    "fedprox",
    "fedsv",
    "fitted",
    "ripple_weights",
    "s_fedavg",
]


def ripple_weights(*, mix: float = 0.5) -> Policy:
    """Ripple Shapley's Eq. 20: weight_i = λ·u_i + (1 − λ)·n_i/Σn, with λ = `mix`.

    u is the round's values, clipped at 0 and scaled to sum to 1 (our choice); it is the size
    shares if none is positive. `fv.first_order_values` is the client-level form of Ripple's own.
    """
    check_range("mix", mix, 0, 1)

    def weigh(state: None, round: Round, estimate: Estimate | None) -> Any:
        return None if estimate is None else blend(mix, round.sizes, estimate)

    return Policy(weigh=weigh, needs_values=True)


def fitted(
    apply: Model | Apply,
    validation: Any,
    *,
    loss: Loss = cross_entropy,
    execution: Execution = AUTO,
) -> Policy:
    """Aggregate each round with `fv.fitted_weights` (ours). It needs no valuation method."""
    validation = as_validation(validation)

    def weigh(state: None, round: Round, estimate: Estimate | None) -> Array:
        parts = round.params, round.sent, round.sizes, validation
        game = RoundGame(apply, *parts, metric=_unscored, execution=execution)
        return fitted_weights(game, loss=loss).values

    return Policy(weigh=weigh)


def fedsv(*, rate: float = 0.5) -> Policy:
    """FedSV as ShapleyFL runs it: w ← w + `rate`·Σ softmax(values)_i Δ_i.

    Its own values are `fv.complementary_shapley`'s. `fv.fedsv` is another thing: the estimator of
    Wang et al., which changes no weight.
    """
    check_range("rate", rate, 0)

    def weigh(state: None, round: Round, estimate: Estimate | None) -> Array:
        if estimate is None:
            return rate * trees.shares(1.0, round.included)
        return rate * jax.nn.softmax(estimate.values, where=estimate.valued)

    return Policy(weigh=weigh, relative=False, needs_values=True)


def fedprox(*, mu: float = 0.01) -> Policy:
    """FedProx (Li et al., 2020): clients add (μ/2)‖w − global model‖² to their loss."""
    check_range("mu", mu, 0)
    return Policy(proximal=mu)


@jax.jit
def blend(mix: Any, sizes: Array, estimate: Estimate) -> Float[Array, " m"]:
    """`mix` of the positive values' shares, and the rest of the sizes' shares."""
    by_size = trees.shares(sizes, ~estimate.excluded)
    by_value = trees.shares(estimate.values, estimate.valued & (estimate.values > 0))
    return mix * jnp.where(by_value.any(), by_value, by_size) + (1 - mix) * by_size


def _unscored(outputs: Any, y: Any) -> Array:
    """A metric for any kind of labels, where only the outputs are wanted."""
    return jnp.zeros(())


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Shortlist:
    """The state of `duo_selection`: the scores, and who is aggregated until the next scoring."""

    ledger: Ledger
    chosen: Bool[Array, " n"]


def duo_selection(*, share: float = 0.2, every: int = 5, beta: float = 0.9) -> Policy:
    """DuoShapley's user selection, driven by any method's values.

    From round 0, everybody trains and is scored once in `every` rounds. Only the top `share` by
    moving average are ever aggregated, and in the other rounds only they train and nobody is
    valued. A client that the last scoring excluded is not among them.
    """
    check_range("share", share, 0, 1, open_low=True)
    check_range("beta", beta, 0, 1)
    check_count("every", every)

    def init(clients: Any) -> Shortlist:
        return Shortlist(Ledger.start(clients, beta=beta), jnp.ones(len(clients), bool))

    def scores(state: Shortlist, number: Array) -> Array:
        return number % every == 0

    def update(state: Shortlist, round: Round, estimate: Estimate | None) -> Shortlist:
        if estimate is None:
            return state
        count, due = share_of(len(state.chosen), share), scores(state, round.index)
        return _rescored(state, estimate, round.cohort, count, due)

    return Policy(
        init,
        lambda state, number, key: state.chosen | scores(state, number),
        lambda state, round, estimate: jnp.where(state.chosen[round.cohort], round.sizes, 0),
        update,
        scores=scores,
        needs_values=True,
    )


def s_fedavg(*, participation: float, beta: float = 0.75, mix: float | None = None) -> Policy:
    """S-FedAvg (Nagalapatti and Narayanam, 2021). Its state is a `Ledger` of the relevances.

    Relevance starts at 1/n and is a moving average of the values, which in its paper come from 10
    permutations. The cohort is drawn from its softmax, without replacement.

    Args:
        participation: The share of the clients in each round.
        beta: The weight of the old relevance.
        mix: None takes the plain mean of the updates, as that paper does. A number is the λ of
            `ripple_weights`, which Ripple Shapley's text can be read as giving it.
    """
    check_range("participation", participation, 0, 1, open_low=True)
    check_range("beta", beta, 0, 1)
    check_range("mix", mix or 0, 0, 1)

    def select(ledger: Ledger, number: Array, key: Array) -> Array:
        return _drawn(ledger, key, share_of(len(ledger.average), participation))

    def weigh(ledger: Ledger, round: Round, estimate: Estimate | None) -> Array:
        if mix is None or estimate is None:
            return jnp.ones(len(round.cohort))
        return blend(mix, round.sizes, estimate)

    return Policy(
        lambda clients: Ledger.start(clients, beta=beta, average=1 / len(clients)),
        select,
        weigh,
        lambda ledger, round, found: ledger.record(found, round.cohort) if found else ledger,
        needs_values=True,
    )


@functools.partial(jax.jit, static_argnums=3)
def _rescored(old: Shortlist, found: Estimate, cohort: Array, count: int, due: Array) -> Shortlist:
    ledger = old.ledger.record(found, cohort)
    eligible = ledger.rounds > old.ledger.rounds
    new = Shortlist(ledger, eligible & _top(jnp.where(eligible, ledger.average, -jnp.inf), count))
    return jax.tree.map(functools.partial(jnp.where, due & eligible.any()), new, old)


@functools.partial(jax.jit, static_argnums=2)
def _drawn(ledger: Ledger, key: Array, count: int) -> Array:
    """The top of the logits plus Gumbel noise is a draw from their softmax without replacement."""
    noise = jax.vmap(jax.random.gumbel)(client_keys(key, ledger.roster.codes))
    return _top(ledger.average + noise, count)


def _top(scores: Array, count: int) -> Bool[Array, " n"]:
    return jnp.zeros(len(scores), bool).at[jax.lax.top_k(scores, count)[1]].set(True)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Standing:
    """The state of `afedsv` and `afedsv_plus`.

    Attributes:
        ledger: Its `average` holds the scores S.
        chances: Each client's chance of being in the round that `update` saw last. The weights
            divide by these, and not by the chances that the new scores give.
    """

    ledger: Ledger
    chances: Float[Array, " n"]


def afedsv(*, participation: float, beta: float = 0.7) -> Policy:
    """AFedSV: w ← w + Σ (ω_i/p_i) Δ_i, with each client included by its own chance p_i = m/n.

    Scores start at 0.5 and are a moving average of the round's values after min-max scaling; a tie
    leaves them. ω is their share over all n clients, and m is `participation` of n. Its own values
    are `fv.complementary_shapley`'s.
    """
    return _policy(_uniform, participation, beta)


def afedsv_plus(*, participation: float, beta: float = 0.7) -> Policy:
    """AFedSV+: `afedsv` with p_i = min(1, c·ω_i), where c makes the chances sum to m."""
    return _policy(_proportional, participation, beta)


def _policy(rule: Callable[[Array, int], Array], participation: float, beta: float) -> Policy:
    check_range("participation", participation, 0, 1, open_low=True)
    check_range("beta", beta, 0, 1)

    def chances(ledger: Ledger) -> Array:
        return rule(ledger.average, share_of(len(ledger.average), participation))

    def init(clients: Any) -> Standing:
        ledger = Ledger.start(clients, beta=beta, average=0.5)
        return Standing(ledger, chances(ledger))

    def select(state: Standing, number: Array, key: Array) -> Array:
        return _tosses(key, state.ledger.roster.codes) < chances(state.ledger)

    def update(state: Standing, round: Round, estimate: Estimate | None) -> Standing:
        old = state.ledger
        new = old if estimate is None else old.record(_min_max(estimate), round.cohort)
        return Standing(new, chances(old))

    def weigh(state: Standing, round: Round, estimate: Estimate | None) -> Array:
        return _weights(state, round.cohort)

    return Policy(init, select, weigh, update, relative=False, needs_values=True)


@jax.jit
def _uniform(scores: Array, count: Any) -> Array:
    return jnp.full_like(scores, count / len(scores))


@jax.jit
def _proportional(scores: Array, count: Any) -> Array:
    # Σ min(1, c·S) is the least over k of k + c·(the sum of all but the k largest).
    tails = jnp.cumsum(jnp.sort(scores))[::-1]
    factor = trees.ratio(count - jnp.arange(len(scores)), tails).max()
    return jnp.minimum(factor * scores, 1)


@jax.jit
def _tosses(key: Array, codes: Array) -> Array:
    return jax.vmap(jax.random.uniform)(client_keys(key, codes))


@jax.jit
def _min_max(estimate: Estimate) -> Estimate:
    low = estimate.values.min(where=estimate.valued, initial=jnp.inf)
    span = estimate.values.max(where=estimate.valued, initial=-jnp.inf) - low
    values = trees.ratio(estimate.values - low, span)
    return Estimate(values, jnp.zeros_like(values), ~(estimate.valued & (span > 0)), 0)


@jax.jit
def _weights(state: Standing, cohort: Array) -> Array:
    return trees.ratio(trees.shares(state.ledger.average), state.chances)[cohort]
