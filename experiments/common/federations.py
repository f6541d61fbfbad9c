"""How the scripts set up a federation: its split, its corruptions and its aggregation policy."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from fedjax_value import policies
from fedjax_value.cli import federation, options
from fedjax_value.cli.federation import Federation, federate
from fedjax_value.core.round import Round
from fedjax_value.data import scenarios
from fedjax_value.data.partitions import dirichlet_partition
from fedjax_value.data.sources import Dataset
from fedjax_value.training.fedavg import FedAvg
from fedjax_value.training.history import Report
from fedjax_value.training.loop import simulate
from fedjax_value.training.valuation import Policy

SCENARIOS: dict[str, Callable[[Any], scenarios.Corruption | None]] = {
    "clean": lambda train: None,
    "long-tail": lambda train: scenarios.long_tail(),
    "open-set": lambda train: scenarios.open_set(),
    "closed-set": lambda train: scenarios.closed_set(),
    "data-noise": lambda train: scenarios.data_noise(),
    "gradient-poisoning": lambda train: scenarios.gradient_poisoning(),
    "label-flips": lambda train: scenarios.label_flips(),
    "noisy-users": lambda train: scenarios.noisy_users(0.25),
    "zero-updates": lambda train: scenarios.free_riders("zero"),
    "copied-updates": lambda train: scenarios.free_riders("copied"),
    "stale-updates": lambda train: scenarios.free_riders("stale", train=train),
}

POLICIES: dict[str, tuple[Callable[[Federation, float], Policy], str | None]] = {
    "fedavg": (lambda f, share: Policy(), None),
    "fedprox": (lambda f, share: policies.fedprox(), None),
    "s-fedavg": (lambda f, share: policies.s_fedavg(participation=share), "fedsv"),
    "s-fedavg-mixed": (lambda f, share: policies.s_fedavg(participation=share, mix=0.5), "fedsv"),
    "fedsv": (lambda f, share: policies.fedsv(), "complementary"),
    "afedsv": (lambda f, share: policies.afedsv(participation=share), "complementary"),
    "afedsv+": (lambda f, share: policies.afedsv_plus(participation=share), "complementary"),
    "ripple": (lambda f, share: policies.ripple_weights(), "first-order"),
    "fitted": (lambda f, share: policies.fitted(f.apply, f.validation), None),
}
"""Each policy, given the federation and the participation; and the method whose values it takes."""

_S_FEDAVG = options.Settings(permutations=10)


def dirichlet(
    dataset: Dataset, model: str, users: int, gamma: float, seed: int = 0, **options: Any
) -> Federation:
    """The data split over `users` by a Dirichlet draw. `options` are those of `federate`."""
    split = functools.partial(dirichlet_partition, num_clients=users, concentration=gamma)
    return federate(dataset, model, split, seed, **options)


def fedavg(f: Federation, **changes: Any) -> FedAvg:
    """DuoShapley's training, at rate 0.05 and batch 64 for one local epoch, with any `changes`."""
    return federation.Training(**changes).fedavg(f)


def at_rounds(
    fed: FedAvg, f: Federation, rounds: Sequence[int], measure: Callable[[Round], Any], **hooks: Any
) -> list[Any]:
    """Train once with these hooks, and `measure` each of the given rounds."""

    def on_round(report: Report) -> Any:
        return measure(report.round) if int(report.round.index) in rounds else None

    start = fed, f.params, f.clients, f.key
    run = simulate(*start, rounds=max(rounds) + 1, on_round=on_round, **hooks)
    return [run.history[number].notes for number in rounds]


def corrupted(
    f: Federation, fed: FedAvg, seed: int, *steps: str | scenarios.Corruption
) -> tuple[Federation, scenarios.Scenario]:
    """The federation after these corruptions, which may be given by name."""
    train = functools.partial(fed.train, fed.init(f.params, f.key))
    made = [SCENARIOS[step](train) if isinstance(step, str) else step for step in steps]
    key = jax.random.fold_in(jax.random.key(seed), 2**31)
    scenario = scenarios.build(
        key, f.clients, *filter(None, made), num_classes=f.dataset.num_classes
    )
    validation, test = scenario.held_out(*f.validation), scenario.held_out(*f.test)
    changes = {"clients": scenario.clients, "rows": f.rows[scenario.rows]}
    return dataclasses.replace(f, validation=validation, test=test, **changes), scenario


def hooks(name: str, f: Federation, participation: float) -> dict[str, Any]:
    """`simulate`'s `policy` and `value` by name. "POLICY:METHOD" gives it another's values."""
    policy, _, method = name.partition(":")
    make, default = POLICIES[policy]
    settings = options.Settings() if method else _S_FEDAVG
    value = options.together([method or default], settings, f.game) if default else None
    return {"policy": make(f, participation), "value": value}
