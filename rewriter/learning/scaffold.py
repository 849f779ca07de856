"""SCAFFOLD (Karimireddy et al., 2020): control variates correct each client's drift.

A client's next control is the mean of its gradients in the round. Under plain SGD that is the paper's option II, and
unlike that formula it stays right under momentum and schedules.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import rewriter as rw
from rewriter.learning.aggregators import Aggregator
from rewriter.learning.batches import Batches
from rewriter.learning.checks import whole
from rewriter.learning.fed_avg import FULL_STEP
from rewriter.learning.optimizers import Optimizer
from rewriter.learning.rounds import Descent, Process, Report, Server, State, as_weights, compiled, type_of
from rewriter.learning.trees import scaled, squared_norm, tree_map, zeros_like


def scaffold(
    loss: Callable[..., Any],
    weights: Any,
    example_batch: Any,
    *,
    population: int,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = FULL_STEP,
    epochs: int = 1,
    batch_size: int | None = None,
    aggregator: Aggregator | None = None,
    shuffle: bool = True,
    examples_per_client: int | None = None,
    fast_math: bool = True,
) -> Process:
    """As `fed_avg`, for a `population` of so many clients, each of which keeps its control between rounds.

    The controls' changes go by a plain sum, and not through the aggregator.
    """
    batches = Batches(example_batch, batch_size, examples_per_client, epochs, shuffle)
    descend, zeros = Descent(loss, client_optimizer, batches), zeros_like(as_weights(weights))
    server, share = Server(weights, server_optimizer, aggregator, zeros), 1 / whole("population", population)

    def work(data: Any, own: Any, shared: Any, start: Any, round: Any, key: Any) -> tuple[Report, Any]:
        drift = tree_map(np.subtract, shared, own)

        def corrected(weights: Any, gradients: Any, notes: Any) -> tuple[Any, Any]:
            total, steps = notes
            return tree_map(np.add, gradients, drift), (tree_map(np.add, total, gradients), steps + 1)

        report, (total, steps) = descend(start, data, round, key, corrected, (zeros_like(start), np.int64(0)))
        return report, scaled(total, 1 / np.maximum(steps, 1))

    def settle(counted: Any, proposed: Any, own: Any) -> tuple[Any, Any]:
        ok = counted & np.isfinite(squared_norm(proposed))
        control = tree_map(lambda new, old: np.where(ok, new, old), proposed, own)
        return control, tree_map(np.subtract, control, own)

    def follow(state: State, total: Any) -> State:
        return state._replace(algorithm=tree_map(np.add, state.algorithm, scaled(total, share)))

    def next(state: Any, clients: Any, client_states: Any) -> tuple[Any, Any, Any]:
        given = clients, client_states, rw.federated_broadcast(state.algorithm), *server.offer(state)
        reports, proposed = rw.federated_map(work, given)
        state, metrics, counted = server.finish(state, reports)
        controls, changes = rw.federated_map(settle, (counted, proposed, client_states))
        return rw.federated_map(follow, (state, rw.federated_sum(changes))), metrics, controls

    types = server.state_type, batches.clients_type, rw.FederatedType(type_of(zeros), rw.CLIENTS)
    return Process(compiled(next, *types, fast_math=fast_math), server.start, client_state=zeros)
