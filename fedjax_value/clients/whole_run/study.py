"""What each client's data was worth, from a few whole trainings of any learner."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fedjax_value.clients.design import Design, design
from fedjax_value.clients.whole_run import fitting, verdicts
from fedjax_value.clients.whole_run.reader import Compact, Reader
from fedjax_value.clients.whole_run.scoring import Form, Scorer, checked_labels
from fedjax_value.clients.whole_run.spline import Spline
from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, ValuationWarning, check_count
from fedjax_value.core.metrics import REDUCED, REGRESSION, Metric, accuracy
from fedjax_value.core.records import Id, Roster
from fedjax_value.core.round import Estimate
from fedjax_value.data.partitions import generator
from fedjax_value.games.base import Game
from fedjax_value.games.mixture import checked_sizes
from fedjax_value.training import archive
from fedjax_value.training.checkpoint import Checkpoint, as_checkpoint, fingerprint
from fedjax_value.training.methods import declare

MOST_CLIENTS = 200
# The most clients for which every coalition is trained; the most further coalitions in a plan.
_MOST_EXACT, _MOST_PLANNED = 16, 2048
# The stand-in is scored on so many coalitions, or on so many for each client if that is more.
_DESIGN, _DESIGN_EACH = 4096, 80


class TrainingError(InputError):
    """A coalition's training failed, or gave outputs that cannot be used.

    Attributes:
        members: That coalition, as a boolean for each client.
        cause: What went wrong with it.
        study: It holds the finished trainings. `error.study.run(train)` goes on from them.
    """

    members: np.ndarray
    cause: str
    study: "WholeRunStudy"


@declare("whole-run", question="data")
def whole_run_shapley(
    train: Callable[..., Any],
    sizes: Any,
    y_val: Any,
    key: Array,
    trainings: float = 10,
    metric: Metric = accuracy,
    outputs: str | None = None,
    baseline: float | None = None,
    **options: Any,
) -> Estimate:
    """Shapley values where v(S) is the metric of the model that S would have trained by itself.

    Each client is trained alone, and everybody together. The rest of the budget goes to the
    coalitions that teach most, and the others' outputs are interpolated. The values sum to
    v(N) − v(∅), and are exact if `trainings` is at least 2ⁿ⁻¹. `fv.WholeRunStudy` describes the
    other arguments, the further `options` and the result.

    Args:
        train: `train(members)` trains on the clients that a NumPy bool[n] marks, and gives its
            outputs on the validation set; or with `x_val=`, its model. It is never given nobody, or
            one coalition twice. With several `seeds`, it is `train(members, seed)`.
    """
    settings = {"trainings": trainings, "metric": metric, "outputs": outputs, "baseline": baseline}
    return WholeRunStudy(sizes, y_val, key, **settings, **options).run(train)


def check_study(num_clients: int, trainings: Any, name: str = "trainings") -> None:
    """Refuse a federation or a budget that a study cannot take."""
    if not isinstance(trainings, int | float | np.integer | np.floating) or not trainings >= 2:
        raise InputError(
            f"{name} must be a number of at least 2, not {trainings!r}: every client alone costs "
            "one training, and everybody together another"
        )
    if num_clients > MOST_CLIENTS:
        raise InputError(
            f"whole-run values are limited to {MOST_CLIENTS} clients, not {num_clients}; "
            "value them in groups"
        )
    if num_clients > _MOST_EXACT and trainings >= 2 ** (num_clients - 1):
        raise InputError(
            f"{name} {trainings} would train every coalition, which is limited to {_MOST_EXACT} "
            f"clients, not {num_clients}; lower it"
        )


class WholeRunStudy:
    """`fv.whole_run_shapley` by ask and tell, for trainings that are run elsewhere or take days.

    Attributes:
        baseline_is: After `estimate`, what v(∅) was, in words.
    """

    def __init__(
        self,
        sizes: Any,
        y_val: Any,
        key: Array,
        *,
        trainings: float = 10,
        metric: Metric = accuracy,
        outputs: str | None = None,
        baseline: float | None = None,
        start: Any = None,
        x_val: Any = None,
        seeds: int = 1,
        ids: Sequence[Id] | None = None,
        checkpoint: Checkpoint | str | os.PathLike | None = None,
    ) -> None:
        """Set up a study, with whatever trainings `checkpoint` holds.

        Args:
            sizes: Each client's number of samples, for up to 200 clients. 0 excludes it.
            y_val: The validation labels: class numbers from 0, or a regression's targets. Negative
                class numbers are ignored.
            key: Fixes which coalitions are considered. It does not reach the training.
            trainings: The budget for each seed. A coalition costs its share of all the samples,
                so everybody alone and everybody together, which are always needed, cost 2.
            metric: `metric(outputs, y)`, higher being better. One of your own is given outputs in
                the form that they were told in, and may be NumPy code.
            outputs: "logits" or "probabilities", with a column for each class or one number for
                class 1 of two; or "values" for a regression. By default they are values under a
                regression's metric, probabilities if each row sums to 1, and else logits.
            baseline: v(∅), the score with nobody's data. By default it is the best constant
                guess's, or the starting model's if that is better.
            start: The starting model's outputs, if there is such a model.
            x_val: The validation inputs. With them, a model may stand wherever outputs do: a
                `torch.nn.Module` or a function of x. It is run a slice at a time, so a language
                model's logits never exist at once.
            seeds: How many times each coalition is trained. The values are the means, and with
                more than one, the errors cover training's randomness.
            ids: The clients' names, for messages and reports. By default 0, 1, …
            checkpoint: A folder in which each training is kept as it is told. It is refused if
                the sizes, the ids, the labels or the kind of outputs differ from the saved ones.
        """
        checked_sizes(sizes)
        declared = outputs or ("values" if metric in REGRESSION else None)
        outputs, self._y_val = declared or "logits", np.array(trees.as_numpy(y_val))
        self.sizes, self.y = np.asarray(sizes, float), checked_labels(y_val, outputs, metric)
        self.ids = Roster.of(range(len(self.sizes)) if ids is None else ids).ids
        if len(self.ids) != len(self.sizes):
            raise InputError(f"there are {len(self.sizes)} sizes but {len(self.ids)} ids")
        self._active = self.sizes > 0
        self._sizes = self.sizes[self._active]
        check_study(len(self._sizes), trainings)
        _check_baseline(baseline)
        self.trainings, self.metric, self.kind = trainings, metric, outputs
        self.baseline, self.baseline_is = baseline, ""
        self.seeds, self._key = check_count("seeds", seeds), jnp.asarray(key)
        self._told: list[dict[bytes, np.ndarray]] = [{} for _ in range(self.seeds)]
        self._scorer: Scorer | None = None
        self._folder, self._start = None, None
        self._reader = Reader(x_val, self.y, metric, declared)
        if start is not None:
            try:
                self._scorer = self._first_scorer(given := self._reader(start, is_start=True))
                self._start = self._scorer.read(given)
            except InputError as error:
                raise InputError(f"the starting model: {error}") from None
        if checkpoint is not None:
            where = as_checkpoint(checkpoint)
            own = {"sizes": self.sizes.tolist(), "ids": self.ids, "y_val": fingerprint(self.y)}
            own |= {"the starting model's rivals": fingerprint(self._reader.rivals)}
            archive.claim(Path(where.path), own | {"outputs": outputs, **where.config})
            for members, seed, found, small in archive.load(Path(where.path), "outputs", "compact"):
                if seed < self.seeds:
                    self.tell(members, Compact(found) if small else found, seed=seed)
            self._folder = Path(where.path)

    @property
    def spent(self) -> float:
        """What the trainings that were told have cost, over all the seeds."""
        samples = sum((_masks(told, len(self._sizes)) @ self._sizes).sum() for told in self._told)
        return float(samples / self._sizes.sum())

    def ask(self, count: int | None = None, *, seed: int = 0) -> np.ndarray:
        """The coalitions to train next, as bool[k, n], the most useful first; at most `count`.

        They may be trained side by side. The lone clients' outputs decide which others are worth
        training, so ask again after telling those. There are none once the budget is spent.
        """
        told, wanted = self._told[self._checked_seed(seed)], self._needed
        if all(mask.tobytes() in self._told[0] for mask in wanted):
            wanted = np.concatenate([wanted, self._further()])
        wanted = wanted[[mask.tobytes() not in told for mask in wanted]]
        masks = np.zeros((len(wanted), len(self.sizes)), bool)
        masks[:, self._active] = wanted
        return masks[: None if count is None else check_count("count", count)]

    def tell(self, members: Any, outputs: Any, *, seed: int = 0) -> None:
        """Enter a coalition's validation outputs, whether or not it was asked for.

        One that was not asked for is charged to the budget too. A coalition that is told again
        keeps its newer outputs.
        """
        members, told = self._checked_members(members), self._told[self._checked_seed(seed)]
        try:
            given = self._reader(outputs, is_joint=members[self._active].all())
            scorer = self._scorer or self._first_scorer(given)
            held = scorer.read(given)
            if not np.isfinite(value := scorer.value(held)):
                raise InputError(f"the metric of its outputs is {value}")
        except InputError as error:
            raise self._failure(members, str(error)) from None
        if self._folder:
            small = isinstance(given, Compact)
            archive.save(
                self._folder, members, seed, outputs=held if small else given, compact=small
            )
        self._scorer, told[members[self._active].tobytes()] = scorer, held
        if seed == 0 and members[self._active].sum() == 1:
            for name in ("_spline", "_plan"):
                vars(self).pop(name, None)

    def run(self, train: Callable[..., Any]) -> Estimate:
        """`complete`, and then `estimate`."""
        self.complete(train)
        return self.estimate()

    def complete(self, train: Callable[..., Any]) -> None:
        """Call `train` on every coalition that is asked for."""
        for seed in range(self.seeds):
            while len(wanted := self.ask(seed=seed)):
                for members in wanted:
                    try:
                        found = train(members.copy(), *([seed] if self.seeds > 1 else []))
                    except Exception as error:  # The user's code can raise anything.
                        cause = f"train raised {type(error).__name__}: {error}"
                        raise self._failure(members, cause) from error
                    self.tell(members, found, seed=seed)

    def estimate(self, *, warn: bool = True) -> Estimate:
        """The values from what has been told, which must have each client alone and everybody.

        `evaluations` counts the models that were trained. ±1.96 `stderr` is a 95% interval for
        what unlimited trainings and validation rows would give. `info` has its parts
        `stderr_stand_in`, `stderr_rows` and `stderr_seeds`, and the whole `covariance`; the scores
        `alone`, `joint` and `baseline`; the `trainings` spent; whether it is `exact`; and the
        share of a budget that each part is expected to send to the wrong client, as
        `misplaced_stand_in`, `misplaced_rows` and `misplaced_seeds`. With `warn`, a failed check
        is a `ValuationWarning`.
        """
        fits = [self._fit(seed) for seed in range(self.seeds)]
        assert self._scorer
        count = len(self._sizes)
        baseline, deviations = self._nobody(self._scorer)
        by_seed = np.array([fit.values for fit in fits]) - baseline / count
        deviations = np.mean([fit.deviations for fit in fits], 0) - deviations / count
        parts = {
            # The seeds share the stand-in's bias, so their number does not shrink it.
            "stand_in": np.mean([fit.covariance for fit in fits], 0),
            "rows": fitting.rows_covariance(deviations, self._scorer.freedom),
            "seeds": fitting.seeds_covariance(by_seed),
        }
        values, covariance = by_seed.mean(0), sum(parts.values())
        place = np.eye(len(self.sizes))[:, self._active]
        info: dict[str, Any] = {
            **{f"stderr_{name}": place @ np.diag(part) ** 0.5 for name, part in parts.items()},
            **{f"misplaced_{n}": verdicts.misplaced(values, part) for n, part in parts.items()},
            "covariance": place @ covariance @ place.T,
            "alone": np.where(self._active, place @ np.mean([f.alone for f in fits], 0), baseline),
            "joint": np.mean([fit.joint for fit in fits]),
            "baseline": baseline,
            "trainings": self.spent,
            "exact": all(len(told) == 2**count - 1 for told in self._told),
        }
        arrays: Any = place @ values, np.diag(info["covariance"]) ** 0.5, ~self._active
        trained = sum(map(len, self._told))
        estimate = jax.tree.map(jnp.asarray, Estimate(*arrays, evaluations=trained, info=info))
        for check in verdicts.failed_checks(estimate) if warn else ():
            warnings.warn(check, ValuationWarning, stacklevel=2)
        return estimate

    def game(self) -> Game:
        """The stand-in as a game, for any estimator, such as `fv.banzhaf`. It trains nothing.

        A coalition that was told has its real score, and v(∅) is the baseline. With several seeds
        it is their mean. An excluded client is a player who changes nothing.
        """
        fitted = functools.cache(self._game)  # On first use, from what has been told by then.

        def value(masks: np.ndarray) -> np.ndarray:
            return np.mean([fitted(seed)(masks[:, self._active]) for seed in range(self.seeds)], 0)

        return Game(value, len(self.sizes), host=True)

    def _game(self, seed: int) -> Callable[[np.ndarray], np.ndarray]:
        masks, outputs = self._trained(seed)
        scorer = self._scorer
        assert scorer
        real = {mask.tobytes(): scorer.value(z) for mask, z in zip(masks, outputs, strict=True)}
        real[bytes(len(self._sizes))] = self._nobody(scorer)[0]
        whole = len(real) == 2 ** len(self._sizes)
        predict = None if whole else fitting.stand_in_values(self._spline, scorer, masks, outputs)

        def value(masks: np.ndarray) -> np.ndarray:
            table = np.array([real.get(mask.tobytes(), np.nan) for mask in masks])
            if predict and (unknown := np.isnan(table)).any():
                table[unknown] = predict(masks[unknown])
            return table

        return value

    @functools.cached_property
    def _needed(self) -> np.ndarray:
        """Everybody, whose outputs are sure to have every class, and then each client alone."""
        count = len(self._sizes)
        return np.vstack([np.ones(count, bool), np.eye(count, dtype=bool)])[: count + (count > 1)]

    @functools.cached_property
    def _design(self) -> Design:
        count = len(self._sizes)
        most = 2**count if self._affords_all else max(_DESIGN, _DESIGN_EACH * count)
        return design(count, most, generator(self._key))

    @functools.cached_property
    def _spline(self) -> Spline:
        solos = np.stack([self._told[0][mask.tobytes()] for mask in self._needed[1:]])
        return Spline(self._sizes, fitting.gram(solos, self.kind != "values"), self._design)

    @functools.cached_property
    def _plan(self) -> np.ndarray:
        return self._planned(self._needed[:1])

    @property
    def _affords_all(self) -> bool:
        return self.trainings >= 2 ** (len(self._sizes) - 1)

    def _further(self) -> np.ndarray:
        """The coalitions beyond the needed ones. The order in which they are told changes none."""
        sizes = self._design.masks.sum(1)
        if self._affords_all:
            return self._design.masks[(sizes > 1) & (sizes < len(self._sizes))]
        extra = self._extra(0)
        if {mask.tobytes() for mask in extra} <= {mask.tobytes() for mask in self._plan}:
            return self._plan
        return np.concatenate([extra, self._planned(np.concatenate([self._needed[:1], extra]))])

    def _planned(self, known: np.ndarray) -> np.ndarray:
        left = (self.trainings - 1) * self._sizes.sum() - (known @ self._sizes).sum()
        return self._spline.plan(known, left, max(_MOST_PLANNED + 1 - len(known), 0))

    def _extra(self, seed: int) -> np.ndarray:
        masks = _masks(sorted(self._told[seed]), len(self._sizes))
        return masks[(masks.sum(1) > 1) & ~masks.all(1)]

    def _trained(self, seed: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each client alone, everybody and the other told coalitions; and their outputs."""
        told, needed = self._told[seed], self._needed
        if missing := [mask for mask in needed if mask.tobytes() not in told]:
            raise InputError(
                f"the values need each client alone and everybody together, and {len(missing)} of "
                f"those have not been told{f' for seed {seed}' * (self.seeds > 1)}, such as "
                f"{self._named(self.ask(1, seed=seed)[0])}"
            )
        masks = np.concatenate([needed[1:], needed[:1], self._extra(seed)])
        return masks, [told[mask.tobytes()] for mask in masks]

    def _fit(self, seed: int) -> fitting.Fit:
        told, (masks, outputs) = self._told[seed], self._trained(seed)
        assert self._scorer
        if len(told) == len(self._design.masks) == 2 ** len(self._sizes) - 1:
            outputs = [told[mask.tobytes()] for mask in self._design.masks]
            return fitting.exact_fit(self._design, self._scorer, outputs)
        return fitting.stand_in_fit(self._spline, self._scorer, masks, outputs)

    def _nobody(self, scorer: Scorer) -> tuple[float, Any]:
        """v(∅), and its deviations."""
        if self.baseline is not None:
            self.baseline_is = "a figure that was given"
            return float(self.baseline), 0.0
        like = self._told[0][self._needed[0].tobytes()]
        models = {"the best constant guess": scorer.best_guess(like)}
        if self._start is not None:
            models["the starting model"] = self._start
        scores = {name: scorer.value(held) for name, held in models.items()}
        if not (finite := [name for name, score in scores.items() if np.isfinite(score)]):
            raise InputError("the metric is not finite for a constant guess: pass baseline=")
        self.baseline_is = max(finite, key=lambda name: scores[name])
        return scores[self.baseline_is], scorer(models[self.baseline_is][None])[1][0]

    def _first_scorer(self, outputs: np.ndarray | Compact) -> Scorer:
        if isinstance(outputs, Compact):
            if self.metric not in REDUCED:
                raise InputError("its outputs were reduced, which suits accuracy and the loss only")
            form = Form(self.kind, outputs.logits.shape, self.y.shape, compact=True)
        else:
            self.kind = self._reader.kind
            form = Form(self.kind, outputs.shape, self.y.shape)
        return Scorer(self.metric, form, self._y_val, outputs, generator(self._key))

    def _checked_members(self, members: Any) -> np.ndarray:
        members = np.array(members)
        if members.shape != self.sizes.shape or members.dtype != bool:
            raise InputError(f"members must be a boolean for each of {len(self.sizes)} clients")
        if not members[self._active].any():
            raise InputError(
                "members has no client with samples; pass baseline= for nobody's score"
            )
        return members & self._active

    def _checked_seed(self, seed: int) -> int:
        if check_count("seed", seed, 0) >= self.seeds:
            raise InputError(f"seed must be below seeds={self.seeds}, not {seed}")
        return seed

    def _named(self, members: np.ndarray) -> str:
        return f"the coalition {[self.ids[position] for position in np.flatnonzero(members)]}"

    def _failure(self, members: np.ndarray, cause: str) -> TrainingError:
        kept = f"in {self._folder}" if self._folder else "in this error's .study"
        error = TrainingError(
            f"{self._named(members)}: {cause}. "
            f"The finished trainings ({sum(map(len, self._told))}) are kept {kept}"
        )
        error.members, error.cause, error.study = members, cause, self
        return error


def _check_baseline(baseline: Any) -> None:
    """Raise unless it is None or one finite number."""
    number = np.asarray(0 if baseline is None else baseline)
    if number.shape or number.dtype.kind not in "iuf" or not np.isfinite(number):
        raise InputError(
            f"baseline is the score with nobody's data, one finite number, not {baseline!r:.40}; "
            "for a starting model's outputs, pass start="
        )


def _masks(keys: Any, count: int) -> np.ndarray:
    return np.frombuffer(b"".join(keys), bool).reshape(-1, count)
