"""Cuts a shard's clients into blocks. The cuts depend on the data alone: never on its container, or on threads.

Where all clients have one size, a block is a run of them. Otherwise a window of clients is sorted by size first, so
that each block holds few shapes.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rewriter.backends.batches import Batch, take
from rewriter.graph.costs import BLOCK_BYTES, Cost, size_in_bytes
from rewriter.language.types import TensorType, leaves
from rewriter.ops import Array
from rewriter.runtime.cohort import Shard
from rewriter.runtime.vectorised.reading import Reader, measure

BLOCK_CLIENTS = 1 << 17
WINDOW_BYTES = 32 << 20
WINDOW_CLIENTS = 1 << 14
_GROWTH = 16


@dataclass(frozen=True, eq=False)
class Window:
    """Neighbouring clients, from client `start` of their shard, with what they hold and cost in all."""

    start: int
    count: int
    batches: list[Batch]
    size: int
    cost: Cost
    # The lanes of each block, or None for all in order.
    blocks: Sequence[Array | None] = (None,)


class Block(NamedTuple):
    """The clients of a window that run together: those in `lanes`, or all."""

    shard: Shard
    window: Window
    lanes: Array | None

    @property
    def size(self) -> int:
        return self.window.count if self.lanes is None else len(self.lanes)

    def batches(self) -> list[Batch]:
        return self.window.batches if self.lanes is None else take(self.window.batches, self.lanes)

    def positions(self) -> Array:
        clients = self.window.start + (np.arange(self.size) if self.lanes is None else self.lanes)
        return np.stack([np.full(self.size, self.shard.index or 0), clients], axis=1, dtype=np.int64)


def windows(
    shard: Shard, again: Sequence[bool], cost: Callable[[int], Cost], most: int, block_size: int | None, retained: int
) -> Iterator[Window]:
    """Reads a loaded shard.

    `cost` is a client's, given its largest unknown dimension. A block has `block_size` clients if that is given, and
    otherwise at most `most`. Each client leaves `retained` bytes until its window is done.
    """
    readers = [Reader(argument, shard, later) for argument, later in zip(shard.arguments, again)]
    types = [leaf for reader in readers for leaf in leaves(reader.member)]
    uniform = all(isinstance(leaf, TensorType) and None not in leaf.shape for leaf in types)
    each = sum(size_in_bytes(leaf, 0) for leaf in types)
    wanted = block_size or max(1, min(most, int(BLOCK_BYTES // (cost(0).share(each) + 1))))
    start, wanted = 0, wanted if uniform else _GROWTH
    while True:
        parts = [reader.read(wanted) for reader in readers]
        counts = {count for count, _ in parts} or {min(wanted, (shard.num_clients or 0) - start)}
        count = min(counts)
        if len(counts) > 1 or count < wanted or (shard.num_clients is not None and start + count > shard.num_clients):
            read = [(reader.argument, reader.done) for reader in readers]
            shard.check_counts(read, unfinished=max(counts) == wanted)
        batches = [batch for _, columns in parts for batch in columns]
        last = count < wanted
        if count and uniform:
            yield Window(start, count, batches, count * each, Cost(count * cost(0).memory, count * cost(0).work))
        elif count:
            window = _sorted(start, count, batches, *measure(batches, types, count), cost, most, block_size)
            fitting = WINDOW_BYTES // (window.size // count + retained + 1)
            wanted = max(_GROWTH // 4, min(wanted * _GROWTH, WINDOW_CLIENTS, fitting))
            yield window
        if last:
            return
        start += count


def _sorted(
    start: int,
    count: int,
    batches: list[Batch],
    sizes: Array,
    largest: Array,
    cost: Callable[[int], Cost],
    most: int,
    block_size: int | None,
) -> Window:
    # Costs are worked out for powers of two alone.
    powers = np.frexp(np.maximum(largest - 1, 0))[1]
    memory, work = np.zeros(count), 0
    for power in np.unique(powers).tolist():
        lanes, each = powers == power, cost(1 << power)
        memory[lanes], work = each.share(sizes[lanes]), work + each.work * int(lanes.sum())
    total = Cost(int(memory.sum()), work)
    order = np.argsort(sizes, kind="stable")
    shares = np.maximum(memory[order] / BLOCK_BYTES, 1 / most)
    numbers = np.arange(count) // block_size if block_size else (np.cumsum(shares) - shares).astype(np.int64)
    ends = [0, *(np.flatnonzero(np.diff(numbers)) + 1), count]
    blocks = [order[first:last] for first, last in itertools.pairwise(ends)]
    return Window(start, count, batches, int(sizes.sum()), total, blocks if len(blocks) > 1 else (None,))
