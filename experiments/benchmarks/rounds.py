"""One round of training plus DuoShapley, beside the PyTorch loop on the same device."""

import dataclasses
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import timing
import torch
import torch_loop
from flax import linen as nn

import fedjax_value as fv
from fedjax_value.cli import launch
from fedjax_value.commands.federation import Federation, federate
from fedjax_value.core.checks import check_choice
from fedjax_value.core.trees import take

RATE, TAU, GAMMA = 0.05, 0.3, 0.1


@dataclasses.dataclass(frozen=True)
class Rounds(timing.Data):
    """Time a round of training plus DuoShapley."""

    users: int = 50
    repeats: int = 3
    tables: tuple[str, ...] = ("cnn", "mlp", "own", "scaling", "selection")
    """Which tables to measure. There is also fedjax, for a plain round beside FedJAX's."""
    peer: Path | None = None
    """For that, the Python of an environment with fedjax."""
    channels_last: bool = False
    """For the CNN, time only PyTorch's faster layout."""
    after: int = 0
    """For the CNN, train so many rounds first. A trained model lets Duo skip more rows."""


class OwnCNN(nn.Module):
    """The paper's CNN as a user would write it."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in (32, 64):
            x = nn.max_pool(nn.relu(nn.Conv(width, (5, 5), padding="VALID")(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(512)(x.reshape(len(x), -1))))


def setup(dataset: fv.Dataset, model: str, users: int) -> Federation:
    split = functools.partial(fv.dirichlet_partition, num_clients=users, concentration=GAMMA)
    return federate(dataset, model, split, seed=0)


def trained(f: Federation, rounds: int) -> Federation:
    fed = fv.fedavg(f.apply, learning_rate=RATE, batch_size=64, local_epochs=1)
    run = fv.simulate(fed, f.params, f.clients, f.key, rounds=rounds)
    return dataclasses.replace(f, params=run.params)


def duo(apply: Any, validation: Any, round: fv.Round) -> fv.Estimate:
    game = fv.RoundGame(apply, round.params, round.updates, round.sizes, validation)
    return fv.duo_shapley(game, tau=TAU)


def against_torch(
    f: Federation, batch_size: int, repeats: int, log: timing.Compilations, both: bool = True
) -> Any:
    fed = fv.fedavg(f.apply, learning_rate=RATE, batch_size=batch_size, local_epochs=1)
    state = fed.init(f.params, f.key)

    def ours() -> tuple[fv.State, fv.Round, fv.Estimate]:
        after, round = fed.step(state, f.clients)
        return after, round, duo(f.apply, f.validation, round)

    before = log.seconds
    _, round, estimate = ours()
    compiling = log.seconds - before
    start, sizes = torch_loop.vector(f.params), torch.tensor(np.asarray(round.sizes, "f4"))
    updates = torch.stack([torch_loop.vector(take(round.updates, i)) for i in range(len(sizes))])

    jobs = {"fedjax_value": ours}
    for name, channels_last in {"PyTorch": False, "PyTorch, channels-last": True}.items():
        loop = torch_loop.Loop(f.params, channels_last)
        if not (loop.convolves if channels_last else both):
            continue
        model, weights = start.to(loop.device), sizes.to(loop.device)
        clients, validation = loop.clients(f.clients), loop.tensors(*f.validation)
        loop.train(model, clients[:2], RATE, batch_size)
        loop.accuracy(model, validation)
        jobs[name] = functools.partial(
            loop.round, model, clients, weights, validation, RATE, batch_size, TAU
        )
        check = functools.partial(
            loop.duo, model, updates.to(loop.device), weights, validation, TAU
        )

    times, gap = timing.race(jobs, repeats), np.abs(check() - estimate.values).max()
    print(f"\nFrom the same updates, PyTorch's values differ from ours by at most {gap:.1e}.")
    return [
        {
            "loop": name,
            "seconds a round": time,
            "÷ ours": time / times["fedjax_value"],
            "compiling, once (s)": compiling if name == "fedjax_value" else np.nan,
        }
        for name, time in times.items()
    ]


def against_fedjax(f: Federation, batch_size: int, repeats: int, peer: Path | None) -> Any:
    if peer is None:
        raise fv.InputError("the table fedjax needs --peer")
    fed = fv.fedavg(f.apply, learning_rate=RATE, batch_size=batch_size, local_epochs=1)
    layers, weights = f.params["params"], []
    for name in sorted(name for name in layers if name[0].isupper()):
        bias = layers[name.replace("Conv", "bias")] if "Conv" in name else layers[name]["bias"]
        weights += [layers[name]["kernel"], bias]
    script = Path(__file__).parents[1] / "common/fedjax_peer.py"
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, *weights, x=f.clients.x, y=f.clients.y, offsets=f.clients.offsets)
        command, pipe = [peer, script, file.name, str(batch_size)], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as child:

            def theirs() -> float:
                print(file=child.stdin, flush=True)
                return float(child.stdout.readline())

            ours = functools.partial(fed.step, fed.init(f.params, f.key), f.clients)
            jobs = {"fedjax_value": ours, "FedJAX": theirs}
            timing.race(jobs, 1)
            times = timing.race(jobs, repeats)
    model = "CNN" if "Conv_0" in layers else "MLP"
    return {"model": model, **times, "FedJAX ÷ ours": times["FedJAX"] / times["fedjax_value"]}


def own_model(f: Federation, repeats: int, log: timing.Compilations) -> Any:
    own, clients = OwnCNN(), f.clients.subset(range(6))
    jobs = {}
    for name, apply, params in [
        ("built-in CNN", f.apply, f.params),
        ("a user's `flax.linen.Conv` CNN", own.apply, own.init(f.key, clients.x[:1])),
    ]:
        fed = fv.fedavg(apply, learning_rate=RATE, batch_size=64, local_epochs=1)
        state = fed.init(params, f.key)
        jobs[name] = functools.partial(fed.train, state, clients)
        jobs[f"{name}, inside `jax.jit`"] = functools.partial(jax.jit(fed.train), state, clients)
    for job in jobs.values():
        log.warm(job)
    times = timing.race(jobs, repeats)
    return [
        {
            "model": name,
            "µs a sample": 1e6 * time / clients.num_samples,
            "÷ built-in": time / times["built-in CNN"],
        }
        for name, time in times.items()
    ]


def scaling(dataset: fv.Dataset, users: int, repeats: int, log: timing.Compilations) -> Any:
    rows = []
    for model, counts in {"mlp": (users, 10 * users), "cnn": (users // 10, users)}.items():
        jobs, late = {}, {}
        for count in counts:
            f = setup(dataset, model, count)
            fed = fv.fedavg(f.apply, learning_rate=RATE, batch_size=64, local_epochs=1)
            value = functools.partial(duo, f.apply, f.validation)
            if model == "mlp":
                run = fv.simulate(
                    fed,
                    f.params,
                    f.clients,
                    f.key,
                    rounds=10,
                    value=lambda round, _, value=value: value(round),
                    on_round=lambda _: log.count,
                )
                late[count] = run.history[-1].notes - run.history[0].notes
            jobs[count] = functools.partial(value, fed.train(fed.init(f.params, f.key), f.clients))
            log.warm(jobs[count])
        times = timing.race(jobs, repeats * (3 if model == "mlp" else 1))
        rows += [
            {
                "model": model,
                "users": count,
                "Duo, seconds": time,
                "÷ the smaller": time / times[counts[0]],
                "compilations in rounds 1 to 9": late.get(count, ""),
            }
            for count, time in times.items()
        ]
    return rows


def selection(f: Federation) -> Any:
    """Rounds in which a fifth of the users train, against those in which all do."""
    fed, policy = fv.fedavg(f.apply), fv.policies.duo_selection(every=3)
    run = fv.simulate(
        fed,
        f.params,
        f.clients,
        f.key,
        rounds=15,
        value=lambda round, key: fv.random_values(f.game(round), key),
        policy=policy,
        on_round=lambda report: float(report.round.sizes.sum()) / f.clients.num_samples,
    )
    rounds = [(entry.notes, entry.seconds) for entry in run.history[3:]]  # The first compile.
    everybody = np.mean(rounds[::3], 0)
    chosen = np.mean([round for number, round in enumerate(rounds) if number % 3], 0)
    return [
        {
            "who trains": who,
            "share of the samples": share,
            "seconds": time,
            "÷ all": time / everybody[1],
        }
        for who, (share, time) in {"all": everybody, "a fifth": chosen}.items()
    ]


def main(options: Rounds) -> None:
    timing.show_machine()
    dataset, log = options.dataset(), timing.Compilations()
    users, repeats = options.users, options.repeats
    print(f"torch {torch.__version__}; data: {dataset.name}; {users} users")
    tables = {
        "cnn": lambda: against_torch(
            trained(setup(dataset, "cnn", users), options.after),
            64,
            repeats,
            log,
            not options.channels_last,
        ),
        "mlp": lambda: against_torch(setup(dataset, "mlp", users), 10, 3 * repeats, log),
        "fedjax": lambda: [
            against_fedjax(setup(dataset, model, users), batch_size, repeats, options.peer)
            for model, batch_size in {"mlp": 10, "cnn": 64}.items()
        ],
        "own": lambda: own_model(setup(dataset, "cnn", users), repeats, log),
        "scaling": lambda: scaling(dataset, users, repeats, log),
        "selection": lambda: selection(setup(dataset, "mlp", users)),
    }
    for name in options.tables:
        check_choice("--tables", name, tables)
    for name in options.tables:
        timing.show(name, tables[name]())


if __name__ == "__main__":
    launch(Rounds, main)
