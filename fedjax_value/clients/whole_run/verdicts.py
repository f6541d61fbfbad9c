"""The errors of whole-run values, and what they allow one to say."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedjax_value.clients.estimates import student
from fedjax_value.clients.whole_run.surrogate import Fit
from fedjax_value.core.checks import InputError
from fedjax_value.core.round import Estimate

# The values are not trusted if some error is expected to send this much of a budget astray.
_MOST_MISPLACED = 0.15
_DRAWS = 2000
# The clients' pooled variance between seeds counts as so many more seeds for each.
_POOLED_SEEDS = 4

OF_ALL = _NO_GAIN, _TOO_WIDE = "the joint model scores", "the values are too uncertain to pay by"
"""How the failed checks begin that concern the whole federation, and so may be shown to anybody."""

_REMEDIES = {
    "rows": "More validation rows would help more than more trainings",
    "stand_in": "More trainings would help more than more validation rows",
    "seeds": "More seeds would help more than more trainings or validation rows",
}
_SOURCES = {
    "rows": "the choice of validation rows",
    "stand_in": "the estimate of the coalitions that were not trained",
    "seeds": "training's randomness",
}


def summary(
    fits: Sequence[Fit], baseline: float, deviations: Any, freedom: int, active: np.ndarray
) -> tuple[np.ndarray, dict[str, Any]]:
    """All clients' values and an estimate's `info`, from each seed's fit to the `active` ones.

    `deviations` are the baseline's, and `freedom` is the `Scorer`'s.
    """
    mean, count = Fit(*(np.mean(part, 0) for part in zip(*fits, strict=True))), int(active.sum())
    by_seed = np.array([fit.values for fit in fits]) - baseline / count
    parts = {
        "stand_in": mean.covariance,  # The seeds share the surrogate's bias: it does not shrink.
        "rows": _rows_covariance(mean.deviations - deviations / count, freedom),
        "seeds": _seeds_covariance(by_seed),
    }
    values, place = by_seed.mean(0), np.eye(len(active))[:, active]
    return place @ values, {
        **{f"stderr_{name}": place @ np.diag(part) ** 0.5 for name, part in parts.items()},
        **{f"misplaced_{name}": misplaced(values, part) for name, part in parts.items()},
        "covariance": place @ sum(parts.values()) @ place.T,
        "alone": np.where(active, place @ mean.alone, baseline),
        "joint": mean.joint,
        "baseline": baseline,
    }


def _rows_covariance(deviations: np.ndarray, freedom: int) -> np.ndarray:
    """The values' covariance over draws of the validation rows."""
    # Half of the rows may lack a class that the metric needs.
    usable = deviations[:, np.isfinite(deviations).all(0)]
    if not usable.size:
        raise InputError("the metric is not finite on half of the validation rows: use more rows")
    share = usable.shape[1] / deviations.shape[1]
    return usable @ usable.T / share * student(freedom * share) ** 2


def _seeds_covariance(values: np.ndarray) -> np.ndarray:
    """The covariance of the mean of these values, which have a row for each seed."""
    freedom, spread = len(values) - 1, values - values.mean(0)
    if not freedom:
        return np.zeros((values.shape[1],) * 2)
    pooled = _POOLED_SEEDS * (spread**2).mean(1).sum() / freedom * np.eye(values.shape[1])
    freedom += _POOLED_SEEDS
    return (spread.T @ spread + pooled) / freedom / len(values) * student(freedom) ** 2


def shares(values: np.ndarray) -> np.ndarray:
    """Each client's part of the sum of the positive values, along the last axis."""
    claims = np.maximum(np.asarray(values, float), 0)
    totals = claims.sum(-1, keepdims=True)
    return claims / np.where(totals > 0, totals, 1)


def share_intervals(values: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """The lower and the upper ends of each share's 95% interval."""
    return np.quantile(shares(_draws(values, covariance)), [0.025, 0.975], axis=0)


def misplaced(values: np.ndarray, covariance: np.ndarray) -> float:
    """The part of a budget that errors of this covariance send to the wrong client, on average."""
    return float(np.abs(shares(_draws(values, covariance)) - shares(values)).sum(1).mean() / 2)


def distinct(values: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """For each pair of clients, whether the 95% interval of their difference leaves out 0."""
    values, variances = np.asarray(values, float), np.diag(covariance)
    spread = np.sqrt(np.maximum(variances[:, None] + variances - 2 * np.asarray(covariance), 0))
    return np.abs(values[:, None] - values) > 1.96 * spread + 1e-6 * np.abs(values).max()


def advice(estimate: Estimate) -> str:
    """Which source of error is the largest, and so what to get more of."""
    parts = _by_source(estimate)
    each = [f"{part:.1%} through {_SOURCES[name]}" for name, part in parts.items() if part]
    if not each:
        return ""
    return (
        f"{_REMEDIES[next(iter(parts))]}. The part of a budget that is expected to go to the wrong "
        f"client is {', and '.join(each)}."
    )


def failed_checks(estimate: Estimate) -> list[str]:
    """Reasons not to pay by these values. They name no client."""
    joint, baseline = float(estimate.info["joint"]), float(estimate.info["baseline"])
    if joint <= baseline + 1e-6 * abs(baseline):
        return [
            f"{_NO_GAIN} {joint:.4g}, no better than the baseline's {baseline:.4g}, "
            "so there is no gain to share, and a payout only compares the clients"
        ]
    return [
        f"{_TOO_WIDE}: {_SOURCES[name]} may misplace {part:.0%} of a budget"
        for name, part in _by_source(estimate).items()
        if part > _MOST_MISPLACED
    ]


def _by_source(estimate: Estimate) -> dict[str, float]:
    parts = {name: float(estimate.info[f"misplaced_{name}"]) for name in _SOURCES}
    return dict(sorted(parts.items(), key=lambda item: -item[1]))


def _draws(values: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Values that the errors allow. The draws are fixed, so that a report is the same each time."""
    spectrum, basis = np.linalg.eigh(np.asarray(covariance, float))
    noise = np.random.default_rng(0).standard_normal((_DRAWS, len(spectrum)))
    root = basis * np.sqrt(np.maximum(spectrum, 0)) @ basis.T
    return np.asarray(values, float) + np.vstack([noise, -noise]) @ root
