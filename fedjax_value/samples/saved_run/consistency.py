"""Does FedAvg, trained as described, lead from each checkpoint to the next? If not, refuse.

Saved client models must average to the next checkpoint. Besides, a few rounds are trained again
with other shuffles, and the saved step should look like one more of those. A server's momentum,
rate, clipping or weights move it within the span of the clients' updates and the step before,
whereas augmentation, added noise and rounding mostly lie outside. So that span is what is tested,
against the spread over the shuffles.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedjax_value.core.checks import InputError
from fedjax_value.models.learner import Flat
from fedjax_value.samples.saved_run.client import Visit
from fedjax_value.samples.saved_run.models import client_label
from fedjax_value.samples.saved_run.server import Server, distance, plus

# Deviations, in lengths of a step. Nothing is measured more finely than the first. One under the
# second is let through, and one under the third counts only if it is most of all that deviates.
_NEGLIGIBLE, _SMALL, _LARGE = 0.005, 0.1, 0.35
# The most parameters that are compared.
_MOST_COMPARED = 2**16

_MEAN_ONLY = (
    "value_samples needs a server that takes the mean by size. For a server optimiser, train with "
    'fv.exact_influence or fv.ripple_shapley(variant="sweep")'
)


class _Residual(NamedTuple):
    """A round's saved step in row 0, and its repeats below, less the repeats' mean. In steps.

    Attributes:
        along: By cause, their components in its direction.
        inside: Their squared lengths within the span.
        whole: Their squared lengths.
        reweighed: How far it moves the step if a small part of the weights is evened out.
    """

    along: dict[str, np.ndarray]
    inside: np.ndarray
    whole: np.ndarray
    reweighed: float


def with_batch_norm(server: Server) -> Server:
    """Running statistics that never change were frozen, or else the server never averaged them.

    In the second case the clients normalised by the batch. The checkpoints' steps tell which.
    """
    if not (means := server.run.constant_statistics()):
        return server
    trained = {
        k: a for k, a in means.items() if k.replace("running_mean", "weight") in server.run.trained
    }
    choices = {len(choice): choice for choice in ({}, trained, means)}.values()
    runs = [dataclasses.replace(server.run, unaveraged=choice) for choice in choices]
    return min((dataclasses.replace(server, run=run) for run in runs), key=_miss)


def check_client_models(server: Server) -> list[str]:
    """Refuse those that do not average to the next checkpoint. Gives warnings of the others."""
    left_out = []
    for number in (number for number, models in enumerate(server.client_models) if models):
        shares, saved, broken = server.members(number)
        why = "is not finite, so that client is left out of the round"
        left_out += [f"{client_label(number, name)} {why}" for name in broken]
        if not shares or not saved.keys() >= shares.keys():
            continue
        before, after, mean = server.run.at(number)[0], server.run.at(number + 1)[0], {}
        for name, share in shares.items():
            mean = plus(mean, share, saved[name])
        rounding = max(map(_rounding, [after, *(saved[name] for name in shares)]))
        if distance(after, mean) > 0.02 * distance(before, after) + 2 * rounding:
            raise InputError(
                f"the saved client models do not average to {server.run.labels[number + 1]}: one "
                "is missing or is of another round, or the server has momentum or another "
                f"optimiser, clips, or weighs otherwise. {_MEAN_ONLY}"
            )
    return left_out


def check_steps(server: Server, misses: np.ndarray) -> Server:
    """Refuse a run whose steps are not those of its description. `misses` are the sweep's.

    A cheap and lenient test clears most runs, and only the others pay for the full one. That is
    tried with dropout too, and with the clients' other usual ways of batching.

    Returns:
        `server`, or one with the batching that the checkpoints show.
    """
    if not misses[:2].all() and len(misses) > 1:
        _check_growth(server)
    if misses.max() < 4 * _NEGLIGIBLE:
        return server
    rounds = min(-(-np.count_nonzero(misses) // 5), 4)
    if not _deviation(server, misses, int(rounds), 2, 1.5) or not (
        cause := _deviation(server, misses)
    ):
        return server
    is_torch = hasattr(server.run.learner, "network")
    if is_torch and not _deviation(server, misses, dropout=True):
        return server
    ways = [{"in_order": a, "drop_last": b} for a in (False, True) for b in (False, True)]
    others = [dataclasses.replace(server, batching=way) for way in ways]
    far = np.array([*map(_miss, others)])
    for place in (p for p in far.argsort(kind="stable") if p and far[p] < 1.5 * far.min()):
        # It must fit closely: fewer batches also resemble a server that shortens the steps.
        if not all(
            _deviation(others[place], misses, dropout=on, strictness=4) for on in {False, is_torch}
        ):
            return others[place]
    raise InputError(cause)


def _check_growth(server: Server) -> None:
    """With clients absent, momentum still shows: the second step adds part of the first.

    The validation set takes their place, to tell how much of that is the model's own doing.
    """
    visits = [server.visit(number) for number in (0, 1)]
    steps = [_steps_from(visit.before) for visit in visits]
    first, second = (step(server.run.at(n + 1)[0]) for n, step in enumerate(steps))
    length = distance(visits[0].before, visits[1].before)
    if second @ first <= first @ first or _rounding(visits[1].before) > _SMALL * length:
        return
    ratios = []
    for repeat in range(4):
        one, two = (
            _mean_step(server, visit, step, repeat)
            for visit, step in zip(visits, steps, strict=True)
        )
        ratios.append(two @ one / (one @ one + 1e-30))
    if second @ first / (first @ first) > np.mean(ratios) + 2 * _SMALL + 3 * np.std(ratios):
        raise InputError(
            f"the second step repeats part of the first, as under server momentum. {_MEAN_ONLY}"
        )


def _mean_step(server: Server, visit: Visit, step: Callable, repeat: int) -> np.ndarray:
    ends = server.retrained(visit, server.members(visit.round)[0], repeat)
    return np.asarray(sum((share * step(end) for share, end in ends), step(visit.before)))


def _miss(server: Server) -> float:
    """How far from the next checkpoint training ends, summed over a few rounds."""
    total = 0.0
    for number in _spread(range(server.run.rounds), 4):
        after, mean = server.run.at(number + 1)[0], None
        for share, end in server.retrained(server.visit(number), server.members(number)[0], 0):
            mean = plus(mean, share, end)
        total += distance(after, mean or after)
    return total if math.isfinite(total) else math.inf


def _deviation(
    server: Server,
    misses: np.ndarray,
    rounds: int = 8,
    repeats: int = 8,
    sigmas: float = 5,
    dropout: bool = False,
    strictness: float = 1,
) -> str:
    """What is amiss in so many rounds, or in the one of the largest miss; empty if nothing is.

    Deviations count `strictness` times as much.
    """
    known, worst = np.flatnonzero(misses).tolist(), int(misses.argmax())
    residual = functools.cache(
        lambda number: _residual(server, number, repeats, dropout, strictness)
    )
    # The first round has no momentum, and in the last ones the steps are mostly noise.
    numbers = known if len(known) <= rounds else _spread(known[1:], rounds + 1)[:rounds]
    if cause := _cause([*map(residual, numbers)], sigmas):
        return (
            f"the checkpoints do not follow from training as described: {cause}. {_MEAN_ONLY}. "
            "Otherwise check the learning rate, the batch size, the epochs, the optimiser, the "
            "loss, the model's dropout and the cohorts, and that every round was saved"
        )
    if misses[worst] > _LARGE and _stands_out([residual(worst)], 1.5 * sigmas, _LARGE):
        return (
            f"{server.run.labels[worst + 1]} cannot have followed from the checkpoint before in "
            "one round: one is missing, out of order or from another run; that round had another "
            "cohort or rate; or the server clips or has an optimiser"
        )
    return ""


def _cause(residuals: Sequence[_Residual], sigmas: float) -> str:
    """What the rounds deviate by, in words; empty if shuffles and small things explain them."""
    excess = np.mean([each.whole[0] - _noise(each.whole) for each in residuals])

    def shift(cause: str) -> float:
        """The mean deviation in a direction; 0 if it may be chance."""
        rows = [each.along[cause] for each in residuals if cause in each.along] or [np.zeros(3)]
        mean = float(np.mean([row[0] for row in rows]))
        error = math.sqrt(np.mean([_noise(row**2) for row in rows]) / len(rows))
        return mean if abs(mean) > sigmas * max(error, _NEGLIGIBLE) else 0.0

    momentum, length, equal = shift("momentum"), shift("length"), shift("equal")
    # Between similar clients other weights hardly move the step, but they do change the values.
    reweighed = np.mean([each.reweighed for each in residuals])
    if equal**2 > max(reweighed**2, excess / 2, momentum**2, length**2):
        return "the server seems to weigh the clients otherwise than by size, or to clip"
    size = max(momentum, length, key=abs)
    if size**2 > np.clip(excess / 2, _SMALL**2, _LARGE**2):
        if size == momentum > 0:
            return (
                "each step repeats part of the one before, as under server momentum, another "
                "server optimiser or a higher rate"
            )
        return (
            f"the saved steps are {'longer' if size > 0 else 'shorter'} than its own, as when the "
            "server has momentum, another optimiser or a rate of its own, or clips"
        )
    if _stands_out(residuals, sigmas, _SMALL):
        return (
            "the steps are not the mean of the clients' updates, as when the server has momentum "
            "or another optimiser, clips, takes a median or weighs otherwise"
        )
    return ""


def _stands_out(residuals: Sequence[_Residual], sigmas: float, least: float) -> bool:
    """Whether the deviation within the span is beyond chance, and matters."""
    ratio = np.mean([r.inside[0] / (_noise(r.inside) + _NEGLIGIBLE**2) for r in residuals])
    inside = np.mean([each.inside[0] - _noise(each.inside) for each in residuals])
    whole = np.mean([each.whole[0] - _noise(each.whole) for each in residuals])
    matters = inside > max(least**2, min(_LARGE**2, 0.7 * whole))
    return bool(matters and ratio > 1.5 + sigmas**2 / len(residuals))


def _noise(squares: np.ndarray) -> float:
    """What row 0 is expected to be, if it is one more repeat."""
    repeats = len(squares) - 1
    return float(squares[1:].sum() / (repeats - 1) * (1 + 1 / repeats))


def _residual(
    server: Server, number: int, repeats: int, dropout: bool, strictness: float
) -> _Residual:
    visit, shares = server.visit(number)._replace(dropout=dropout), server.members(number)[0]
    after, weights = server.run.at(number + 1)[0], np.array([*shares.values()])
    step = _steps_from(visit.before)
    # The directions come from a repeat of their own, so that they share no noise with the rest.
    each = np.array([step(end) for _, end in server.retrained(visit, shares, repeats)])
    again = [_mean_step(server, visit, step, repeat) for repeat in range(repeats)]
    rows, mean = np.array([step(after), *again]), weights @ each
    rounding = _rounding(after) * math.sqrt(len(mean) / sum(map(np.size, after.values())))
    unit = np.linalg.norm(rows, axis=1).mean() / strictness + 2 * rounding / _SMALL
    rows = np.nan_to_num((rows - rows[1:].mean(0)) / unit)

    directions = {"length": mean}
    if number:
        directions["momentum"] = -step(server.run.at(number - 1)[0])
    if (uneven := np.abs(weights - weights.mean()).sum()) > _SMALL:
        directions["equal"] = each.mean(0) - mean
    span = np.nan_to_num([*each, *directions.values(), np.median(each, 0), np.sign(mean)])
    span = span / (np.linalg.norm(span, axis=1, keepdims=True) + 1e-30)
    along = {name: rows @ span[len(each) + place] for place, name in enumerate(directions)}
    inside = span.T @ np.linalg.lstsq(span.T, rows.T, rcond=1e-3)[0]
    reweighed = np.linalg.norm(each.mean(0) - mean) / unit * _SMALL / max(uneven, _SMALL)
    return _Residual(along, (inside**2).sum(0), (rows**2).sum(1), float(reweighed))


def _steps_from(start: Flat) -> Callable[[Flat], np.ndarray]:
    """What gives a model less `start` as a vector. Of a large one, it is a fixed sample."""
    size, rng = sum(map(np.size, start.values())), np.random.default_rng(0)
    some = rng.choice(size, min(size, _MOST_COMPARED), replace=False)

    def step(end: Flat) -> np.ndarray:
        return np.concatenate([np.ravel(end[k] - start[k]) for k in start])[some].astype(float)

    return step


def _rounding(model: Flat) -> float:
    """How far saving may have moved it. The numbers show their precision, whatever their type."""
    errors = []
    with np.errstate(over="ignore"):
        for leaf in model.values():
            kinds = (k for k in (jnp.bfloat16, np.float16) if (leaf.astype(k) == leaf).all())
            errors.append(float(jnp.finfo(next(kinds, np.float32)).eps) * np.linalg.norm(leaf))
    return math.hypot(*errors) / 2


def _spread(numbers: Sequence[int], count: int) -> list[int]:
    places = np.linspace(0, len(numbers) - 1, min(count, len(numbers))).round().astype(int)
    return [numbers[place] for place in places]
