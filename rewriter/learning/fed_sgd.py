"""FedSGD (McMahan et al., 2017): one step at the server, on the gradient of all the cohort's examples."""

from collections.abc import Callable
from typing import Any

import numpy as np

import rewriter as rw
from rewriter.learning.aggregators import Aggregator
from rewriter.learning.batches import Batches, size_of, with_key
from rewriter.learning.optimizers import Optimizer
from rewriter.learning.rounds import Process, Report, Server, report
from rewriter.learning.trees import scaled, tree_map, zeros_like


def fed_sgd(
    loss: Callable[..., Any],
    weights: Any,
    example_batch: Any,
    *,
    server_optimizer: Optimizer,
    batch_size: int | None = None,
    aggregator: Aggregator | None = None,
    examples_per_client: int | None = None,
    fast_math: bool = True,
) -> Process:
    """Each client sends its gradient, negated. `batch_size` only bounds its memory. The rest is as for `fed_avg`."""
    batches, slope = Batches(example_batch, batch_size, examples_per_client), rw.value_and_grad(with_key("loss", loss))

    def work(data: Any, weights: Any, round: Any, key: Any) -> Report:
        def step(before: Any, batch: Any, key: Any) -> Any:
            (change, total), (loss, gradients) = before, slope(weights, batch, key)
            share = scaled(gradients, size_of(batch) / size_of(data))
            return tree_map(np.subtract, change, share), total + loss.astype(np.float64) * size_of(batch)

        change, total = batches.fold(step, (zeros_like(weights), np.float64(0)), data, key)
        return report(change, total, data, key)

    return Server(weights, server_optimizer, aggregator).process(work, batches, fast_math)
