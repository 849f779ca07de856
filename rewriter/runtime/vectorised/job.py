"""One pass over the clients, with the server's values: runs shards, merges their states, and finishes."""

import contextlib
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from rewriter.backends.batches import Batch, assemble
from rewriter.graph.costs import Cost
from rewriter.language.terms import Term
from rewriter.language.types import FunctionType
from rewriter.ops import Array
from rewriter.runtime.cohort import Shard
from rewriter.runtime.progress import Progress
from rewriter.runtime.settings import Settings, cores
from rewriter.runtime.vectorised import blocks
from rewriter.runtime.vectorised.blocks import Window
from rewriter.runtime.vectorised.collectors import COLLECTORS, Bound, Fold
from rewriter.runtime.vectorised.plan import Pass, Plan, held_inputs, item_inputs
from rewriter.runtime.vectorised.reading import measure
from rewriter.runtime.vectorised.threads import map_in_order, serial_blas

_State = TypeVar("_State")

# Small blocks keep the progress bar moving while each client runs Python.
_FOREIGN_BLOCK_CLIENTS = 64
# Data may set a dimension that no input shows, so none is taken to be smaller than this.
_LEAST_UNKNOWN = 16


@dataclass(frozen=True)
class Partial:
    """What neighbouring shards come to: each one's number of clients, each sink's state or None, and any warnings."""

    counts: tuple[int, ...]
    states: Sequence[Any]
    doubts: tuple[str, ...] = ()


class Tree(Generic[_State]):
    """Merges neighbours `fan_in` at a time, layer by layer, as they arrive. A lone one goes up as it is."""

    def __init__(self, merge: Callable[[Sequence[_State]], _State], fan_in: int) -> None:
        self._merge, self._fan_in = merge, fan_in
        self._layers: list[list[_State]] = []

    def add(self, state: _State) -> None:
        for layer in self._layers:
            layer.append(state)
            if len(layer) < self._fan_in:
                return
            state = self._merge(layer[:])
            layer.clear()
        self._layers.append([state])

    def root(self) -> _State | None:
        carried: list[_State] = []
        for layer in self._layers:
            states = layer + carried
            carried = [self._merge(states)] if len(states) > 1 else states
        return carried[0] if carried else None


class _Tally:
    """One shard's states so far. `waiting` holds the items of a window's blocks, for the sinks that need an order."""

    def __init__(self, job: "Job", shard: Shard) -> None:
        self.shard, self.count = shard, 0
        self.native = False
        self.trees = [Tree(functools.partial(functools.reduce, each.merge), 2) for each in job.collectors]
        self.waiting: list[tuple[Array, list[Any]]] = []
        self.doubts: list[str] = []

    def partial(self) -> Partial:
        return Partial((self.count,), [tree.root() for tree in self.trees], tuple(dict.fromkeys(self.doubts)))


class _Block(NamedTuple):
    tally: _Tally
    window: Window
    lanes: Array | None


class Job:
    """It pickles, so that shards can run and merge in other processes, with the same bits.

    A shard comes with the arguments that the pass works on, then any that are only to be checked.
    `again` says of each whether a later pass reads it too.
    """

    def __init__(self, pass_: Pass, held: list[Batch], again: Sequence[bool], settings: Settings) -> None:
        self.pass_, self.held, self.again, self.settings = pass_, held, again, settings
        own = iter(held[pass_.shared :])
        self.collectors = [COLLECTORS[x.kind](x, [next(own) for _ in held_inputs(x)]) for x in pass_.sinks]
        self._captures: list[Batch] | None = None
        self._lock = threading.Lock()
        unknown = [measure([batch], [x.type_], 1)[1][0] for batch, x in zip(held, pass_.held) if not x.is_static]
        self._least_unknown = int(max([_LEAST_UNKNOWN, *unknown]))

    def __reduce__(self) -> tuple[Any, ...]:
        plan, settings = self.pass_.plan, replace(self.settings, scheduler=None)
        return _unpickle, (plan.term, plan.signature, self.pass_.index, self.held, self.again, settings)

    def run(self, shard: Shard, threads: int | None = None) -> Partial:
        """Loads and runs one shard."""
        with self._running():
            (partial,) = self._partials([shard], threads, lambda count: None)
        return partial

    def run_all(self, shards: Sequence[Shard]) -> Partial:
        """Runs the shards here. This is `run` on each, and `merge` along a `Tree`."""
        known = [shard.count for shard in shards if shard.count is not None]
        tree = Tree(self.merge, self.settings.fan_in)
        with self._running(), Progress(sum(known) if len(known) == len(shards) else None) as progress:
            for partial in self._partials(shards, None, progress.advance):
                tree.add(partial)
        return tree.root() or self.merge([])

    def merge(self, partials: Sequence[Partial]) -> Partial:
        """Merges neighbours, left to right."""
        filled = [partial.states for partial in partials if any(partial.counts)]
        with self._running():
            if filled:
                self._prepare()
            states = [functools.reduce(each.merge, column) for each, column in zip(self.collectors, zip(*filled))]
        return Partial(
            tuple(count for partial in partials for count in partial.counts),
            states or [None] * len(self.collectors),
            tuple(dict.fromkeys(doubt for partial in partials for doubt in partial.doubts)),
        )

    def finish(self, root: Partial) -> list[Batch]:
        return [batch for each, state in zip(self.collectors, root.states) for batch in each.finish(state)]

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with np.errstate(all="ignore"), serial_blas() if self.pass_.uses_blas else contextlib.nullcontext():
            yield

    def _prepare(self) -> list[Batch]:
        """Does the work that depends on no client, once, and only if there is a client."""
        with self._lock:
            if self._captures is None:
                captures, *others = self.pass_.prelude.run(1, self.held[: self.pass_.shared])
                bodies = map(Bound, self.pass_.bodies, others)
                for collector in self.collectors:
                    if isinstance(collector, Fold):
                        collector.accumulate, collector.combine = next(bodies), next(bodies)
                self._captures = captures
            return self._captures

    def _cost(self, unknown: int) -> Cost:
        return self.pass_.cost(1 << (max(unknown, self._least_unknown) - 1).bit_length())

    def _partials(
        self, shards: Iterable[Shard], threads: int | None, advance: Callable[[int], None]
    ) -> Iterator[Partial]:
        tallies: deque[_Tally] = deque()
        threads = threads or self.settings.threads or (1 if self.pass_.has_foreign else cores())
        always = self.settings.threads is not None and (self.settings.block_size is not None or self.pass_.has_foreign)

        def is_large(block: _Block) -> bool:
            return always or block.window.cost.memory > blocks.BLOCK_BYTES // 8

        with contextlib.closing(map_in_order(self._work, self._blocks(shards, tallies), threads, is_large)) as results:
            for block, result in results:
                while tallies[0] is not block.tally:
                    yield tallies.popleft().partial()
                try:
                    self._record(block, result())
                except Exception as error:
                    results.close()
                    raise self._blame(block, error) from None
                advance(block.window.count if block.lanes is None else len(block.lanes))
        yield from (tally.partial() for tally in tallies)

    def _blocks(self, shards: Iterable[Shard], tallies: deque[_Tally]) -> Iterator[_Block]:
        most = _FOREIGN_BLOCK_CLIENTS if self.pass_.has_foreign else blocks.BLOCK_CLIENTS
        for shard in shards:
            tally = _Tally(self, shard)
            tallies.append(tally)
            read = blocks.windows(
                shard.load(), self.again, self._cost, most, self.settings.block_size, self.pass_.retained
            )
            tally.native, ahead = self._choose_native(read)
            for window in itertools.chain((ahead.popleft() for _ in range(len(ahead))), read):
                tally.count += window.count
                yield from (_Block(tally, window, lanes) for lanes in window.blocks)

    def _choose_native(self, windows: Iterator[Window]) -> tuple[bool, deque[Window]]:
        """Reads ahead until the shard shows enough work for machine code. Earlier calls have no say, so runs repeat."""
        ahead: deque[Window] = deque()
        if self.settings.native is not None:
            return self.settings.native and self.pass_.native is not None, ahead
        work = size = 0
        threshold = self.pass_.native_threshold or 0
        for window in windows if threshold else ():
            ahead.append(window)
            work, size = work + window.cost.work, size + window.size
            if work >= threshold or size >= 2 * blocks.WINDOW_BYTES:
                return self.pass_.native is not None, ahead
        return False, ahead

    def _items(self, block: _Block, native: bool) -> tuple[int, list[list[Batch]]]:
        """Runs the clients' work, and gives each sink's items."""
        count, batches = block.window.inputs(block.lanes)
        inputs = batches[: len(self.pass_.routine.parameters) - self.pass_.positioned]
        if self.pass_.positioned:
            clients = block.window.start + (np.arange(count) if block.lanes is None else block.lanes)
            inputs.append(np.stack([np.full(count, block.tally.shard.index or 0), clients], axis=1, dtype=np.int64))
        inputs += self._prepare()
        # Machine code only says that something failed; NumPy says what.
        results = self.pass_.native.run(count, inputs) if native else None
        each = iter(self.pass_.work.run(count, inputs) if results is None else results)
        return count, [[next(each) for _ in item_inputs(sink)] for sink in self.pass_.sinks]

    def _work(self, block: _Block) -> list[Any]:
        """Each sink's state, or its items if it must wait for the rest of the window."""
        with np.errstate(all="ignore"):
            count, items = self._items(block, block.tally.native)
            return [
                own if collector.ordered and block.lanes is not None else self._collect(block, collector, count, own)
                for collector, own in zip(self.collectors, items)
            ]

    def _collect(self, block: _Block, collector: Any, count: int, items: list[Batch]) -> Any:
        if not block.window.start and (doubt := collector.doubt(count, items)):
            block.tally.doubts.append(doubt)
        return collector.collect(count, items)

    def _record(self, block: _Block, results: list[Any]) -> None:
        tally, whole = block.tally, block.lanes is None
        if block.lanes is not None:
            tally.waiting.append((block.lanes, [x if y.ordered else None for x, y in zip(results, self.collectors)]))
        last = block.lanes is block.window.blocks[-1]
        for i, (collector, tree) in enumerate(zip(self.collectors, tally.trees)):
            if whole or not collector.ordered:
                tree.add(results[i])
            elif last:
                items = assemble([(lanes, waiting[i]) for lanes, waiting in tally.waiting])
                tree.add(self._collect(block, collector, block.window.count, items))
        if last:
            tally.waiting.clear()

    def _blame(self, block: _Block, error: Exception) -> Exception:
        """The error of the window's first client that fails alone, or else of the fewest that fail together."""

        def failure(lanes: Array) -> Exception | None:
            try:
                count, items = self._items(block._replace(lanes=lanes), native=False)
                for collector, own in zip(self.collectors, items):
                    collector.collect(count, own)
            except Exception as error:
                return error
            return None

        window = block.window
        lanes = np.arange(window.count)
        parts = np.array_split(lanes, min(window.count, max(2, len(window.blocks))))
        while found := next(((part, own) for part in parts if (own := failure(part))), None):
            lanes, error = found
            parts = np.array_split(lanes, 2) if len(lanes) > 1 else []
        name = block.tally.shard.name(window.start + lanes[0])
        error.add_note(f"at {name}" if len(lanes) == 1 else f"among the {len(lanes):,} clients from {name}")
        return error


_plan = functools.lru_cache(maxsize=8)(Plan)


def _unpickle(term: Term, signature: FunctionType, index: int, *others: Any) -> Job:
    return Job(_plan(term, signature).passes[index], *others)
