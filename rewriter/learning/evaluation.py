"""Federated evaluation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import rewriter as rw
from rewriter.learning.batches import Batches, examples_in, size_of, with_key
from rewriter.learning.rounds import as_weights, compiled, type_of
from rewriter.learning.trees import scaled, tree_map


def evaluation(
    metrics: Callable[..., Any],
    weights: Any,
    example_batch: Any,
    *,
    batch_size: int | None = None,
    fast_math: bool = True,
) -> rw.Computation:
    """A computation from weights and clients to a dict of means over all their examples, with the count `examples`.

    `metrics(weights, batch)` gives a dict of means over the batch, or one mean, which is named `loss`.
    """
    batches, measure, weights = Batches(example_batch, batch_size), with_key("metrics", metrics), as_weights(weights)

    def totals(weights: Any, batch: Any, key: Any) -> Any:
        means = measure(weights, batch, key)
        named = means if isinstance(means, Mapping) else {"loss": means}
        if "examples" in named:
            raise TypeError("`examples` is the count that evaluation adds; give your metric another name")
        return scaled(tree_map(lambda x: np.asarray(x, np.float64, like=key), named), size_of(batch))

    def work(weights: Any, data: Any) -> Any:
        key = np.asarray(rw.random.key(0), like=size_of(data))
        # Only the types of this result are used, so it never runs.
        none = tree_map(lambda x: np.zeros(x.shape), totals(weights, data, key))
        sums = batches.fold(lambda sums, *given: tree_map(np.add, sums, totals(weights, *given)), none, data, key)
        return sums, examples_in(data, key)

    def means(sums: Any, examples: Any) -> Any:
        return {**tree_map(lambda total: total / examples, sums), "examples": examples}

    def evaluate(weights: Any, clients: Any) -> Any:
        return rw.federated_map(
            means, rw.federated_sum(rw.federated_map(work, (rw.federated_broadcast(weights), clients)))
        )

    return compiled(evaluate, rw.FederatedType(type_of(weights), rw.SERVER), batches.clients_type, fast_math=fast_math)
