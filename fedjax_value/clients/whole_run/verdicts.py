"""What whole-run values and their errors allow one to say."""

import numpy as np

from fedjax_value.core.round import Estimate

# The values are not trusted if some error is expected to send this much of a budget astray.
_MOST_MISPLACED = 0.15
_DRAWS = 2000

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
    moved = _moved(estimate)
    parts = [f"{part:.1%} through {_SOURCES[name]}" for name, part in moved.items() if part]
    if not parts:
        return ""
    return (
        f"{_REMEDIES[next(iter(moved))]}. The part of a budget that is expected to go to the wrong "
        f"client is {', and '.join(parts)}."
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
        for name, part in _moved(estimate).items()
        if part > _MOST_MISPLACED
    ]


def _moved(estimate: Estimate) -> dict[str, float]:
    parts = {name: float(estimate.info[f"misplaced_{name}"]) for name in _SOURCES}
    return dict(sorted(parts.items(), key=lambda item: -item[1]))


def _draws(values: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Values that the errors allow. The draws are fixed, so that a report is the same each time."""
    spectrum, basis = np.linalg.eigh(np.asarray(covariance, float))
    noise = np.random.default_rng(0).standard_normal((_DRAWS, len(spectrum)))
    root = basis * np.sqrt(np.maximum(spectrum, 0)) @ basis.T
    return np.asarray(values, float) + np.vstack([noise, -noise]) @ root
