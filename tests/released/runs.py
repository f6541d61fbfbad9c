"""Runs whose folders and checkpoints a release wrote, for later releases to open.

To add a release's, run this file in an empty folder, with that release first on the path:
`PYTHONPATH=RELEASE python runs.py NAME`. It writes `NAME.zip`, which belongs beside this file.
"""

import contextlib
import functools
import itertools
import shutil
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity

import fedjax_value as fv
from fedjax_value import cli
from fedjax_value.flower import value_nodes
from fedjax_value.training import archive
from fedjax_value.training.checkpoint import Store

COMMANDS = {
    "duo": "duo --data own.csv --rounds 3 --method duo or retrain --budget 5",
    "ripple": "ripple --data own.csv --rounds 3 --depth 2 --rank 2 --subspace 3 --local-epochs 1",
    "score": "score --model own:apply --validation val.npz --sizes sizes.csv --rounds rounds "
    "--metric negative-loss",
    "whole-run": "duo --data own.csv --rounds 3 --method whole-run tmr retrain --budget 5",
    "value": "value --data own.csv --repeats 1 --budget 100",
    "value-mlp": "value --data own.csv --validation val.csv --learner mlp --rounds 3 --budget 100",
}
# These save nothing before they end.
UNSTOPPED = {
    "predictions": "value --predictions predictions --budget 100",
    "samples": "samples --model own:apply --checkpoints saved --clients parts --validation val.npz "
    "--learning-rate 0.1 --batch-size 12 --local-epochs 1 --by-class",
}
PARTS = [(0, 7), (7, 19), (19, 30)]


def apply(params, x):
    return jnp.tanh(x @ params["base"]) @ params["w"]


def problem():
    """A model whose first layer is frozen, its clients and a validation set."""
    with np.load("val.npz") as rows, np.load("rounds/0/global.npz") as start:
        x, y, params = rows["x"], rows["y"], dict(start)
    model = fv.Model(apply, trainable={"base": False, "w": True})
    clients = fv.Clients.from_arrays([(x[a:b], y[a:b]) for a, b in PARTS])
    return fv.fedavg(model, learning_rate=0.1, local_epochs=1), params, clients, (x[30:], y[30:])


def simulate(checkpoint):
    fed, params, clients, validation = problem()

    def value(round, key):
        parts = round.params, round.updates, round.sizes, validation
        game = fv.RoundGame(fed.local.model, *parts, metric=fv.negative_loss)
        return fv.duo_shapley(game, tau=1.0)

    hooks = {"value": value, "policy": fv.policies.duo_selection(share=0.7, every=2)}
    key = jax.random.key(0)
    return fv.simulate(
        fed, params, clients, key, rounds=3, checkpoint=checkpoint, **hooks
    ).ledger.total


def by_name(checkpoint):
    fed, params, clients, validation = problem()
    value = fv.valued_by("exact", fed, validation, fv.negative_loss)
    hooks = {"value": value, "policy": fv.policies.afedsv_plus(participation=0.7)}
    key = jax.random.key(0)
    return fv.simulate(
        fed, params, clients, key, rounds=3, checkpoint=checkpoint, **hooks
    ).ledger.total


def samples(method, checkpoint, **options):
    return method(*problem(), jax.random.key(0), rounds=3, checkpoint=checkpoint, **options).values


def worth(checkpoint):
    options = {"metric": fv.negative_loss, "checkpoint": checkpoint, "progress": False}
    return fv.value_clients(*problem(), jax.random.key(0), rounds=3, **options)


def step(w, rows):
    """The linear model after a step of gradient descent on some of the rows."""
    with np.load("val.npz") as stored:
        x, y = stored["x"][rows], stored["y"][rows]
    chances = np.exp(x @ w) / np.exp(x @ w).sum(1, keepdims=True)
    return (w - x.T @ (chances - np.eye(3)[y]) / len(y)).astype("f4")


def study(checkpoint):
    x, y = problem()[3]

    def train(members):
        rows = np.concatenate([np.arange(*PARTS[client]) for client in np.flatnonzero(members)])
        return x @ step(np.zeros((4, 3)), rows)

    options = {"metric": fv.negative_loss, "checkpoint": checkpoint}
    return fv.WholeRunStudy([7, 12, 11], y, jax.random.key(0), **options).run(train).values


class Grid:
    def get_node_ids(self):
        return [1, 2, 3]

    def send_and_receive(self, messages, timeout):
        return [*map(self.answer, messages)]

    def answer(self, message):
        rows = np.arange(*PARTS[message.metadata.dst_node_id - 1])
        w = Array(step(message.content["arrays"]["w"].numpy(), rows))
        content = {"arrays": ArrayRecord({"w": w}), "m": MetricRecord({"num-examples": len(rows)})}
        return Message(RecordDict(content), reply_to=message)


def nodes(checkpoint):
    first = ArrayRecord({"w": Array(np.zeros((4, 3), "f4"))})
    task = FedAvg(), Grid(), first, lambda params, x: x @ params["w"], problem()[3]
    with mock.patch.multiple(TaskIdentity, _task_id=1, _run_id=1, _node_id=1):
        return value_nodes(*task, 2, metric=fv.negative_loss, checkpoint=checkpoint).values


ripple = functools.partial(samples, fv.ripple_shapley, depth=2, rank=2, subspace=3)
influence = functools.partial(samples, fv.exact_influence)

# Each call, and after how many saves it is stopped.
CALLS = {
    "simulate": (simulate, 2),
    "by-name": (by_name, 2),
    "corrected": (functools.partial(ripple, variant="corrected"), 2),
    "published": (functools.partial(ripple, variant="published"), 2),
    "sweep": (functools.partial(ripple, variant="sweep"), 2),
    "influence-forward": (influence, 2),
    "influence-reverse": (influence, 4),
}
STUDIES = {
    "value_clients": (lambda checkpoint: worth(checkpoint).values, 5),
    "WholeRunStudy": (study, 5),
    "value_nodes": (nodes, 5),
}


def write_inputs():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=150)
    x = (rng.normal(size=(150, 4)) + 1.5 * np.eye(4)[y]).astype("f4")
    rows = [",".join(map(str, ["abc"[i % 3], y[i], *x[i]])) for i in range(150)]
    Path("own.csv").write_text("\n".join(["client,label,a,b,c,d", *rows]))
    np.savez("val.npz", x=x[:60], y=y[:60])
    Path("sizes.csv").write_text("client,samples\na,10\nb,20\nc,30\nd,15\n")
    Path("own.py").write_text(
        "def apply(params, x):\n    return x @ params['base'] @ params['w']\n"
    )
    params = {"base": rng.normal(size=(4, 4)).astype("f4"), "w": np.zeros((4, 3), "f4")}
    for number in range(3):
        Path(f"rounds/{number}/clients").mkdir(parents=True)
        np.savez(f"rounds/{number}/global.npz", **params)
        local = params["w"] + 0.1 * rng.normal(size=(4, 4, 3)).astype("f4")
        for name, w in zip("abcd", local, strict=True):
            np.savez(f"rounds/{number}/clients/{name}.npz", **params | {"w": w})
        params["w"] = np.average(local, 0, [10, 20, 30, 15]).astype("f4")
    write_predictions(rng)
    write_saved_run(x[60:], y[60:])


def write_predictions(rng):
    y = rng.integers(3, size=200)
    rows = np.c_[y, rng.normal(size=(200, 4)) + 1.5 * np.eye(4)[y]]
    np.savetxt("val.csv", rows, "%g", ",", header="label,a,b,c,d", comments="")
    Path("predictions").mkdir()
    Path("predictions/sizes.csv").write_text("client,samples\na,10\nb,20\nc,30\n")
    np.savetxt("predictions/labels.csv", y, "%d", header="label", comments="")
    for name, noise in {"a": 1.0, "b": 0.8, "c": 0.7, "joint": 0.5}.items():
        chances = jax.nn.softmax(np.eye(3)[y] + noise * rng.normal(size=(200, 3)))
        np.savetxt(f"predictions/{name}.csv", chances, "%g", ",", header="0,1,2", comments="")


def write_saved_run(x, y):
    for folder in ("saved", "parts"):
        Path(folder).mkdir()
    parts = [(x[a:b], y[a:b]) for a, b in PARTS]
    for name, (x, y) in zip("abc", parts, strict=True):
        np.savez(f"parts/{name}.npz", x=x, y=y)
    rule = {"learning_rate": 0.1, "batch_size": 12, "local_epochs": 1}
    fed = fv.fedavg(lambda params, x: x @ params["base"] @ params["w"], **rule)
    state = fed.init(problem()[1], jax.random.key(0))
    for number in range(4):
        np.savez(f"saved/round_{number}.npz", **state.params)
        state = fed.step(state, fv.Clients.from_arrays(parts))[0]


@contextlib.contextmanager
def stopped(saves, savers=(Store,)):
    counter = itertools.count(1)

    def counted(save):
        def last(*arguments, **arrays):
            save(*arguments, **arrays)
            if next(counter) == saves:
                raise KeyboardInterrupt

        return last

    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt, SystemExit):
        for saver in savers:
            stack.enter_context(mock.patch.object(saver, "save", counted(saver.save)))
        yield


def write_runs():
    for name, command in (COMMANDS | UNSTOPPED).items():
        cli.main([*command.split(), "--out", f"finished/{name}"])
    for name, command in COMMANDS.items():
        with stopped(2, [archive] if name in ("whole-run", "value") else [Store, archive]):
            cli.main([*command.split(), "--out", f"stopped/{name}", "--save-every", "0"])
    with stopped(3):  # After the last round.
        cli.main([*COMMANDS["duo"].split(), "--out", "stopped/late", "--save-every", "0"])
    for name, (call, saves) in (CALLS | STUDIES).items():
        with stopped(saves, [archive if name in STUDIES else Store]):
            call(fv.Checkpoint(f"checkpoints/{name}", every=0))
    np.savez("results.npz", **{name: call(None) for name, (call, _) in (CALLS | STUDIES).items()})
    worth(None).report("finished/value_clients", budget=100)
    before, after = problem()[1], {n: dict(np.load(f"rounds/0/clients/{n}.npz")) for n in "abcd"}
    one_round = fv.value_round(apply, before, after, dict.fromkeys(after, 1), problem()[3])
    one_round.report("finished/value_round", budget=100)


if __name__ == "__main__":
    Path("all").mkdir()
    with contextlib.chdir("all"):
        write_inputs()
        write_runs()
        shutil.rmtree("__pycache__", ignore_errors=True)
        for marker in Path().rglob("commit_success.txt"):  # Orbax notes the absolute path there.
            marker.write_text("")
    shutil.make_archive(sys.argv[1], "zip", "all")
