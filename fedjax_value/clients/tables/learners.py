"""What is trained on a coalition's rows: scikit-learn's models, or ours by FedAvg.

A learner serves one fold. Its outputs are a probability for each class, or a regression's values.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from fedjax_value.clients.whole_run.federated import Trainer, outputs_on
from fedjax_value.core import metrics
from fedjax_value.core.checks import InputError
from fedjax_value.core.flags import flag
from fedjax_value.core.records import Roster
from fedjax_value.data.clients import Clients
from fedjax_value.data.tables.rows import FEWEST_UNFOLDED, Fold, Rows, encoded
from fedjax_value.models import MODELS, network
from fedjax_value.training.checkpoint import Checkpoint
from fedjax_value.training.fedavg import fedavg

_FEDAVG_FLAGS = ("rounds", "learning_rate", "batch_size", "local_epochs")
# The probability that is left for the classes of which a coalition has no row.
_UNSEEN = 0.01
_FEWEST_THREADED = 2**20
# Up to so many products in a Hessian, Newton's method is quicker than L-BFGS: twice, at 500 rows.
_MOST_NEWTON = 2**23


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learning:
    """The flags for what is trained."""

    learner: str | None = None
    """linear or trees: scikit-learn's, on a coalition's pooled rows. mlp, narrow-mlp, cnn or
    small-cnn: ours, by FedAvg. The default is linear for a table, and mlp for images."""
    rounds: int | None = None
    """FedAvg's rounds: 20."""
    learning_rate: float | None = None
    """The rate of its local SGD: 0.05, or 0.01 for a regression."""
    batch_size: int | None = None
    """Rows in a local step: 32."""
    local_epochs: int | None = None
    """Passes over a client's rows in each round: 5 for under 5,000 rows in all, and else 1."""

    def learning_for(self, rows: Rows) -> dict[str, Any]:
        """These flags, with the defaults for those rows."""
        learner = self.learner or ("linear" if rows.x.ndim == 2 else "mlp")
        given = {name: v for name in _FEDAVG_FLAGS if (v := getattr(self, name)) is not None}
        if learner not in MODELS:
            for name in given:
                raise InputError(f"{flag(name)} is for FedAvg: pass --learner mlp")
            return {"learner": learner}
        epochs = 5 if (~rows.held).sum() < FEWEST_UNFOLDED else 1
        defaults = 20, 0.01 if rows.regression else 0.05, 32, epochs
        return {"learner": learner} | dict(zip(_FEDAVG_FLAGS, defaults, strict=True)) | given

    def describe_learner(self, rows: Rows) -> str:
        """What is trained, for the report."""
        if self.learner in MODELS:
            return f"Our {self.learner}, trained by {self.rounds} rounds of federated averaging"
        linear = "ridge regression" if rows.regression else "logistic regression"
        model = "gradient-boosted trees" if self.learner == "trees" else linear
        return f"scikit-learn's {model}, fitted on each group's pooled rows"

    def learner_for(
        self,
        rows: Rows,
        fold: Fold,
        seed: int,
        checkpoint: Checkpoint | None = None,
        on_progress: Callable[[float], Any] = lambda trainings: None,
    ) -> "Pooled | Federated":
        """`on_progress` is called with further work, in trainings of everybody."""
        if self.learner in MODELS:
            return Federated(self, rows, fold, seed, checkpoint, on_progress)
        return Pooled(str(self.learner), rows, fold, seed, on_progress)


class Pooled:
    """scikit-learn's models. A coalition's rows are put together, as a trusted party could."""

    def __init__(
        self,
        kind: str,
        rows: Rows,
        fold: Fold,
        seed: int = 0,
        on_progress: Callable[[float], Any] = lambda trainings: None,
    ) -> None:
        self.kind, self.rows, self.fold, self.seed = kind, rows, fold, seed
        self.x = encoded(rows, fold.training).reshape(len(rows.y), -1)
        self.on_progress = on_progress

    def __call__(self, masks: np.ndarray) -> Iterator[np.ndarray]:
        """Each coalition's outputs on the fold's validation rows."""
        training, x_val = self.fold.training, self.x[self.fold.validation]
        for members in masks:
            places = training[members[self.rows.owners[training]]]
            self.on_progress(len(places) / len(training))
            model = self.fitted(places)
            with self._threads():
                found = self._predicted(model, x_val)
            yield found

    def _threads(self) -> Any:
        """A small fit's threads only wait for each other, and for long if the machine is busy."""
        return _pools().limit(limits=1 if self.x.size < _FEWEST_THREADED else None)

    def fitted(self, places: np.ndarray) -> Any:
        """The model of those rows."""
        from sklearn import dummy, ensemble, exceptions, linear_model  # Slow to import.

        regression, y = self.rows.regression, self.rows.y[places]
        small = len(self.rows.class_names) == 2 and self.x.size * self.x.shape[1] < _MOST_NEWTON
        if (y == y[:1]).all():
            if not len(places):  # A client of one row has none in the fold that scores it.
                places, y = self.fold.training, self.rows.y[self.fold.training]
            model = dummy.DummyRegressor() if regression else dummy.DummyClassifier()
        elif self.kind == "trees":
            boosted: Any = ensemble.HistGradientBoostingClassifier
            boosted = ensemble.HistGradientBoostingRegressor if regression else boosted
            leaf = int(np.clip(len(y) // 10, 2, 20))  # With its usual 20, a few rows never split.
            model = boosted(min_samples_leaf=leaf, early_stopping=False, random_state=self.seed)
        elif regression:
            model = linear_model.RidgeCV(np.logspace(-2, 4, 13))
        else:
            solver = "newton-cholesky" if small else "lbfgs"
            model = linear_model.LogisticRegression(solver=solver, max_iter=300)
        quiet = warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning)
        with quiet, self._threads():
            warnings.filterwarnings("ignore", "The number of unique classes")
            # Ridge's choice of penalty needs the precision, and so does a Cholesky factor.
            x = self.x[places]
            return model.fit(x.astype(float) if regression or small else x, y)

    def _predicted(self, model: Any, x: np.ndarray) -> np.ndarray:
        if self.rows.regression:
            return model.predict(x)
        unseen = len(self.rows.class_names) - len(model.classes_)
        found = np.full((len(x), len(self.rows.class_names)), _UNSEEN / max(unseen, 1))
        # In float32, confident rows would all tie at a probability of 1.
        probabilities = model.predict_proba(x.astype(float))
        found[:, model.classes_] = probabilities * (1 - _UNSEEN * bool(unseen))
        return found


@functools.cache
def _pools() -> Any:
    """The thread pools that are loaded, so scikit-learn must be."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


class Federated:
    """One of our networks. A coalition's members train it by FedAvg, and pool nothing."""

    def __init__(
        self,
        options: Any,
        rows: Rows,
        fold: Fold,
        seed: int,
        checkpoint: Checkpoint | None,
        on_progress: Callable[[float], Any],
    ) -> None:
        self.rows, self.fold = rows, fold
        x, y, self.scale = encoded(rows, fold.training), rows.y, (0.0, 1.0)
        if rows.regression:
            self.scale = y[fold.training].mean(), y[fold.training].std() or 1.0
            y = (y - self.scale[0]) / self.scale[1]
        y = y.astype(np.float32 if rows.regression else np.int32)
        owners = rows.owners[fold.training]
        # Every fold has the same shapes, so that one program serves them all: the validation rows
        # follow the last client's, and belong to nobody.
        order = np.argsort(owners, kind="stable")
        stored = np.append(fold.training[order], fold.validation)
        offsets = np.searchsorted(owners[order], np.arange(len(rows.clients) + 1))
        data: Any = jax.device_put((x[stored], y[stored], offsets.astype(np.int32)))
        clients = Clients(*data, roster=Roster.of(rows.clients))

        init, apply = network(options.learner, len(rows.class_names) or 1)
        model_key, self.key = jax.random.split(jax.random.key(seed))
        self.params = init(model_key, x[:1])
        settings = {name: getattr(options, name) for name in _FEDAVG_FLAGS if name != "rounds"}
        loss = metrics.squared_error if rows.regression else metrics.cross_entropy
        self.fed = fedavg(apply, loss=loss, **settings)
        padded = np.resize(x[fold.validation], (-(-len(fold.validation) // 64) * 64, *x.shape[1:]))
        self._trainer = Trainer(
            *(self.fed, self.params, clients, self.key, outputs_on(self.fed, padded)),
            rounds=options.rounds,
            checkpoint=checkpoint,
            on_progress=lambda rounds: on_progress(rounds / options.rounds),
        )

    def __call__(self, masks: np.ndarray) -> Iterator[np.ndarray]:
        """Each coalition's outputs on the fold's validation rows."""
        from scipy.special import softmax  # Slow to import.

        for padded in self._trainer(masks):
            found = padded[: len(self.fold.validation)].astype(float)
            mean, spread = self.scale
            yield mean + spread * found[:, 0] if self.rows.regression else softmax(found, 1)
        self._trainer.warn_of_lapses()
