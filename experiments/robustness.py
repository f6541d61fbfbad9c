"""Ripple Shapley's Figure 2: every aggregation policy under every corruption. See `--help`."""

import dataclasses
import functools
from typing import Any

from common import curves, federations, study

import fedjax_value as fv
from fedjax_value.cli import federation, launch
from fedjax_value.cli.federation import federate
from fedjax_value.cli.options import BY_ROUND, names, with_preset
from fedjax_value.core.checks import check_choice
from fedjax_value.core.flags import check_flags

PRESETS = {"quick": {"rounds": 20, "model": "mlp"}, "paper": {"rounds": 100, "data": "mnist"}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Robustness(federation.Training, study.Study):
    """Train under each scenario with each policy, and compare test accuracy with FedAvg's.

    The paper preset takes the MLP for grey images and small-cnn for colour ones, such as CIFAR-10.
    """

    scenarios: tuple[str, ...] = tuple(federations.SCENARIOS)[:7]
    """Also noisy-users, and the free riders zero-updates, copied-updates and stale-updates. Join
    names with + to compose them, as in long-tail+closed-set."""
    policies: tuple[str, ...] = tuple(name for name in federations.POLICIES if "mixed" not in name)
    """Also s-fedavg-mixed, with Ripple's weights. POLICY:METHOD drives a policy by the values of
    one of duo.py's methods, as in ripple:surrogate."""
    users: int = 100
    """Clients, each with two label-sorted shards."""
    participation: float = 0.1
    """The share of the clients in each round."""
    learning_rate: float = 0.01
    """The rate of local SGD."""
    batch_size: int = 10
    """Samples in a local step."""
    local_epochs: int = 5
    """Passes over a client's data in each round."""


def checked(given: Robustness) -> Any:
    options = with_preset(given, PRESETS)
    check_flags(options)
    scenarios, policies = names(options.scenarios), names(options.policies)
    for part in "+".join(scenarios).split("+"):
        check_choice("--scenarios", part, federations.SCENARIOS)
    for rule, _, method in (name.partition(":") for name in policies):
        check_choice("--policies", rule, federations.POLICIES)
        if method:
            check_choice(f"the method after {rule}:", method, BY_ROUND)
            if not federations.POLICIES[rule][1]:
                raise fv.InputError(f"the policy {rule} takes no values, so drop :{method}")
    return dataclasses.replace(options, scenarios=scenarios, policies=policies)


def main(given: Robustness) -> None:
    options = checked(given)
    dataset, store = study.begin("robustness", options, "scenarios", "policies")
    model = options.model or ("small-cnn" if dataset.x_train.shape[3:] == (3,) else "mlp")

    @functools.lru_cache(1)
    def federation(seed: int, scenario: str) -> Any:
        split = functools.partial(fv.shard_partition, num_clients=options.users)
        clean = federate(dataset, model, split, seed, samples=options.samples, unit_pixels=True)
        fed = options.fedavg(clean, options.participation)
        return fed, *federations.corrupted(clean, fed, seed, *scenario.split("+"))

    def run(scenario: str, policy: str, seed: int) -> Any:
        fed, f, applied = federation(seed, scenario)
        hooks = federations.hooks(policy, f, options.participation) | {"corrupt": applied.corrupt}
        return study.trained(fed, f, options.rounds, checkpoint=store.checkpoint, **hooks)

    jobs = study.grid(scenario=options.scenarios, policy=options.policies, seed=options.seeds)
    summary, rounds = store.complete(jobs, run, together=("seed", "scenario"))
    title = f"Aggregation policies, {model} on {dataset.name}"
    line = "round", "test_accuracy", "policy"
    smooth = max(1, options.rounds // 10)
    curves.panels(rounds, store.file("accuracy.png"), title, ["scenario"], line, smooth=smooth)
    store.finish(summary, "scenario", "policy")


if __name__ == "__main__":
    launch(Robustness, main)
