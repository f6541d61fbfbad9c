"""Whole-run values, with each coalition trained by the real nodes."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedjax_value.client_value.whole_run.study import WholeRunStudy, check_study
from fedjax_value.core.checks import InputError, check_count
from fedjax_value.core.metrics import Metric, accuracy
from fedjax_value.flower import servers
from fedjax_value.flower.records import as_dict, only
from fedjax_value.games.outside import Outside
from fedjax_value.results.client_values import ClientValues


def value_nodes(
    strategy: Strategy,
    grid: Grid,
    arrays: ArrayRecord,
    apply: Any,
    validation: Any,
    num_rounds: int,
    trainings: float = 10,
    metric: Metric = accuracy,
    *,
    sizes: Mapping[int, float] | None = None,
    trained: ArrayRecord | None = None,
    host: bool = False,
    train_config: ConfigRecord | None = None,
    timeout: float = 3600,
    **options: Any,
) -> ClientValues:
    """What was each node's data worth? `fv.whole_run_shapley`, with coalitions trained in turn.

    Each is trained from `arrays` by a copy of `strategy` that sees only its members, and does no
    federated evaluation. A node must forget what it kept whenever "server-round" is 1. If one fails
    or does not answer, an `fv.TrainingError` names it and the coalition.

    Args:
        strategy: One that has not been started. It is not changed.
        grid: The server app's.
        arrays: The first global model.
        apply: As in `ValuedStrategy`, with `host`.
        validation: `(x_val, y_val)`.
        num_rounds: The length of each run.
        trainings: The budget, in runs of the whole federation. At least 2.
        metric: `metric(outputs, y)`. Higher is better.
        sizes: By node id, the samples of the nodes to value. None takes all that are connected,
            and has them train one round to learn their sizes.
        trained: The model that all of them trained together, to save training it again.
        train_config, timeout: As in `strategy.start`.
        options: Those of `fv.WholeRunStudy`, such as `checkpoint` and `baseline`.
    """
    servers.check_strategy(strategy)
    check_count("num_rounds", num_rounds)
    if servers.is_private(strategy):
        raise InputError("each coalition's run would spend the nodes' privacy budget again")

    def run(nodes: _Among, rounds: int, share: float | None = None) -> ArrayRecord:
        own = copy.deepcopy(strategy)
        for inner in servers.layers(own):
            settings = vars(inner)
            for name in settings.keys() & {"min_train_nodes", "min_available_nodes"}:
                settings[name] = max(min(settings[name], len(nodes.members)), 1)
            settings["fraction_evaluate"] = 0.0
            if share:
                settings["fraction_train"] = share
        narrowed: Any = nodes
        return own.start(narrowed, arrays, rounds, timeout, copy.deepcopy(train_config)).arrays

    if sizes is None:
        everybody = _Among(grid, sorted(grid.get_node_ids()))
        if not everybody.members:
            raise InputError("no node is connected: wait for them first")
        check_study(len(everybody.members), trainings)
        run(everybody, 1, share=1.0)
        key = servers.size_key(strategy)
        sizes = {n: only(r.content.metric_records)[key] for n, r in everybody.replies.items()}
    ids, first = sorted(sizes), as_dict(arrays)

    def model(found: Mapping[str, Any]) -> Any:
        """Nodes may have sent back only the arrays that they train."""
        return Outside(apply, first | dict(found), host).predict

    def train(members: np.ndarray, seed: int = 0) -> Any:
        nodes = [node for node, member in zip(ids, members, strict=True) if member]
        if not (found := run(_Among(grid, nodes), num_rounds)):
            raise InputError("the strategy gave no model")
        return model(as_dict(found))

    own = {"trainings": trainings, "metric": metric, "ids": ids, "x_val": validation[0]}
    own |= {"start": model({})}
    counts = np.array([sizes[node] for node in ids])
    study = WholeRunStudy(counts, validation[1], jax.random.key(0), **own | options)
    if trained is not None:
        study.tell(counts > 0, model(as_dict(trained)))
    study.complete(train)
    return ClientValues.of(study, strategy=type(strategy).__name__, rounds=num_rounds)


class _Among:
    """A grid that has only these nodes, and on which all of them must answer."""

    def __init__(self, grid: Grid, members: list[int]) -> None:
        self.grid, self.members = grid, members
        self.replies: dict[int, Message] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.grid, name)

    def get_node_ids(self) -> list[int]:
        return self.members

    def send_and_receive(self, messages: Iterable[Message], timeout: Any = None) -> list[Message]:
        if not (messages := list(messages)):
            return []
        replies = self.grid.send_and_receive(messages, timeout=timeout)
        self.replies = {reply.metadata.src_node_id: reply for reply in replies}
        for node in (message.metadata.dst_node_id for message in messages):
            if node not in self.replies:
                raise InputError(f"node {node} did not answer")
            if self.replies[node].has_error():
                raise InputError(f"node {node} failed: {self.replies[node].error.reason}")
        return [self.replies[node] for node in sorted(self.replies)]
