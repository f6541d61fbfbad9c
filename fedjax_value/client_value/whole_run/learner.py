"""A study of any learner that knows its clients by name, trained in turn or on an executor."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import numpy as np
from jaxtyping import Array

from fedjax_value.client_value.whole_run.study import TrainingError, WholeRunStudy
from fedjax_value.client_value.whole_run.task import Task
from fedjax_value.core import metrics
from fedjax_value.core.checks import InputError, ValuationWarning


class LearnerStudy(WholeRunStudy):
    """The study of `fv.value_learner`, which has the arguments. Its `train` is given names."""

    def __init__(
        self,
        sizes: Any,
        y_val: Any,
        key: Array,
        metric: metrics.Metric,
        *,
        outputs: str | None,
        classes: Any,
        x_val: Any,
        start: Any,
        **settings: Any,
    ) -> None:
        if not hasattr(sizes, "items"):
            raise InputError('sizes is a dict by name, such as {"north": 900, "south": 400}')
        ids, counts = [name for name, _ in sizes.items()], [count for _, count in sizes.items()]
        if np.asarray(counts).dtype.kind not in "iuf":
            raise InputError(f"sizes must be numbers of samples, not {counts!r:.60}")
        self.task = task = Task(y_val, x_val, metric, outputs, classes)
        settings |= {"metric": task.metric, "outputs": task.kind, "ids": ids}
        try:
            start = None if start is None else task.outputs(start)
        except InputError as error:
            raise InputError(f"the starting model: {error}") from None
        x_val = x_val if task.per_token else None
        super().__init__(counts, task.y, key, x_val=x_val, start=start, **settings)
        for name in (name for name, size in zip(self.ids, self.sizes, strict=True) if not size):
            text = f"client {name!r} excluded for having no samples"
            warnings.warn(text, ValuationWarning, stacklevel=3)

    def complete(
        self,
        train: Callable[..., Any],
        executor: futures.Executor | None = None,
        on_progress: Callable[[float], Any] = lambda trainings: None,
    ) -> None:
        """Call `train` on every coalition that is asked for, a batch at a time on an `executor`."""
        if not (executor is None or hasattr(executor, "submit")):
            raise InputError(f"executor is a concurrent.futures.Executor, not {executor!r:.40}")
        for seed in range(self.seeds):
            while len(wanted := self.ask(seed=seed)):
                names = ([self.ids[place] for place in np.flatnonzero(mask)] for mask in wanted)
                jobs = [_job(train, own, seed, self.seeds) for own in names]
                failures: list[TrainingError] = []
                for number, result in _finished(jobs, executor, failures):
                    try:
                        self._enter(wanted[number], result, seed)
                        on_progress(wanted[number] @ self.sizes / self.sizes.sum())
                    except TrainingError as error:
                        failures.append(error)
                for first in failures[:1]:  # Made anew, to count the trainings that ended later.
                    raise self._failure(first.members, first.cause) from first.__cause__

    def _enter(self, members: np.ndarray, result: Callable[[], Any], seed: int) -> None:
        doing = "train"
        try:
            given, doing = result(), "its model"
            found = self.task.outputs(given, self.kind if self._scorer else None)
        except Exception as error:  # The user's code can raise anything.
            ours = isinstance(error, InputError) and doing != "train"
            cause = str(error) if ours else f"{doing} raised {type(error).__name__}: {error}"
            raise self._failure(members, cause) from error
        self.tell(members, found, seed=seed)


def _job(train: Any, names: list[Any], seed: int, seeds: int) -> functools.partial:
    """The call, in a form that a process can be sent. Only a `train` that wants a seed gets it."""
    if not callable(train):
        raise InputError(f"train is a function of a list of names, not {train!r:.40}")
    for other in [*inspect.signature(train).parameters.values()][1:]:
        required = other.default is other.empty and other.kind < other.VAR_POSITIONAL
        if other.name == "seed" and other.kind != other.POSITIONAL_ONLY:
            wanted = other.default is other.empty or seeds > 1
            return functools.partial(train, names, **{"seed": seed} if wanted else {})
        if required or (seeds > 1 and other.kind == other.VAR_POSITIONAL):
            return functools.partial(train, names, seed)
    if seeds > 1:
        raise InputError(f"with seeds={seeds}, train must take a seed: train(names, seed)")
    return functools.partial(train, names)


def _finished(
    jobs: list[Any], executor: futures.Executor | None, failures: list[Any]
) -> Iterator[tuple[int, Callable[[], Any]]]:
    """Each job's number, and a function for its result. After a failure, no other job begins."""
    if executor is None:
        yield from ((number, job) for number, job in enumerate(jobs) if not failures)
        return
    pending = {executor.submit(job): number for number, job in enumerate(jobs)}
    try:
        # The first may be everybody's, whose outputs set the form for the others'.
        ready = [next(iter(pending))]
        while pending:
            for future in ready:
                yield pending.pop(future), future.result
            if failures:
                pending = {future: n for future, n in pending.items() if not future.cancel()}
            done = futures.wait(pending, return_when=futures.FIRST_COMPLETED).done
            ready = sorted(done, key=pending.__getitem__)
    finally:
        for future in pending:
            future.cancel()
