"""Values and policies for Flower's message-based strategies. Needs the `flower` extra."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedjax_value.client_value.round_game import RoundGame, host_game
from fedjax_value.commands.methods import BY_ROUND, Settings
from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, ValuationWarning, check_choice, check_range
from fedjax_value.core.metrics import Metric, accuracy
from fedjax_value.core.objective import as_validation
from fedjax_value.core.round import Estimate, Round
from fedjax_value.data.sources.weights import check_alike
from fedjax_value.training.fedavg import State, Stream
from fedjax_value.training.ledger import Ledger
from fedjax_value.training.outside import stack_updates
from fedjax_value.training.policy import Policy

Arrays = dict[str, np.ndarray]

# How far, as a share of its length, a round's step may be from the weighted mean's unremarked.
_TOLERANCE = 0.01


class ValuedStrategy(Strategy):
    """Wraps any Flower strategy, and values the nodes' replies in each round.

    A node that fails is not valued in that round. A reply that is malformed, has no samples or is
    not finite is named in a warning, and kept from the inner strategy too. A round that the inner
    strategy discards earns nothing.

    Attributes:
        ledger: The accounts, by node id. It grows as nodes appear.
        history: For each server round that was valued, its nodes' ids and their estimate.
    """

    def __init__(
        self,
        strategy: Strategy,
        apply: Any,
        validation: Any,
        *,
        method: str | Callable[[Any, jax.Array], Estimate] = "surrogate",
        metric: Metric = accuracy,
        policy: Policy | None = None,
        host: bool = False,
        beta: float = 0.8,
        seed: int = 0,
    ) -> None:
        """Set up the valuation.

        Args:
            strategy: What samples the nodes and aggregates their replies.
            apply: `apply(params, x)`, where `params` is a flat dict of an ArrayRecord's arrays.
            validation: `(x_val, y_val)`.
            method: A name that `fedjax-value score` takes, or `method(game, key) -> Estimate`.
            metric: `metric(outputs, y)`, in JAX.
            policy: Narrows the nodes that `strategy` sampled, so let that sample all. Its weights
                replace the replies' sizes. When a node joins, its state is rebuilt from the past
                rounds, which no longer hold models.
            host: True if `apply` is not JAX code. It is then given NumPy arrays.
            beta: The weight of the past in the ledger's moving average.
            seed: Fixes the method's and the policy's draws.
        """
        if isinstance(method, str):
            check_choice("method", method, BY_ROUND)
        if policy and policy.proximal is not None:
            raise InputError("FedProx runs on the nodes: wrap Flower's own FedProx strategy")
        self.strategy, self.apply, self.method, self.metric = strategy, apply, method, metric
        self.validation = validation if host else as_validation(validation)
        self.policy, self.host, self.seed = policy or Policy(), host, seed
        self.ledger = Ledger.start([], beta=beta)
        self.history: dict[int, tuple[tuple[int, ...], Estimate]] = {}
        self._past: list[tuple[Round, Estimate | None]] = []
        self._memory: Any = None
        self._params: Arrays = {}
        self._said: set[str] = set()

    @property
    def totals(self) -> dict[Any, float]:
        """Each node's values, summed over the rounds."""
        return dict(zip(self.ledger.ids, self.ledger.total.tolist(), strict=True))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """The inner strategy's messages, to those of its nodes that the policy chooses."""
        self._params = _as_dict(arrays)  # No later hook is given the model that a round began at.
        messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        sampled = {message.metadata.dst_node_id for message in messages}
        connected = set(grid.get_node_ids())
        self._enrol(sampled | connected)
        clock = self._clock(server_round)
        chosen = (
            self.policy.select(self._memory, clock.round, clock.select_key) if messages else None
        )
        if chosen is None:
            return messages
        wanted = {node for node, mark in zip(self.ledger.ids, chosen.tolist(), strict=True) if mark}
        if wanted & connected - sampled:
            self._once("the policy chose nodes that the strategy did not sample: let it sample all")
        return [message for message in messages if message.metadata.dst_node_id in wanted]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Value the replies, and only then hand them on, since a wrapper may overwrite them."""
        replies = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
        failed = [reply for reply in replies if reply.has_error()]
        sound = [r for r in replies if not r.has_error() and self._usable(server_round, r)]
        if not sound:
            return self.strategy.aggregate_train(server_round, failed)
        round, clock = self._round(server_round, sound), self._clock(server_round)
        estimate, before = None, (self.ledger, self._memory)
        if self.policy.scores(self._memory, clock.round):
            estimate = self._value(round, clock.round_key(Stream.VALUE))
        self._enter(round, estimate)

        given = self.policy.weigh(self._memory, round, estimate)
        weights = np.asarray(round.sizes if given is None else given, float)
        check_range("the policy's weights", weights, 0)
        if given is not None:
            for reply, weight in zip(sound, weights.tolist(), strict=True):
                _only(reply.content.metric_records)[self._size_key()] = weight
        counted = [reply for reply, weight in zip(sound, weights, strict=True) if weight]
        arrays, metrics = self.strategy.aggregate_train(server_round, [*counted, *failed])
        if counted and arrays is None:  # As differential privacy does when a node has failed.
            self.ledger, self._memory = before
            return None, metrics
        self._past.append((dataclasses.replace(round, params=None, updates=None), estimate))
        if estimate is not None:
            self.history[server_round] = tuple(r.metadata.src_node_id for r in sound), estimate
        if arrays is not None:
            self._compare(_as_dict(arrays), trees.mix(trees.shares(weights), round.updates))
            if given is not None and not self.policy.relative:
                arrays = self._stretched(_as_dict(arrays), float(weights.sum()))
        return arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """The inner strategy's."""
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """The inner strategy's."""
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        """The inner strategy's."""
        self.strategy.summary()

    def _clock(self, server_round: int) -> State:
        """Flower counts rounds from 1, and policies from 0."""
        return State(None, jax.random.key(self.seed), jax.numpy.int32(server_round - 1))

    def _enrol(self, nodes: set[int]) -> None:
        """Add new nodes at the end, so that past positions hold, and replay the past for them."""
        if new := sorted(nodes.difference(self.ledger.ids)):
            self.ledger = Ledger.start([*self.ledger.ids, *new], beta=self.ledger.beta)
            self._memory = self.policy.init(self.ledger.ids)
            for round, estimate in self._past:
                self._enter(round, estimate)

    def _enter(self, round: Round, estimate: Estimate | None) -> None:
        self._memory = self.policy.update(self._memory, round, estimate)
        if estimate is not None:
            self.ledger = self.ledger.record(estimate, round.cohort)

    def _size_key(self) -> str:
        inner: Any = self.strategy
        while not hasattr(inner, "weighted_by_key") and hasattr(inner, "strategy"):
            inner = inner.strategy
        return getattr(inner, "weighted_by_key", "num-examples")

    def _usable(self, server_round: int, reply: Message) -> bool:
        try:
            model, key = _model(reply), self._size_key()
            check_alike("its reply", model, self._params)
            if np.shape(size := _only(reply.content.metric_records).get(key, [])) != ():
                raise InputError(f"its reply has no single number {key}")
            check_range(f"its {key}", size, 0, open_low=True)
            if not all(np.isfinite(leaf).all() for leaf in model.values()):
                raise InputError("its model is not finite")
        except InputError as error:
            node = reply.metadata.src_node_id
            text = f"round {server_round}: node {node} excluded: {error}"
            warnings.warn(text, ValuationWarning, stacklevel=2)
            return False
        return True

    def _round(self, server_round: int, replies: list[Message]) -> Round:
        cohort = self.ledger.positions(reply.metadata.src_node_id for reply in replies)
        sizes = [_only(reply.content.metric_records)[self._size_key()] for reply in replies]
        params = {key: _as_sent(leaf, key, replies) for key, leaf in self._params.items()}
        updates = stack_updates(params, replies, load=_model)
        parts: Any = cohort, updates, np.array(sizes, float), np.int32(server_round - 1)
        return Round(params, *parts, self.ledger.roster.codes[cohort])  # pyright: ignore

    def _value(self, round: Round, key: jax.Array) -> Estimate:
        build: Any = host_game if self.host else RoundGame
        parts = round.params, round.updates, round.sizes, self.validation
        game = build(self.apply, *parts, metric=self.metric)
        if isinstance(self.method, str):
            return BY_ROUND[self.method](game, key, Settings(tau=1.0))
        return self.method(game, key)

    def _compare(self, new: Arrays, mean: dict[str, Any]) -> None:
        steps = {key: np.asarray(step) for key, step in mean.items() if step is not None}
        gap = sum(np.sum((new[k] - self._params[k] - step) ** 2) for k, step in steps.items())
        rounding = sum(np.sum((1e-6 * self._params[key]) ** 2) for key in steps)
        if gap > rounding + _TOLERANCE**2 * sum(np.sum(step**2) for step in steps.values()):
            self._once(
                f"{type(self.strategy).__name__} does not take the weighted mean of the replies, "
                "so the values describe an aggregate other than the real one"
            )

    def _stretched(self, new: Arrays, factor: float) -> ArrayRecord:
        moved = {key: old + factor * (new[key] - old) for key, old in self._params.items()}
        return ArrayRecord({key: Array(np.asarray(leaf)) for key, leaf in moved.items()})

    def _once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            warnings.warn(text, ValuationWarning, stacklevel=3)


def _as_dict(record: ArrayRecord) -> Arrays:
    return {key: array.numpy() for key, array in record.items()}


def _model(reply: Message) -> Arrays:
    record = _only(reply.content.array_records)
    try:
        model = _as_dict(record)
    except (EOFError, TypeError, ValueError) as error:
        raise InputError(f"its arrays cannot be read: {error}") from error
    if any(leaf.dtype.kind not in "biufc" for leaf in model.values()):
        raise InputError("its arrays must hold numbers")
    return model


def _as_sent(leaf: np.ndarray, key: str, replies: list[Message]) -> np.ndarray:
    """Flower's mean makes floats of counters, such as BatchNorm's. They are still no weights."""
    sent = (_only(reply.content.array_records)[key].numpy() for reply in replies)
    counter = leaf.dtype.kind == "f" and all(each.dtype.kind in "iu" for each in sent)
    return leaf.round().astype(int) if counter else leaf


def _only(records: Any) -> Any:
    if len(records) != 1:
        raise InputError("its reply must have exactly one ArrayRecord and one MetricRecord")
    return next(iter(records.values()))
