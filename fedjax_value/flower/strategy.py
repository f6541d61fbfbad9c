"""The strategy that wraps another, and values its rounds."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedjax_value.backends.host import change
from fedjax_value.core import trees
from fedjax_value.core.checks import InputError, ValuationWarning, check_range
from fedjax_value.core.metrics import Metric, accuracy
from fedjax_value.core.names import renamed
from fedjax_value.core.objective import as_validation
from fedjax_value.core.round import Estimate, Round
from fedjax_value.flower import servers
from fedjax_value.flower.records import Arrays, as_dict, as_sent, form_of, model_of, only
from fedjax_value.games.base import require
from fedjax_value.games.outside import Outside
from fedjax_value.models.adapters import is_a
from fedjax_value.training.fedavg import State, Stream
from fedjax_value.training.outside import gather_round, trimmed, trimmed_round
from fedjax_value.training.policy import Policy
from fedjax_value.valuation.ledger import Ledger
from fedjax_value.valuation.methods import named
from fedjax_value.valuation.protocol import Valuation, as_valuation
from fedjax_value.valuation.tracker import Tracker

# How far, as a share of its length, a round's step may be from the game's unremarked.
_TOLERANCE = 0.01


class ValuedStrategy(Strategy):
    """Wraps any Flower strategy, and values the nodes' replies in each round.

    A node that fails is not valued in that round. A reply that is malformed, has no samples or is
    not finite is named in a warning, and kept from the inner strategy too. A round that the inner
    strategy discards earns nothing. Nodes may send back only the arrays that they train. Without a
    policy, a round that cannot be valued is warned of, and training goes on.

    Attributes:
        history: For each server round that was valued, its nodes' ids and their estimate.
    """

    def __init__(
        self,
        strategy: Strategy,
        apply: Any,
        validation: Any,
        *,
        method: str | Callable[[Any, jax.Array], Estimate] | Valuation = "auto",
        metric: Metric = accuracy,
        policy: Policy | None = None,
        host: bool = False,
        beta: float = 0.8,
        seed: int = 0,
    ) -> None:
        """Set up the valuation.

        Args:
            strategy: What samples the nodes and aggregates their replies.
            apply: `apply(params, x)`, where `params` is a flat dict of an ArrayRecord's arrays;
                or a `torch.nn.Module` whose state dict those are, or a part of it.
            validation: `(x_val, y_val)`.
            method: A name that `fedjax-value score` takes, `method(game, key) -> Estimate`, or an
                `fv.Valuation`, which may call `game`. "auto" is exact for up to 6 nodes, and the
                surrogate above.
            metric: `metric(outputs, y)`, in JAX.
            policy: Narrows the nodes that `strategy` sampled, so let that sample all. Its weights
                replace the replies' sizes. When a node joins, its state is rebuilt from the past
                rounds, which no longer hold models.
            host: True if `apply` is not JAX code. It is then given NumPy arrays.
            beta: The weight of the past in the ledger's moving average.
            seed: Fixes the method's and the policy's draws.
        """
        servers.check_strategy(strategy)
        if policy and servers.is_private(strategy):
            raise InputError(
                "differential privacy sets its noise for the nodes and weights of the inner "
                "strategy, so a policy that changes those would void its guarantee"
            )
        if policy and policy.proximal is not None:
            raise InputError("FedProx runs on the nodes: wrap Flower's own FedProx strategy")
        self.strategy, self.apply, self.method, self.metric = strategy, apply, method, metric
        self.validation = (
            validation if host or is_a(apply, "torch.Module") else as_validation(validation)
        )
        self.policy, self.host, self.seed = policy or Policy(), host, seed
        self._tracker = Tracker(self._valuation(), None, Ledger.start([], beta=beta), {})
        self._has_policy = policy is not None
        self._step: Any = None
        self.history: dict[int, tuple[tuple[int, ...], Estimate]] = {}
        self._past: list[tuple[Round, Estimate | None]] = []
        self._memory: Any = None
        self._params: Arrays = {}
        self._said: set[str] = set()

    @property
    def ledger(self) -> Ledger:
        """The accounts, by node id. They grow as nodes appear."""
        return self._tracker.ledger

    @property
    def result(self) -> Any:
        """What the valuation's `finalize` gives, such as the one estimate of the method "or"."""
        return self._tracker.finalize()

    def game(self, round: Round) -> Any:
        """The game of the round that is being valued, with the inner strategy's optimiser."""
        outside = Outside(self.apply, self._params, self.host)
        return outside.game(round, self.validation, metric=self.metric, server_step=self._step)

    @property
    def totals(self) -> dict[Any, float]:
        """Each node's values, summed over the rounds."""
        return dict(zip(self.ledger.ids, self.ledger.total.tolist(), strict=True))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """The inner strategy's messages, to those of its nodes that the policy chooses."""
        # No later hook is given the model that a round began at. If the nodes send back only some
        # arrays, the inner strategy forgets the rest.
        self._params = (self._params if server_round > 1 else {}) | as_dict(arrays)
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
        replies, before = list(replies), (self._tracker, self._memory)
        sound = self._sound(server_round, [reply for reply in replies if not reply.has_error()])

        def handed_on(counted: list[Message]) -> tuple[ArrayRecord | None, MetricRecord | None]:
            """In the order of their arrival, on which a sum's rounding depends."""
            kept = [r for r in replies if r.has_error() or any(r is each for each in counted)]
            return self.strategy.aggregate_train(server_round, kept)

        if not sound:
            return handed_on([])
        try:
            round, estimate = self._valued(server_round, sound)
        except Exception as error:  # The user's model can raise anything.
            if self._has_policy:
                raise
            text = f"round {server_round} is not valued: {type(error).__name__}: {error}"
            warnings.warn(text, ValuationWarning, stacklevel=2)
            return handed_on(sound)
        padded = round
        round = round if self._has_policy else dataclasses.replace(round, updates=None)
        round = trimmed_round(round, len(sound))
        self._memory = self.policy.update(self._memory, round, estimate)

        given = self.policy.weigh(self._memory, round, estimate)
        weights = np.asarray(round.sizes if given is None else given, float)
        check_range("the policy's weights", weights, 0)
        if given is not None:
            for reply, weight in zip(sound, weights.tolist(), strict=True):
                only(reply.content.metric_records)[servers.size_key(self.strategy)] = weight
        counted = [reply for reply, weight in zip(sound, weights, strict=True) if weight]
        arrays, metrics = handed_on(counted)
        if counted and arrays is None:  # As differential privacy does when a node has failed.
            self._tracker, self._memory = before
            return None, metrics
        self._past.append((dataclasses.replace(round, params=None, updates=None), estimate))
        if estimate is not None:
            self.history[server_round] = tuple(r.metadata.src_node_id for r in sound), estimate
        if arrays is not None:
            self._compare(as_dict(arrays), padded, weights)
            if given is not None and not self.policy.relative:
                arrays = self._stretched(as_dict(arrays), float(weights.sum()))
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
        """Add new nodes at the end, so that past positions hold, and replay the policy's past."""
        if not (new := sorted(nodes.difference(self.ledger.ids))):
            return
        if self.ledger.ids:
            self._tracker = self._tracker.enrolled(new, self._params)
        else:
            blank = self.ledger.enrolled(new)
            self._tracker = Tracker.start(self._tracker.valuation, self._params, blank)
        self._memory = self.policy.init(self.ledger.ids)
        for round, estimate in self._past:
            self._memory = self.policy.update(self._memory, round, estimate)

    def _valuation(self) -> Valuation:
        if isinstance(method := self.method, Valuation):
            return method
        if not isinstance(method, str):
            return as_valuation(lambda round, key: method(self.game(round), key))
        declared = named("method", method, "update", "updates")
        if "linear" in declared.needs and servers.next_step(self.strategy, {}, 1):
            require((), method, "linear")
        # As the commands do, the surrogate checks itself. Other options have Python's defaults.
        checks = {name: value for name, value in declared.arguments().items() if name == "check"}
        return declared.valuation(self.game, **checks)

    def _valued(self, server_round: int, replies: list[Message]) -> tuple[Round, Estimate | None]:
        round, clock = self._round(server_round, replies), self._clock(server_round)
        self._step = servers.next_step(self.strategy, round.params, server_round)
        if not (self._tracker.valuation.follows or self.policy.scores(self._memory, clock.round)):
            return round, None
        self._tracker, found = self._tracker.update(round, clock.round_key(Stream.VALUE))
        return round, next((trimmed(each, len(replies)) for each in found.values()), None)

    def _sound(self, server_round: int, replies: list[Message]) -> list[Message]:
        """Those that are usable and in the commonest form, by node id. The others are named."""
        replies = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
        usable = [reply for reply in replies if self._usable(server_round, reply)]
        forms = collections.Counter(map(form_of, usable))
        # Between two that are as common, the one with more arrays has lost none.
        usual = max(forms, key=lambda form: (forms[form], len(form[0][1])), default=None)
        for reply in usable:
            if form_of(reply) != usual:
                why = "its records, arrays or metrics are named otherwise than the other nodes'"
                _exclude(server_round, reply, why)
        return [reply for reply in usable if form_of(reply) == usual]

    def _model(self, reply: Message) -> Arrays:
        return renamed("its reply", model_of(reply), self._params)

    def _usable(self, server_round: int, reply: Message) -> bool:
        try:
            model, key = self._model(reply), servers.size_key(self.strategy)
            if np.shape(size := only(reply.content.metric_records).get(key, [])) != ():
                raise InputError(f"its reply has no single number {key}")
            check_range(f"its {key}", size, 0, open_low=True)
            if not all((np.isfinite(a) | (a == self._params[k])).all() for k, a in model.items()):
                raise InputError("its model is not finite")
        except InputError as error:
            _exclude(server_round, reply, str(error))
            return False
        return True

    def _round(self, server_round: int, replies: list[Message]) -> Round:
        cohort = self.ledger.positions(reply.metadata.src_node_id for reply in replies)
        sizes = [
            only(reply.content.metric_records)[servers.size_key(self.strategy)] for reply in replies
        ]
        params = {key: as_sent(leaf, key, replies) for key, leaf in self._params.items()}
        # A user's own function of the game may count on having one player for each reply.
        options = {
            "load": lambda reply: dict.fromkeys(params) | self._model(reply),
            "pad": not callable(self.method),
        }
        parts = sizes, cohort, self.ledger.roster, server_round - 1
        return gather_round(params, replies, *parts, **options)

    def _compare(self, new: Arrays, round: Round, weights: np.ndarray) -> None:
        shares = np.pad(weights / (weights.sum() or 1), (0, len(round.cohort) - len(weights)))
        expected = change(shares, round.sent, self._step)
        finite = (key for key in new if key in round.params and np.isfinite(new[key]).all())
        floats = (key for key in finite if trees.is_float(round.params[key]))
        steps = {key: np.asarray(0 if expected[key] is None else expected[key]) for key in floats}
        gap = sum(np.sum((new[k] - self._params[k] - step) ** 2) for k, step in steps.items())
        rounding = sum(np.sum((1e-6 * self._params[key]) ** 2) for key in steps)
        if gap > rounding + _TOLERANCE**2 * sum(np.sum(step**2) for step in steps.values()):
            self._once(
                f"{type(self.strategy).__name__} does not take the weighted mean of the replies, "
                "so the values describe an aggregate other than the real one"
            )

    def _stretched(self, new: Arrays, factor: float) -> ArrayRecord:
        old, moved = self._params, dict(new)
        for key in (key for key in new if not np.array_equal(new[key], old[key])):
            moved[key] = old[key] + factor * (new[key] - old[key])
        return ArrayRecord({key: Array(np.asarray(leaf)) for key, leaf in moved.items()})

    def _once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            warnings.warn(text, ValuationWarning, stacklevel=3)


def _exclude(server_round: int, reply: Message, why: str) -> None:
    text = f"round {server_round}: node {reply.metadata.src_node_id} excluded: {why}"
    warnings.warn(text, ValuationWarning, stacklevel=3)
