"""From a training rule to its rounds' games, and to a valuation of them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from fedjax_value.core.execution import Execution
from fedjax_value.core.metrics import Metric, accuracy
from fedjax_value.core.objective import as_validation
from fedjax_value.core.round import Estimate, Round
from fedjax_value.games.base import require
from fedjax_value.games.round import RoundGame
from fedjax_value.training import signatures
from fedjax_value.training.checkpoint import fingerprint
from fedjax_value.training.fedavg import FedAvg
from fedjax_value.valuation import methods
from fedjax_value.valuation.protocol import Valuation


def round_game(
    fed: FedAvg,
    round: Round,
    validation: Any,
    metric: Metric = accuracy,
    *,
    execution: Execution | None = None,
) -> RoundGame:
    """A round's game, with the server's real step.

    v(S) is the metric of the model that the server would have made of the updates of S alone, from
    its present state. v(∅) is that of the model before the round. So the Shapley values sum to the
    round's real gain, also under a server optimiser, unless a policy weighs the clients otherwise.
    `execution` is by default that of `fed`.
    """
    parts = fed.local.model, round.params, round.sent, round.sizes, validation
    execution = execution or fed.local.execution
    return RoundGame(*parts, metric=metric, execution=execution, server_step=fed.server_step(round))


def valued_by(
    method: str | Callable[..., Estimate],
    fed: FedAvg,
    validation: Any,
    metric: Metric = accuracy,
    **options: Any,
) -> Valuation:
    """A `value=` for `fv.simulate`: a method, with its `options`, on each `round_game`.

    The method is a name, or a function such as `fv.duo_shapley`. Your own is `f(game)` or
    `f(game, key)`, and gives an `fv.Estimate`.

    >>> import jax, numpy as np, optax, fedjax_value as fv
    >>> x, y = np.eye(2), np.arange(2)
    >>> clients = fv.Clients.from_arrays([(x, y), (x[:1], y[:1])])
    >>> fed = fv.fedavg(lambda w, x: x @ w, server_optimizer=optax.adam(0.1))
    >>> value = fv.valued_by("exact", fed, (x, y), fv.negative_loss)
    >>> run = fv.simulate(fed, np.zeros((2, 2)), clients, jax.random.key(0), rounds=3, value=value)
    >>> gain = fv.negative_loss(x @ run.params, y) - fv.negative_loss(0 * x, y)
    >>> print(f"{run.ledger.total.sum():.3f} {gain:.3f}")
    0.255 0.255
    """
    method = next((name for name, m in methods.METHODS.items() if m.fn is method), method)
    if callable(method):
        declared = methods.Method(name=getattr(method, "__name__", "given"), fn=method)
    else:
        declared = methods.named("method", method, "update", "updates")
    declared.check(1, options)
    validation, local = as_validation(validation), fed.local
    if fed.server_optimizer is not None and "linear" in declared.needs:
        require((), declared.name, "linear")
    given = inspect.signature(declared.fn).bind_partial(None, **options)
    given.apply_defaults()
    seen = given.arguments | options | {"method": method, "metric": metric}
    settings = {"method": type(method).__name__} | signatures.described(**seen)
    settings["validation"] = fingerprint(validation)
    if declared.question == "updates":
        options["moving"] = lambda w: local.model.moving_part(w, validation[0], local.batch_size)
    game = functools.partial(round_game, fed, validation=validation, metric=metric)
    return dataclasses.replace(declared.valuation(game, **options), settings=settings)
