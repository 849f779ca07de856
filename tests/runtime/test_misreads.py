"""Arguments that NumPy or a plain loop would misread: reused buffers, data frames and masks."""

import functools
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rewriter as rw
from rewriter.runtime.cohort import ClientArgument, split

F32 = np.float32
PAIR, VECTOR = rw.TensorType(F32, [2]), rw.TensorType(F32, [None])
FRAMES = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
MASKED = np.ma.array([1, 1e9], mask=[0, 1], dtype=F32)


@pytest.fixture(params=["fast", "interpreted"])
def echo(request):
    """Gives back the clients' arguments as the runtime read them."""

    def echo(members, *args):
        types = [rw.FederatedType(member, rw.CLIENTS) for member in members]
        comp = rw.federated_computation(*types)((lambda x: x) if len(types) == 1 else lambda x, y: (x, y))
        return comp(*args) if request.param == "fast" else rw.interpret(comp, *args)

    return echo


class Refilled:
    """It can be iterated again and again, as a data loader can."""

    def __init__(self, shape, wrap=lambda buffer: buffer):
        self.buffer, self.wrap = np.zeros(shape, F32), wrap

    def __iter__(self):
        for value in (1, 2, 3):
            self.buffer[...] = value
            yield self.wrap(self.buffer)


@pytest.mark.parametrize("kind", [iter, lambda loader: loader], ids=["iterator", "iterable"])
@pytest.mark.parametrize(("type_", "shape"), [(F32, ()), (PAIR, 2), (VECTOR, 2)])
def test_an_iterable_may_refill_its_buffer(echo, kind, type_, shape):
    expected = [np.full(shape, value) for value in (1, 2, 3)]
    np.testing.assert_equal(echo([type_], kind(Refilled(shape))), expected)
    np.testing.assert_equal(echo([rw.SequenceType(type_)], [kind(Refilled(shape))]), [expected])
    batches = echo([rw.SequenceType({"x": type_})], [kind(Refilled(shape, lambda buffer: {"x": buffer}))])
    np.testing.assert_equal([batch["x"] for batch in batches[0]], expected)
    shards = rw.Shards([lambda: [0], lambda: [0, 0]])
    np.testing.assert_equal(echo([F32, type_], shards, kind(Refilled(shape)))[1], expected)
    unplaced = rw.local_computation(rw.SequenceType(type_))(lambda sequence: sequence)
    np.testing.assert_equal(unplaced(kind(Refilled(shape))), expected)


@pytest.mark.parametrize("container", [rw.Stacked, list, iter, np.asarray])
@pytest.mark.parametrize("type_", [PAIR, VECTOR])
def test_a_loader_may_refill_its_buffer(echo, container, type_):
    buffer = np.zeros((1, 2), F32)

    def load(value):
        buffer[:] = value
        return container(buffer)

    def shards(*values):
        return rw.Shards([functools.partial(load, value) for value in values])

    np.testing.assert_equal(echo([type_], shards(1, 2)), [[1, 1], [2, 2]])
    if container is not iter:
        np.testing.assert_equal(echo([type_] * 2, shards(1, 2), shards(3, 4)), [[[1, 1], [2, 2]], [[3, 3], [4, 4]]])


HOLDS = {
    "nothing": lambda x, stacked: None,
    "the array": lambda x, stacked: x,
    "a view": lambda x, stacked: x[1:],
    "its buffer": lambda x, stacked: memoryview(x),
    "a weak reference": lambda x, stacked: weakref.ref(x),
    "what it returned": lambda x, stacked: stacked,
}


@pytest.mark.parametrize("held", HOLDS)
@pytest.mark.parametrize("in_struct", [False, True])
def test_a_loaded_array_is_copied_only_if_the_loader_can_still_reach_it(held, in_struct):
    addresses, kept = [], []

    def load():
        x = np.ones((3, 2), F32)
        stacked = rw.Stacked({"x": x} if in_struct else x)
        addresses.append(x.ctypes.data)
        kept.append(HOLDS[held](x, stacked))
        return stacked

    type_ = rw.FederatedType({"x": PAIR} if in_struct else PAIR, rw.CLIENTS)
    arrays = split([ClientArgument.of(rw.Shards([load]), type_, "x")], None)[0].load().arguments[0].members.arrays
    assert ((arrays[0] if in_struct else arrays).ctypes.data == addresses[0]) == (held == "nothing")


def test_a_loaded_memory_map_is_not_copied(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((3, 2), F32))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    argument = ClientArgument.of(rw.Shards([lambda: mapped]), rw.FederatedType(PAIR, rw.CLIENTS), "x")
    assert np.shares_memory(split([argument], None)[0].load().arguments[0].members.arrays, mapped)


@FRAMES
def test_a_data_frame_is_not_a_list(echo, frame):
    table = frame({"0": [1.0, 2.0], "1": [3.0, 4.0]})
    for members, argument in [([PAIR], table), ([rw.SequenceType(PAIR)], [table]), ([F32], rw.Shards([lambda: table]))]:
        with pytest.raises(TypeError, match="give one of its columns, or its to_numpy"):
            echo(members, argument)


@FRAMES
def test_a_data_frame_is_a_struct_of_its_columns(echo, frame):
    table = frame({"b": [1.0, 2.0], "a": [3.0, 4.0]})
    assert echo([{"a": F32, "b": F32}], rw.Stacked(table)) == [{"a": 3, "b": 1}, {"a": 4, "b": 2}]
    np.testing.assert_equal(echo([{"a": VECTOR, "b": VECTOR}], [table]), [{"a": [3, 4], "b": [1, 2]}])


@pytest.mark.parametrize(
    ("type_", "clients"),
    [
        (F32, MASKED),
        (F32, list(MASKED)),
        (np.int32, list(MASKED.astype(int))),
        (VECTOR, [MASKED]),
        (PAIR, rw.Stacked([MASKED])),
        (rw.TensorType(F32, [1, 2]), [[MASKED]]),
        (rw.SequenceType(F32), [MASKED]),
        ({"x": F32}, np.ma.array([(1,), (2,)], [("x", F32)], mask=[(0,), (1,)])),
    ],
)
def test_a_masked_argument_is_refused(echo, type_, clients):
    with pytest.raises(TypeError, match="masked elements"):
        echo([type_], clients)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * MASKED,
        lambda x: x * [MASKED],
        lambda x: (x, MASKED),
        lambda x: np.where(x > 0, x, MASKED),
        lambda x: np.concatenate([x, MASKED]),
        lambda x: x + rw.logsumexp(MASKED),
        lambda x: x + rw.scatter_add(MASKED, [0], 1.0),
        lambda x: rw.scan(lambda total, row: (total + row, None), x[0], MASKED)[0],
    ],
)
def test_a_masked_constant_is_refused(body):
    with pytest.raises(TypeError, match="masked elements"):
        rw.local_computation(PAIR)(body)


def test_a_mask_that_hides_nothing_is_no_obstacle():
    clear = np.ma.array([1, 2], mask=False, dtype=F32)
    assert rw.local_computation(PAIR)(lambda x: x * clear)(clear).tolist() == [1, 4]
