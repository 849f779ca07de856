"""Federated averaging (McMahan et al., 2017), and FedProx (Li et al., 2020), which adds one term to it."""

from collections.abc import Callable
from typing import Any

from rewriter.learning.aggregators import Aggregator
from rewriter.learning.batches import Batches
from rewriter.learning.checks import number
from rewriter.learning.optimizers import Optimizer, sgd
from rewriter.learning.rounds import Descent, Process, Report, Server
from rewriter.learning.trees import tree_map

FULL_STEP = sgd(1.0)


def fed_avg(
    loss: Callable[..., Any],
    weights: Any,
    example_batch: Any,
    *,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer = FULL_STEP,
    epochs: int = 1,
    batch_size: int | None = None,
    aggregator: Aggregator | None = None,
    shuffle: bool = True,
    examples_per_client: int | None = None,
    proximal_strength: float = 0.0,
    fast_math: bool = True,
) -> Process:
    """Each client trains the model on its own examples, and the server steps along their aggregated change.

    loss                 `loss(weights, batch)`, a mean over the batch. If it has a parameter `key`, it gets a new key.
    example_batch        a struct of arrays like a client's, with any number of examples on axis 0
    batch_size           by default, all of a client's examples. The last batch of an epoch may be short.
    aggregator           by default, the mean weighted by examples
    examples_per_client  their number, if every client has the same; known sizes let the compiler do more
    proximal_strength    see `fed_prox`
    """
    batches = Batches(example_batch, batch_size, examples_per_client, epochs, shuffle)
    descend, mu = Descent(loss, client_optimizer, batches), number("proximal_strength", proximal_strength)

    def work(data: Any, start: Any, round: Any, key: Any) -> Report:
        def pulled_back(weights: Any, gradients: Any, notes: Any) -> tuple[Any, Any]:
            return tree_map(lambda g, w, w0: g + mu * (w - w0), gradients, weights, start) if mu else gradients, notes

        return descend(start, data, round, key, pulled_back)[0]

    return Server(weights, server_optimizer, aggregator).process(work, batches, fast_math)


def fed_prox(
    loss: Callable[..., Any], weights: Any, example_batch: Any, *, proximal_strength: float, **settings: Any
) -> Process:
    """`fed_avg`, where clients also descend `proximal_strength / 2` times their squared distance from the server."""
    return fed_avg(loss, weights, example_batch, proximal_strength=proximal_strength, **settings)
