"""Datasets against Python's lists. Each is reduced and iterated, from a sequence and from a tensor."""

import itertools

import numpy as np
import pytest

import rewriter as rw
from rewriter.api.computation import to_computation
from tests.tff_import.building import load, section

NUMBERS, ROW = rw.SequenceType(np.int32), rw.TensorType(np.int32, [None])
n = np.int64


def appended(g, seen, element):
    """Notes an element, then -1."""
    return g.ConcatV2(seen, g.Reshape(element, [-1]), [-1], 0)


def reduced(g, dataset):
    return g.ReduceDataset(dataset, [], f=g.function(2, appended), Tstate=[np.int32])


def iterated(g, dataset):
    def body(g, goes_on, seen, iterator):
        following = g.IteratorGetNextAsOptional(iterator)
        present = g.OptionalHasValue(following)
        note = g.function(2, lambda g, seen, following: appended(g, seen, g.OptionalGetValue(following)))
        return [
            present,
            g.If(present, seen, following, then_branch=note, else_branch=g.function(2, lambda g, s, f: s)),
            iterator,
        ]

    iterator = g.AnonymousIteratorV3()
    g.effect(g.MakeIterator(dataset, iterator))
    return g.While(True, [], iterator, cond=g.function(3, lambda g, goes_on, *rest: goes_on), body=g.function(3, body))[
        1
    ]


def batches(xs, size):
    return [xs[i : i + size] for i in range(0, len(xs), size)]


def zipped(g, d):
    pairs = g.ZipDataset(d, g.RangeDataset(n(5), n(2**63 - 1), n(2), output_types=[np.int64]))
    return g.MapDataset(pairs, f=g.function(2, lambda g, x, i: g.Pack(x, g.Cast(i, DstT=np.int32))))


def below(g, limit):
    return g.function(1, lambda g, x: g.Less(x, limit))


TRANSFORMATIONS = {
    "plain": (lambda g, d: g.PrefetchDataset(d, n(1)), lambda xs: xs),
    "map": (
        lambda g, d: g.MapDataset(d, 3, f=g.function(2, lambda g, x, k: g.Mul(x, k))),
        lambda xs: [3 * x for x in xs],
    ),
    "parallel map": (
        lambda g, d: g.ParallelMapDatasetV2(d, n(2), f=g.function(1, lambda g, x: g.Neg(x))),
        lambda xs: [-x for x in xs],
    ),
    "take": (lambda g, d: g.TakeDataset(d, n(2)), lambda xs: xs[:2]),
    "take all": (lambda g, d: g.TakeDataset(d, n(-1)), lambda xs: xs),
    "skip": (lambda g, d: g.SkipDataset(d, n(2)), lambda xs: xs[2:]),
    "skip all": (lambda g, d: g.SkipDataset(d, n(-1)), lambda xs: []),
    "shard": (lambda g, d: g.ShardDataset(d, n(2), n(1)), lambda xs: xs[1::2]),
    "repeat": (lambda g, d: g.RepeatDataset(d, n(2)), lambda xs: xs * 2),
    "for ever": (lambda g, d: g.TakeDataset(g.RepeatDataset(d, n(-1)), n(7)), lambda xs: (xs * 7)[:7]),
    "batch": (lambda g, d: g.BatchDatasetV2(d, n(2), False), lambda xs: batches(xs, 2)),
    "whole batches": (lambda g, d: g.BatchDatasetV2(d, n(2), True), lambda xs: batches(xs, 2)[: len(xs) // 2]),
    "unbatch": (lambda g, d: g.UnbatchDataset(g.BatchDatasetV2(d, n(3), False)), lambda xs: xs),
    "zip": (zipped, lambda xs: list(zip(xs, itertools.count(5, 2)))),
    "concatenate": (lambda g, d: g.ConcatenateDataset(d, g.TensorDataset(8)), lambda xs: [*xs, 8]),
    "filter": (lambda g, d: g.FilterDataset(d, predicate=below(g, 4)), lambda xs: [x for x in xs if x < 4]),
    "take while": (
        lambda g, d: g.TakeWhileDataset(d, predicate=below(g, 4)),
        lambda xs: list(itertools.takewhile(lambda x: x < 4, xs)),
    ),
    "flat map": (
        lambda g, d: g.FlatMapDataset(d, f=g.function(1, lambda g, x: g.TensorSliceDataset(g.Range(0, x, 1)))),
        lambda xs: [i for x in xs for i in range(x)],
    ),
}


def programs(build):
    yield load(section(NUMBERS, ROW, build))
    yield load(section(ROW, ROW, lambda g, row: build(g, g.TensorSliceDataset(row))))


@pytest.mark.parametrize("read", [reduced, iterated])
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation(name, read):
    transform, model = TRANSFORMATIONS[name]
    for program in programs(lambda g, dataset: read(g, transform(g, dataset))):
        for numbers in ([], [2], [3, 0, 4, 1, 5]):
            wanted = [x for element in model(numbers) for x in (*np.ravel(element), -1)]
            assert rw.interpret(program, numbers).tolist() == wanted
            assert to_computation(program)(numbers).tolist() == wanted


def test_a_for_loop_that_breaks_stops_its_effects():
    """AutoGraph writes such a loop as a scan, a take_while and a reduction."""

    def build(g, dataset):
        def step(g, total, x, calls):
            g.effect(g.AssignAddVariableOp(calls, 1))
            return [g.AddV2(total, x), total]

        calls = g.VarHandleOp()
        g.effect(g.AssignVariableOp(calls, 0))
        totals = g.ScanDataset(dataset, 0, calls, f=g.function(3, step), Tstate=[np.int32])
        seen = g.effect(reduced(g, g.TakeWhileDataset(totals, predicate=below(g, 4))))
        return appended(g, seen, g.ReadVariableOp(calls))

    for program in programs(build):
        assert rw.interpret(program, [1, 2, 3, 4, 5, 6]).tolist() == [0, -1, 1, -1, 3, -1, 4, -1]


def test_an_iterator_fails_past_the_end():
    def build(g, dataset):
        iterator = g.AnonymousIteratorV3()
        g.effect(g.MakeIterator(dataset, iterator))
        return g.Pack(g.effect(g.IteratorGetNext(iterator)), g.IteratorGetNext(iterator))

    for program in programs(build):
        assert rw.interpret(program, [4, 5, 6]).tolist() == [4, 5]
        with pytest.raises((IndexError, ValueError)):
            rw.interpret(program, [4])


def test_named_fields_are_sorted_in_the_graph():
    given, returned = rw.SequenceType({"y": np.int32, "x": np.int32}), rw.SequenceType({"b": np.int32, "a": np.int32})
    program = load(
        section(given, returned, lambda g, d: g.MapDataset(d, f=g.function(2, lambda g, x, y: [g.Neg(x), y])))
    )
    (element,) = rw.interpret(program, [{"x": 1, "y": 2}])
    assert (element.a, element.b) == (-1, 2)
