"""What each client's data was worth, from a table, from images, or from others' predictions."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_value.client_value.whole_run.study import WholeRunStudy, check_study
from fedjax_value.commands import console, consortium, predictions, programs, retraining, row_values
from fedjax_value.commands.budget import Budget
from fedjax_value.commands.learners import Learning
from fedjax_value.commands.options import Output, Resuming, check_seed, metric_for
from fedjax_value.core import stopping
from fedjax_value.core.checks import InputError, check_choice, check_count
from fedjax_value.core.metrics import METRICS
from fedjax_value.data.tables import duplicates, folds, outputs
from fedjax_value.data.tables.reading import Reading
from fedjax_value.data.tables.rows import Rows
from fedjax_value.results import folder, whole_run
from fedjax_value.results.client_values import ClientValues
from fedjax_value.training.checkpoint import Checkpoint

# Up to so many clients, every coalition is trained. Above, so many trainings are spent.
_MOST_EXACT, _TRAININGS = 6, 10
# A linear model is quick enough to be cross-validated so many times.
_REPEATS = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """The flags for what is valued."""

    data: str | None = None
    """A CSV, Excel or Parquet table with a column for the client; a folder with a table for each
    client; or images with their own clients, as CLIENT/CLASS/IMAGE or an .npz."""
    client_column: str | None = None
    """The column of client names. The default is "client" or "client_id", or each file's name."""
    label_column: str = "label"
    """The column of what is to be predicted."""
    validation: Path | None = None
    """A table of rows to score the models on. The default is to use the clients' own rows."""
    predictions: Path | None = None
    """In place of --data: a folder with the validation predictions of models trained elsewhere.
    It has a table for each client's own model, one named joint, and any such as A+B; and two more
    named labels and sizes."""
    outputs: str = "auto"
    """What a classifier's predictions are: probabilities, percent or logits. auto goes by range."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Value(Resuming, Reading, Learning, Budget, Output, Source):
    """Tell what each client's data was worth, and share out a budget, from a table or images."""

    metric: str | None = None
    """auroc (the default for two classes), accuracy (for more), balanced-accuracy, macro-f1 or
    negative-loss; for a regression, r2 (the default) or negative-squared-error."""
    trainings: float | None = None
    """The budget, in trainings on everybody's rows: at least 2. By default up to six clients get
    exact values, and more get 10."""
    repeats: int | None = None
    """Train each coalition so many times, with other folds and seeds: 5 for a linear model that is
    cross-validated, and else 1."""
    baseline: float | None = None
    """The score with nobody's data. The default is the best constant guess's."""
    rows: bool = False
    """Value each row too, in rows.csv."""
    seed: int = 0
    """Fixes the held-out rows and the training."""


@programs.kept()
def main(options: Value) -> None:
    """Value the clients, and write the folder."""
    _check(options)
    folder.check_out(options)
    if options.predictions:
        return _from_predictions(options)
    rows = consortium.load(options)
    options = _settled(options, rows)
    scored, how = folds.split(rows, options.seed)
    about = {"learner": options.describe_learner(rows), "validation_is": how}
    console.say(f"Learner: {about['learner']}")
    console.say(f"Validation: {sum(len(fold.validation) for fold in scored):,} rows. {how}")
    with folder.resumable("value", options, rows) as (out, figures, checkpoint):
        with console.brief_warnings():
            result = ClientValues.of(_study(options, rows, checkpoint))
            if options.rows:
                about |= row_values.write(options, rows, out)
        consortium.write(rows, out)
        doubts = *result.about.failed_checks, *rows.doubts
        if shared := (rows.left_out["why"] == duplicates.SHARED).sum():
            doubts += (f"{shared:,} rows earn nothing because another client holds them too",)
        notes = *rows.notes, *rows.losses()
        facts = {"class_names": rows.class_names, "notes": notes, "failed_checks": doubts}
        figures |= _write(options, result, rows.name, out, **about, **facts)


def _check(options: Value) -> None:
    """Refuse what can be refused without the data."""
    if bool(options.data) == bool(options.predictions):
        raise InputError("pass either --data or --predictions")
    options.check_reading()
    options.check_learning()
    options.check_budget("whole-run")
    check_choice("--metric", (options.metric or "accuracy").lower(), METRICS)
    check_choice("--outputs", options.outputs, outputs.KINDS)
    check_study(1, 2 if options.trainings is None else options.trainings, "--trainings")
    check_count("--repeats", 1 if options.repeats is None else options.repeats)
    check_seed(options.seed)
    if not math.isfinite(options.baseline or 0):
        raise InputError(f"--baseline must be finite, not {options.baseline}")
    training = "rows", "repeats", *(field.name for field in dataclasses.fields(Learning))
    for name in training if options.predictions else ():
        if getattr(options, name):
            raise InputError(
                f"--{name.replace('_', '-')} is for --data: --predictions trains nothing"
            )


def _settled(options: Value, rows: Rows) -> Any:
    """The flags, with the defaults that these rows call for."""
    learning, count = options.learning_for(rows), len(np.unique(rows.owners[~rows.held]))
    trainings = options.trainings or (
        max(2 ** (count - 1), 2) if count <= _MOST_EXACT else _TRAININGS
    )
    check_study(count, trainings, "--trainings")
    quick = learning["learner"] == "linear" and folds.is_small(rows)
    chosen = {
        "metric": metric_for(options.metric, len(rows.class_names)),
        "trainings": float(trainings),
        "repeats": options.repeats or (_REPEATS if quick else 1),
    }
    return dataclasses.replace(options, **learning, **chosen)


def _study(options: Any, rows: Rows, checkpoint: Checkpoint) -> WholeRunStudy:
    """Train what the study asks for. A coalition's outputs are those of all its folds together."""
    first = folds.split(rows, options.seed)[0]
    scored = np.sort(np.concatenate([fold.validation for fold in first]))
    trained = np.unique(np.concatenate([fold.training for fold in first]))
    sizes = np.bincount(rows.owners[trained], minlength=len(rows.clients))
    # A regression's scores ignore a shift, and float32 would lose the digits of targets far from 0.
    shift = rows.y.mean() if rows.regression else 0
    study = WholeRunStudy(
        sizes,
        rows.y[scored] - shift,
        jax.random.key(options.seed),
        trainings=options.trainings,
        metric=METRICS[options.metric].metric,
        outputs="values" if rows.regression else "probabilities",
        baseline=options.baseline,
        seeds=options.repeats,
        ids=rows.clients,
        checkpoint=checkpoint.within("study"),
    )
    stopping.expect_saves()
    total = math.ceil(min(options.trainings, 2 ** (np.count_nonzero(sizes) - 1)) * options.repeats)
    with console.progress_bar("training", total, int(study.spent)) as advance:

        def on_progress(trainings: float) -> None:
            advance(options.learner, trainings / len(first))

        for repeat in range(options.repeats):
            parts, learners = folds.split(rows, options.seed, repeat)[0], []
            order = np.argsort(np.concatenate([fold.validation for fold in parts]))
            while len(wanted := study.ask(seed=repeat)):
                learners = learners or [
                    options.learner_for(
                        rows,
                        fold,
                        (options.seed + repeat * 2654435761) % 2**32,
                        checkpoint.within(f"fold-{repeat}-{number}"),
                        on_progress,
                    )
                    for number, fold in enumerate(parts)
                ]
                for members, *found in zip(
                    wanted, *(each(wanted) for each in learners), strict=True
                ):
                    study.tell(members, np.concatenate(found)[order] - shift, seed=repeat)
                    stopping.stop_if_asked()
        advance("done", total)
    return study


def _from_predictions(options: Value) -> None:
    given = predictions.read(options)
    options = dataclasses.replace(
        options, metric=metric_for(options.metric, len(given.class_names))
    )
    study = given.study(options)
    with folder.resumable("value", options, given) as (out, figures, _):
        with console.brief_warnings():
            result = ClientValues.of(study)
        about = {"learner": "Models that were trained elsewhere", "notes": given.notes}
        figures |= _write(options, result, given.name, out, **about, class_names=given.class_names)
        predictions.advise(study, out)


def _write(options: Value, result: ClientValues, name: str, out: Path, **facts: Any) -> Any:
    """Write the values and the payouts, say them, and return the headline figures."""
    result = dataclasses.replace(result, about=dataclasses.replace(result.about, **facts))
    whole_run.write(result, name, out)
    result.about.write(out)
    table, paid = whole_run.values(result), {}
    if options.budget is not None:
        paid["payout"] = result.payouts(options.budget).map("{:,.2f}".format).set_axis(table.index)
    console.show_best_and_worst(table, "What each client's data was worth", each=15, **paid)
    retraining.conclude(result)
    options.pay("whole-run", result.ids, result.values, out)
    return {"baseline": result.about.baseline, "joint": result.about.joint}
