"""Which labels are wrong? Found while training, on the clients' own samples (ours)."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array

from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, ValuationWarning, check_count
from fedjax_value.core.records import STATIC, Id, pytree
from fedjax_value.core.trees import PyTree
from fedjax_value.data.clients import Clients
from fedjax_value.samples.accounts import listed
from fedjax_value.samples.label_odds import Watch, log_odds, looks, neighbours_votes
from fedjax_value.training.fedavg import FedAvg
from fedjax_value.training.history import Report
from fedjax_value.training.loop import simulate

if TYPE_CHECKING:
    import pandas as pd

DIVERGED = "training diverged, so no label is ranked: lower the learning rate"


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LabelScores:
    """How far each of N labels can be trusted, in the order of the clients' samples.

    Attributes:
        values: The log odds that the label is right. Below 0 it is more likely wrong. Where labels
            are no classes, it is minus the sample's loss before the model memorised.
        suggested: The given class, or for a value below 0 the likeliest other.
            None where labels are no classes.
        labels: The given classes, or None likewise.
        loss: Each sample's loss under the last global model: the free baseline.
        worth_checking: How many of the lowest are worth a look.
        params: The trained model.
        sizes: Each client's number of samples.
        ids: Their names.
        diverged: Whether training was unstable. The values are then NaN.
    """

    values: np.ndarray
    suggested: np.ndarray | None
    labels: np.ndarray | None
    loss: np.ndarray
    worth_checking: int
    params: PyTree
    sizes: np.ndarray
    ids: tuple[Id, ...] = dataclasses.field(metadata=STATIC)
    diverged: bool = dataclasses.field(default=False, metadata=STATIC)

    @property
    def suspects(self) -> np.ndarray:
        """The positions of the samples that are worth checking, the worst first."""
        return np.argsort(self.values, kind="stable")[: self.worth_checking]

    def table(self) -> "pd.DataFrame":
        """Each sample's `client`, `row`, `value`, `rank`, `label`, `suggested`, `loss`, `check`."""
        check = np.isin(np.arange(len(self.values)), self.suspects)
        classes = {"label": self.labels, "suggested": self.suggested}
        return listed(self.ids, self.sizes, self.values, **classes, loss=self.loss, check=check)

    def __repr__(self) -> str:
        if self.diverged:
            return f"No scores: {DIVERGED}"
        head = f"{self.worth_checking:,} of {len(self.values):,} labels are worth checking"
        worst = self.table().drop(columns=["rank", "check"]).iloc[self.suspects[:10]]
        return f"{head}\n{worst.to_string(float_format='{:.3g}'.format)}" if len(worst) else head


def label_scores(
    fed: FedAvg,
    params: PyTree,
    clients: Clients,
    key: Array,
    rounds: int = 20,
    *,
    on_round: Callable[[Report], Any] | None = None,
) -> LabelScores:
    """Train as `fv.simulate` does, and score every label. Higher means more trustworthy.

    It needs no validation set, and takes any optimiser. In a few of the rounds each client runs
    the global model on its own samples. A label is then weighed against the logits from before the
    model began to memorise, the client's mix of classes, and the labels of similar samples of that
    client. Only totals by class are shared. For a regression, or several labels a sample, the
    score is minus the loss in those rounds.

    Args:
        fed: From `fv.fedavg`.
        params: The first global model.
        clients: The federation. Samples with a negative label get the highest score.
        key: As in `fv.simulate`, which trains the same model from it.
        rounds: How many rounds to run.
        on_round: Called with a `Report` after each round.

    >>> import jax, numpy as np, fedjax_value as fv
    >>> y = np.arange(60) % 3
    >>> x = np.random.default_rng(0).normal(np.eye(3)[y], 0.1)
    >>> y[7] = 2  # It is really a 1.
    >>> clients = fv.Clients.from_arrays([(x[:30], y[:30]), (x[30:], y[30:])])
    >>> fed = fv.fedavg(lambda w, x: x @ w, learning_rate=0.1)
    >>> found = fv.label_scores(fed, np.zeros((3, 3)), clients, jax.random.key(0), rounds=3)
    >>> found.suspects.tolist(), found.suggested[7].item()
    ([7], 1)
    """
    if clients.spread:
        raise InputError("label scores need every client's data in one process")
    wanted, objective = looks(check_count("rounds", rounds)), fed.local.objective
    fed.check(params := trees.as_arrays(params), clients)
    watch = Watch.start(objective, params, clients)

    def look(report: Report) -> None:
        nonlocal watch
        if (done := int(report.state.round)) in wanted:
            watch = watch.after(done, objective, report.state.params, clients)
        if done == rounds and not report.round.included.any():  # Every update overflowed.
            watch = dataclasses.replace(watch, sound=not report.round.sizes.any() and watch.sound)
        if on_round:
            on_round(report)

    trained = simulate(fed, params, clients, key, rounds=rounds, on_round=look).params
    found = scored(watch, clients, trained)
    if found.diverged:
        warnings.warn(DIVERGED, ValuationWarning, stacklevel=2)
    return found


def scored(watch: Watch, clients: Clients, params: PyTree) -> LabelScores:
    """The scores, once the last model has been looked at."""
    x, y, offsets = jax.device_get((clients.x, clients.y, clients.offsets))
    sizes, loss = np.diff(offsets), watch.loss
    rest = params, sizes, clients.ids
    if not watch.sound:
        return LabelScores(np.full(len(loss), np.nan), None, None, loss, 0, *rest, diverged=True)
    if watch.blend.ndim == 1:
        return LabelScores(-watch.blend, None, None, loss, _far_out(watch.blend), *rest)

    y, owners = y.ravel().astype(int), np.repeat(np.arange(len(sizes)), sizes)
    real = np.flatnonzero(y >= 0)
    votes = [
        neighbours_votes(watch.blend[rows], trees.take(x, rows), y[rows])
        for rows in np.split(real, np.searchsorted(real, offsets[1:-1]))
    ]
    odds = log_odds(watch.blend[real], y[real], owners[real], np.concatenate(votes))
    given = np.arange(odds.shape[1]) == y[real, None]
    others = np.where(given, -np.inf, odds)
    own = odds[given] - np.logaddexp.reduce(others, 1)
    values, suggested = np.full(len(y), own.max(initial=0)), y.copy()
    values[real], suggested[real] = own, np.where(own < 0, others.argmax(1), y[real])
    return LabelScores(values, suggested, y, loss, int((own < 0).sum()), *rest)


def _far_out(losses: np.ndarray) -> int:
    """How many lie beyond Tukey's outer fence, on the scale of an error and not of its square."""
    low, high = np.quantile(errors := np.sqrt(np.abs(losses)), [0.25, 0.75])
    return int((errors > high + 3 * (high - low)).sum())
