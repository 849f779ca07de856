"""A client's way through its examples."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import rewriter as rw
from rewriter.learning.checks import whole
from rewriter.learning.trees import leaves, paths, tree_map


def size_of(batch: Any) -> Any:
    return leaves(batch)[0].shape[0]


def examples_in(data: Any, key: Any) -> Any:
    """A client's number of examples. Batches are picked by position, so a longer array would lose rows unseen."""
    size, *others = (np.asarray(x.shape[0], np.int64, like=key) for x in leaves(data))
    pair = rw.Reference("pair", (np.int64, bool))
    message = "a client's arrays must have one number of examples"
    checked = rw.Operation("check", *(rw.Selection(pair, index=i) for i in (0, 1)), message=message)
    for other in others:
        size = rw.Lambda("pair", pair.type_signature, checked)(size, size == other)
    return size


def with_key(name: str, function: Any) -> Callable[[Any, Any, Any], Any]:
    """A function of weights and a batch, as one that takes a key too. It is passed on if there is a parameter `key`."""
    if not callable(function):
        raise TypeError(f"`{name}` must be a function of the weights and a batch, not {function!r:.80}")
    if "key" in inspect.signature(function).parameters:
        return lambda weights, batch, key: function(weights, batch, key=key)
    return lambda weights, batch, key: function(weights, batch)


@dataclass(frozen=True)
class Batches:
    example_batch: Any
    batch_size: int | None = None
    examples_per_client: int | None = None
    epochs: int = 1
    shuffle: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "epochs", whole("epochs", self.epochs))
        for name in ("batch_size", "examples_per_client"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole(name, getattr(self, name)))
        shapes = {"/".join(map(str, path)): np.shape(x) for path, x in paths(self.example_batch).items()}
        if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
            raise TypeError(
                f"`example_batch` must be arrays with their examples on axis 0, but has the shapes {shapes}"
            )

    @property
    def clients_type(self) -> "rw.FederatedType":
        def type_of(x: Any) -> rw.TensorType:
            return rw.TensorType(np.asarray(x).dtype, [self.examples_per_client, *np.shape(x)[1:]])

        return rw.FederatedType(tree_map(type_of, self.example_batch), rw.CLIENTS)

    def fold(self, step: Callable[[Any, Any, Any], Any], state: Any, data: Any, key: Any) -> Any:
        """`state = step(state, batch, key)` for each batch of each epoch. The last may be short, but is never empty."""
        if self.epochs == 1:
            return self._epoch(step, state, data, key)
        # Indexed and not scanned, so that work which needs no key draws none.
        keys = rw.random.split(key, self.epochs)
        return rw.scan(lambda state, i: (self._epoch(step, state, data, keys[i]), None), state, range(self.epochs))[0]

    def _epoch(self, step: Callable[[Any, Any, Any], Any], state: Any, data: Any, key: Any) -> Any:
        size, examples = self.batch_size, size_of(data)
        if size is None or (isinstance(examples, int) and examples <= size):
            return _when(examples > 0, lambda: step(state, data, key), state)
        order_key, last_key, key = rw.random.split(key, 3)
        order = rw.random.permutation(order_key, examples) if self.shuffle else np.arange(examples, like=key)
        full = examples // size

        def on_rows(state: Any, rows: Any, key: Any) -> Any:
            return step(state, tree_map(lambda x: x[rows], data), key)

        # Full batches have a known size, and so the quickest code.
        rows = order[: full * size].reshape(-1, size)
        state, _ = rw.scan(lambda state, row: (on_rows(state, *row), None), state, (rows, rw.random.split(key, full)))
        return _when(examples % size > 0, lambda: on_rows(state, order[full * size :], last_key), state)


def _when(condition: Any, work: Callable[[], Any], otherwise: Any) -> Any:
    if isinstance(condition, bool):
        return work() if condition else otherwise
    return rw.cond(condition, work, lambda: otherwise)
