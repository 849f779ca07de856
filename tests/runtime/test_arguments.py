"""Arguments bind, and bad ones are named, alike in the interpreter and on the fast path."""

import collections
import dataclasses

import numpy as np
import pytest

import rewriter as rw
from rewriter.api.computation import to_computation

Pair = collections.namedtuple("Pair", "count values")
RECORD = rw.StructType({"count": np.int32, "values": rw.TensorType(np.float32, [2])})


@dataclasses.dataclass
class Record:
    values: list
    count: int


def clients(member):
    return rw.FederatedType(member, rw.CLIENTS)


@rw.federated_computation(clients(RECORD), clients(np.float32))
def totals(records, weights):
    return rw.federated_sum(records), rw.federated_sum(weights)


@rw.federated_computation(clients(np.float32))
def centred(values):
    mean = rw.federated_broadcast(rw.federated_mean(values))
    return rw.federated_map(lambda x, m: x - m, (values, mean))


@pytest.fixture(params=["interpreter", "fast path"])
def call(request):
    return rw.interpret if request.param == "interpreter" else lambda comp, *args, **kwargs: comp(*args, **kwargs)


@pytest.mark.parametrize(
    "records",
    [
        lambda: [(1, [1, 2]), [2.0, (3, 4)]],
        lambda: [{"values": [1, 2], "count": 1}, Pair(2, np.array([3.0, 4.0]))],
        lambda: (record for record in [Record([1, 2], 1), Record([3, 4], 2)]),
        lambda: rw.Stacked({"values": [[1, 2], [3, 4]], "count": np.array([1, 2])}),
        lambda: np.array([(1, [1, 2]), (2, [3, 4])], [("count", "i8"), ("values", "f8", 2)]),
        lambda: rw.Shards([lambda: [(1, [1, 2])], list, lambda: rw.Stacked(([2], [[3, 4]]))]),
    ],
)
def test_every_container_gives_the_same(call, records):
    total, weight = call(totals, records(), weights=range(2))
    assert (total["count"], total["values"].tolist(), weight) == (3, [4, 6], 1)
    assert type(total["count"]) is np.int32 and type(weight) is np.float32


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ((1.5, [1, 2]), r"client 1, field \.count: wanted int32, but given float \(1.5\); a cast .* change 1.5"),
        ((2**31, [1, 2]), r"client 1, field \.count: .* would change 2147483648"),
        ((2**70, [1, 2]), r"client 1, field \.count: .* would change"),
        ((np.nan, [1, 2]), r"client 1, field \.count: .* would change nan"),
        ((None, [1, 2]), r"client 1, field \.count: wanted int32, but given None"),
        ((1, [1, 2, 3]), r"client 1, field \.values: wanted float32\[2\], .* its shape is \[3\]"),
        ((1, [1, [2]]), r"client 1, field \.values: .* not a rectangular array"),
        ((1, ["1", "2"]), r"client 1, field \.values: wanted float32\[2\]"),
        ((1, np.ma.masked_equal([1, 2], 2)), r"client 1, field \.values: .* masked"),
        (7, r"client 1: wanted <count=int32,values=float32\[2\]>, but given int \(7\)"),
        ({"count": 1, "value": 2}, "client 1: .* lacks the field 'values', it has the unknown field 'value'"),
    ],
)
@pytest.mark.parametrize("container", [list, iter])
def test_a_mismatch_names_argument_client_field_and_line(call, container, second, message):
    with pytest.raises(TypeError, match="in a call of totals, argument 'records', " + message) as caught:
        call(totals, container([(1, [1, 2]), second]), [1, 2])
    assert f'File "{__file__}", line' in str(caught.value)


def test_a_mismatch_in_stacked_arrays_and_shards_is_located(call):
    with pytest.raises(TypeError, match=r"'records', shard 1, client 2, field \.count: .* change 0.5"):
        call(totals, rw.Shards([list, lambda: rw.Stacked(([1, 2, 0.5], np.ones((3, 2))))]), [1, 2, 3])
    with pytest.raises(TypeError, match=r"'records', field \.values: the numbers of clients differ: it has 3"):
        call(totals, rw.Stacked(([1, 2], np.ones((3, 2)))), [1, 2])


@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_unequal_counts_name_both_arguments(call, container, count):
    with pytest.raises(ValueError, match=rf"differ: argument .* but argument .* client {min(count, 2)} lacks"):
        call(totals, container([(1, [1, 2])] * 2), container([1] * count))


@pytest.mark.parametrize("values", [[1, 2], iter, rw.Shards([lambda: [1, 2]])])
@pytest.mark.parametrize("count", [0, 3])
def test_num_clients_must_agree(call, values, count):
    total = rw.federated_computation(clients(np.int32))(lambda x: rw.federated_sum(x))
    with pytest.raises(ValueError, match=f"num_clients is {count}"):
        call(total, iter([1, 2]) if values is iter else values, num_clients=count)


def test_num_clients_is_asked_for_only_where_needed(call):
    server = rw.FederatedType(np.int32, rw.SERVER)
    assert call(rw.federated_computation(server)(lambda x: rw.federated_broadcast(x)), 2) == 2
    counted = rw.federated_computation(server)(lambda x: rw.federated_sum(rw.federated_broadcast(x)))
    assert call(counted, x=2, num_clients=5) == 10
    with pytest.raises(ValueError, match="pass num_clients="):
        call(counted, 2)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (([],), {}, "'weights', of type {float32}@CLIENTS, is missing"),
        (([], [], []), {}, "takes 2 arguments"),
        (([], []), {"records": []}, "'records' is given twice"),
        (([],), {"weight": []}, "'weight' is not one of"),
        (([], 1.0), {}, "argument 'weights': .* one item for each client"),
        (([], {"a": 1.0}), {}, r"argument 'weights': .* values\(\)"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(call, args, kwargs, message):
    with pytest.raises(TypeError, match=message):
        call(totals, *args, **kwargs)


def test_large_integers_come_through_unchanged(call):
    same = rw.federated_computation(clients(np.uint64))(lambda x: x)
    assert call(same, [2**63 + 1, 1, 2.0]) == [2**63 + 1, 1, 2]


def test_sequences_may_be_ragged_or_stacked(call):
    sums = rw.federated_computation(clients(rw.SequenceType(np.int32)))(lambda x: rw.federated_map(rw.sequence_sum, x))
    assert call(sums, [[1, 2], [], iter([4]), np.arange(4)]) == [3, 0, 4, 6]
    assert call(sums, rw.Stacked(np.arange(6).reshape(2, 3))) == [3, 12]
    with pytest.raises(TypeError, match=r"client 1, field \[2\]"):
        call(sums, [np.ones(2), np.array([1, 2, 2.5])])


def test_results_are_new_and_arguments_untouched(call):
    vector = rw.TensorType(np.float32, [2])

    @rw.federated_computation(rw.FederatedType(vector, rw.SERVER), clients(vector))
    def program(model, data):
        return model, model, data, rw.federated_map(lambda x: -x * 2 + x, data)

    model, data = np.ones(2, np.float32), np.ones((2, 2), np.float32)
    first, second, same, mapped = call(program, model, rw.Stacked(data))
    arrays = [model, data, first, second, *same, *mapped]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    assert (data == 1).all() and all(array.flags.writeable for array in arrays)


def test_a_generator_may_refill_one_buffer(call):
    def refilled():
        buffer = np.zeros(2, np.float32)
        for i in range(4):
            buffer[:] = i
            yield i, buffer

    assert call(totals, refilled(), [0] * 4)[0]["values"].tolist() == [6, 6]


def test_shards_read_files(call, tmp_path):
    np.save(tmp_path / "a.npy", np.array([1.0, 2.0]))
    np.savez(tmp_path / "b.npz", np.array([6.0]))
    assert call(centred, rw.Shards([tmp_path / "a.npy", str(tmp_path / "b.npz")])) == [-2, -1, 3]
    (tmp_path / "c.npy").write_text("1,2")
    with pytest.raises(ValueError, match=r"(?s)c.npy cannot be read.*shard 1 of argument 'values'"):
        call(centred, rw.Shards([tmp_path / "a.npy", tmp_path / "c.npy"]))
    with pytest.raises(ValueError, match="give a function that reads it"):
        rw.Shards(["table.csv"])


def test_two_passes_refuse_an_iterator_before_reading_it():
    values = iter([1.0, 2.0])
    with pytest.raises(ValueError, match="argument 'values' is an iterator that can be read only once"):
        centred(values)
    assert list(values) == [1.0, 2.0]


def test_a_loader_that_changes_between_passes_is_caught():
    once = iter([1.0, 2.0])
    with pytest.raises(ValueError, match="has 0, but an earlier pass found 2"):
        centred(rw.Shards([lambda: once]))


def test_a_function_may_be_an_argument(call):
    twice = rw.parse("(arg:<f=(int32 -> int32),x=int32> -> arg.f(arg.f(arg.x)))")
    twice = to_computation(twice)
    assert call(twice, lambda x: x + 3, 1) == 7
    assert call(twice, rw.local_computation(np.int32)(lambda x: x * 3), 1) == 9
    with pytest.raises(TypeError, match=r"argument 'f', in its result: .* change 0.5"):
        call(twice, lambda x: 0.5, 1)
    with pytest.raises(TypeError, match=r"argument 'f': wanted \(int32 -> int32\), but given int"):
        call(twice, 3, 1)
