"""How the clients trained, as far as it can be told without their shuffles."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import optax

from fedjax_value.core.checks import InputError, check_choice, check_count, check_range

OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "adam": optax.adam,
    "adamw": functools.partial(optax.adamw, weight_decay=0.01),
}
"""By name, with PyTorch's defaults."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """The arguments of `fv.value_samples` that describe local training.

    `optimizer` is an Optax transformation, or a function from the rate to one.
    """

    learning_rate: Any
    batch_size: int
    local_epochs: int
    optimizer: Any

    @classmethod
    def of(cls, learning_rate: Any, batch_size: int, local_epochs: int, optimizer: Any) -> "Rule":
        """From the user's arguments, checked."""
        counts = check_count("batch_size", batch_size), check_count("local_epochs", local_epochs)
        if not callable(learning_rate):
            check_range("learning_rate", learning_rate, 0, open_low=np.ndim(learning_rate) == 0)
        return cls(learning_rate, *counts, _optimizer(optimizer))

    def settings(self) -> dict[str, Any]:
        """What can be written down of it."""
        names = [name for name, known in OPTIMIZERS.items() if known is self.optimizer]
        rate = (
            "a schedule"
            if callable(self.learning_rate)
            else np.asarray(self.learning_rate).tolist()
        )
        return {
            "learning_rate": rate if callable(self.optimizer) else None,
            "batch_size": self.batch_size,
            "local_epochs": self.local_epochs,
            "optimizer": names[0] if names else "one of Optax's",
        }

    def rate(self, round: int) -> np.float32:
        """The learning rate of a round."""
        given = self.learning_rate
        if not callable(given) and np.ndim(given) and round >= len(given):
            raise InputError(f"learning_rate has {len(given)} rates, and none for round {round}")
        rate: Any = given(round) if callable(given) else given[round] if np.ndim(given) else given
        return np.float32(rate)


def _optimizer(given: Any) -> Any:
    if isinstance(given, type) and given.__module__.startswith("torch.optim"):
        given = given.__name__
    if given is None or isinstance(given, str):
        check_choice("optimizer, if not Optax's,", name := (given or "sgd").lower(), OPTIMIZERS)
        return OPTIMIZERS[name]
    if not callable(given) and not isinstance(given, optax.GradientTransformation):
        raise InputError(
            f"optimizer is one of {', '.join(OPTIMIZERS)}, or one of Optax's such as "
            f"optax.sgd(0.1, momentum=0.8), not a {type(given).__name__}"
        )
    return given
