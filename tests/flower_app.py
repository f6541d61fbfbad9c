"""A Flower app for `test_flower_run.py`. Each node trains a linear classifier in NumPy."""

import json
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()
SIZES = {"honest": 60, "noisy": 30}


def samples(count, seed):
    y = np.arange(count) % 3
    return (np.eye(3)[y] + np.random.default_rng(seed).normal(0, 0.3, (count, 3))).astype("f4"), y


def local_model(role, w):
    if role == "noisy":
        return w + np.random.default_rng(0).normal(0, 5, w.shape).astype("f4")
    x, y = samples(SIZES[role], SIZES[role])
    odds = np.exp(x @ w)
    return w - (3 * x.T @ (odds / odds.sum(1, keepdims=True) - np.eye(3)[y]) / len(y)).astype("f4")


@client.train()
def train(message, context):
    role = context.node_config["role"]
    Path(context.run_config["out"], role).write_text(str(context.node_id))
    if role == "noisy" and message.content["config"]["server-round"] > 1:
        raise MemoryError("the node fails midway")
    w = local_model(role, message.content["arrays"]["w"].numpy())
    sizes = MetricRecord({"num-examples": SIZES[role]})
    content = RecordDict({"arrays": ArrayRecord({"w": Array(w)}), "sizes": sizes})
    return Message(content, reply_to=message)


def apply(params, x):
    return x @ params["w"]


@server.main()
def main(grid, context):
    import fedjax_value as fv  # The nodes need no JAX.
    from fedjax_value.flower import ValuedStrategy, value_nodes

    inner = FedAvg(fraction_evaluate=0)
    options = {"method": "exact", "metric": fv.negative_loss}
    start = ArrayRecord({"w": Array(np.zeros((3, 3), "f4"))})
    strategy = ValuedStrategy(inner, apply, samples(90, 0), **options)
    strategy.start(grid, start, num_rounds=2)
    Path(context.run_config["out"], "totals.json").write_text(json.dumps(strategy.totals))

    roles = {int(Path(context.run_config["out"], role).read_text()): role for role in SIZES}
    sizes = {node: SIZES[role] for node, role in roles.items()}
    problem = start, apply, samples(90, 0), 1, 2, fv.negative_loss
    worth = value_nodes(inner, grid, *problem, sizes=sizes).table()["value"].rename(roles)
    Path(context.run_config["out"], "worth.json").write_text(worth.to_json())
