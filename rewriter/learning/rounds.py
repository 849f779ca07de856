"""What the algorithms share: the state, a client's descent, and the server's end of a round."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import rewriter as rw
from rewriter.learning.aggregators import Aggregator, count, or_mean
from rewriter.learning.batches import Batches, examples_in, size_of, with_key
from rewriter.learning.checks import part
from rewriter.learning.optimizers import Optimizer
from rewriter.learning.trees import leaves, paths, tree_map


class State(NamedTuple):
    """What the server keeps between rounds. `round` counts those that are done."""

    weights: Any
    round: Any
    key: Any
    optimizer: Any
    aggregator: Any
    algorithm: Any


@dataclass(frozen=True, eq=False)
class Process:
    """`next(state, clients)` is a computation that gives the next state and the round's metrics.

    If clients keep a state, `client_state` is what each starts with, and `next` takes and gives theirs last.
    """

    next: rw.Computation
    start: State
    client_state: Any = None
    noise_multiplier: float | None = None

    def initialize(self, seed: int = 0) -> State:
        """The state before the first round. The seed decides shuffling, dropout and noise."""
        return copy.deepcopy(self.start)._replace(key=rw.random.key(seed))


class Report(NamedTuple):
    """What a client makes of a round: the change that it proposes, and its mean loss on so many examples."""

    change: Any
    loss: Any
    examples: Any


def as_weights(weights: Any) -> Any:
    """A copy as arrays, where Python's floats are 32 bits wide."""
    arrays = tree_map(lambda w: np.array(w, np.float32) if type(w) is float else np.asarray(w).copy(), weights)
    for path, w in paths(arrays).items():
        if w.dtype.kind != "f":
            raise TypeError(f"weights must be floats, but weights{''.join(f'[{key!r}]' for key in path)} is {w.dtype}")
    if not leaves(arrays):
        raise TypeError("`weights` holds no array")
    return arrays


def type_of(tree: Any) -> Any:
    return tree_map(lambda x: rw.TensorType(x.dtype, x.shape), tree)


def compiled(function: Callable[..., Any], *types: Any, fast_math: bool) -> rw.Computation:
    return rw.compile(rw.federated_computation(function, *types), rw.Config(fast_math=fast_math))


class Descent:
    """Local training. The optimiser starts afresh in each round."""

    def __init__(self, loss: Any, optimizer: Optimizer, batches: Batches) -> None:
        self._slope = rw.value_and_grad(with_key("loss", loss))
        self._optimizer, self._batches = part("client_optimizer", optimizer, Optimizer, "sgd(0.1)"), batches

    def __call__(
        self, start: Any, data: Any, round: Any, key: Any, correct: Callable[..., tuple[Any, Any]], notes: Any = ()
    ) -> tuple[Report, Any]:
        """At each step, `correct(weights, gradients, notes)` gives the gradients to follow, and the next notes."""

        def step(before: Any, batch: Any, key: Any) -> Any:
            weights, state, notes, total = before
            loss, gradients = self._slope(weights, batch, key)
            gradients, notes = correct(weights, gradients, notes)
            weights, state = self._optimizer.update(weights, gradients, state, round)
            return weights, state, notes, total + loss.astype(np.float64) * size_of(batch)

        first = start, self._optimizer.init(start), notes, np.float64(0)
        trained, _, notes, total = self._batches.fold(step, first, data, key)
        change = tree_map(lambda after, before: after - before, trained, start)
        return report(change, total / self._batches.epochs, data, key), notes


def report(change: Any, total_loss: Any, data: Any, key: Any) -> Report:
    examples = examples_in(data, key)
    return Report(change, total_loss / np.maximum(examples, 1), examples)


class Server:
    """Aggregates the clients' changes, and hands the opposite to its optimiser as a gradient (Reddi et al., 2021)."""

    def __init__(self, weights: Any, optimizer: Optimizer, aggregator: Aggregator | None, algorithm: Any = ()) -> None:
        self._optimizer = part("server_optimizer", optimizer, Optimizer, "sgd(1.0)")
        self.aggregator, weights = or_mean("aggregator", aggregator), as_weights(weights)
        parts = tree_map(np.asarray, (optimizer.init(weights), self.aggregator.init(), algorithm))
        self.start = State(weights, np.int64(0), rw.random.key(0), *parts)
        self.state_type = rw.FederatedType(type_of(self.start), rw.SERVER)

    def offer(self, state: Any) -> tuple[Any, Any, Any]:
        """At each client: the weights, the round's number, and a key."""
        keys = rw.random.client_keys(_key(state, "clients"))
        return rw.federated_broadcast(state.weights), rw.federated_broadcast(state.round), keys

    def finish(self, state: Any, reports: Any) -> tuple[Any, Any, Any]:
        """The next state, the metrics, and at each client whether it counted."""
        result = self.aggregator.aggregate(
            state.aggregator, reports.change, reports.examples, _key(state, "aggregator")
        )
        counted = rw.federated_map(lambda weight: weight > 0, result.weights)
        total_loss, examples = rw.federated_sum(rw.federated_map(_totals, (counted, reports.loss, reports.examples)))
        given = state, result.state, result.update, result.weight, _key(state, "next")
        state, updated = rw.federated_map(self._step, given)
        loss = rw.federated_map(lambda total, examples: total / np.maximum(examples, 1), (total_loss, examples))
        metrics = {"loss": loss, "clients": count(counted), "examples": examples, "updated": updated}
        return state, rw.federated_zip(metrics | result.metrics), counted

    def _step(self, state: State, aggregator: Any, change: Any, weight: Any, key: Any) -> tuple[State, Any]:
        gradients = tree_map(lambda w, d: -d, state.weights, change)
        usable = (weight > 0) & np.all(np.stack([np.all(np.isfinite(g)) for g in leaves(gradients)]))
        weights, optimizer = rw.cond(
            usable,
            lambda: self._optimizer.update(state.weights, gradients, state.optimizer, state.round),
            lambda: (state.weights, state.optimizer),
        )
        return State(weights, state.round + 1, key, optimizer, aggregator, state.algorithm), usable

    def process(self, work: Callable[..., Report], batches: Batches, fast_math: bool) -> Process:
        """The process in which each client reports `work(data, weights, round, key)`."""

        def next(state: Any, clients: Any) -> tuple[Any, Any]:
            return self.finish(state, rw.federated_map(work, (clients, *self.offer(state))))[:2]

        one_round = compiled(next, self.state_type, batches.clients_type, fast_math=fast_math)
        return Process(one_round, self.start, noise_multiplier=self.aggregator.noise_multiplier)


def _totals(counted: Any, loss: Any, examples: Any) -> tuple[Any, Any]:
    return np.where(counted, loss * examples, 0), np.where(counted, examples, 0)


def _key(state: Any, use: str) -> Any:
    uses = ["clients", "aggregator", "next"]
    return rw.federated_map(lambda key: rw.random.split(key, len(uses))[uses.index(use)], state.key)
