"""The declared methods on the command line: their flags, and several of them in one run."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import tyro
from jaxtyping import Array

from fedjax_value.core.checks import check_choice
from fedjax_value.core.round import Estimate, Round
from fedjax_value.valuation.methods import METHODS, answering
from fedjax_value.valuation.protocol import Valuation

_OF_CLIENTS = answering("data", "update", "updates")
_OPTIONS = {option.flag: option for method in _OF_CLIENTS.values() for option in method.options}


def _flag(name: str) -> tuple[str, Any, Any]:
    option = _OPTIONS[name]
    users = ", ".join(method.name for method in _OF_CLIENTS.values() if option in method.options)
    described = tyro.conf.arg(help=f"{users}: {option.help}")
    return name, Annotated[option.type, described], option.default


Settings: Any = dataclasses.make_dataclass(
    "Settings", map(_flag, _OPTIONS), frozen=True, kw_only=True
)
"""The methods' own flags."""


def _run(name: str, game: Any, key: Array, s: Any) -> Estimate:
    return METHODS[name](game, key, **METHODS[name].arguments(s))


BY_ROUND = {name: functools.partial(_run, name) for name in answering("update")}
"""`method(game, key, settings)` for each method that values one round."""


def check(names: Sequence[str], settings: Any, num_clients: int) -> None:
    """Refuse, before any training, a method that is unknown or cannot value so many clients."""
    for name in names or [""]:
        check_choice("--method", name, _OF_CLIENTS)
    for flag, option in _OPTIONS.items():
        if getattr(settings, flag) is not None:
            option.check(f"--{flag.replace('_', '-')}", getattr(settings, flag))
    for name in names:
        METHODS[name].limit(num_clients, **METHODS[name].arguments(settings))


def together(names: Sequence[str], settings: Any, game: Callable[[Round], Any]) -> Valuation:
    """Several methods as one valuation, less those that retrain. `game` builds a round's game.

    Its result is a pair of dicts: the estimates that are known only at the end, and the seconds
    that each method took.
    """
    parts = {
        name: method.valuation(game, **method.arguments(settings))
        for name in names
        if (method := METHODS[name]).question != "data"
    }

    def init(params: Any, ids: Any) -> Any:
        return dict.fromkeys(names, 0.0), {name: p.init(params, ids) for name, p in parts.items()}

    def timed(seconds: dict[str, float], work: Callable[[str], Any]) -> tuple[Any, Any]:
        found, seconds = {}, dict(seconds)
        for name in parts:
            began = time.perf_counter()
            found[name] = jax.block_until_ready(work(name))
            seconds[name] += time.perf_counter() - began
        return found, seconds

    def update(state: Any, round: Round, key: Array) -> tuple[Any, dict[str, Estimate]]:
        jax.block_until_ready(round)  # Or the first method's time would include the training's.
        found, seconds = timed(state[0], lambda n: parts[n].update(state[1][n], round, key))
        estimates = {name: pair[1] for name, pair in found.items() if pair[1] is not None}
        return (seconds, {name: pair[0] for name, pair in found.items()}), estimates

    def finalize(state: Any) -> tuple[dict[str, Estimate], dict[str, float]]:
        found, seconds = timed(state[0], lambda name: parts[name].finalize(state[1][name]))
        return {name: last for name, last in found.items() if last is not None}, seconds

    return Valuation(init, update, finalize, settings={"method": " ".join(names)})
