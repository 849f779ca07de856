"""The intrinsics as a user calls them: their types and their values."""

import numpy as np
import pytest

import rewriter as rw

F32, I32 = np.float32, np.int32


def clients(member, all_equal=None):
    return rw.FederatedType(member, rw.CLIENTS, all_equal)


def server(member):
    return rw.FederatedType(member, rw.SERVER)


def same(x):
    return x


@pytest.mark.parametrize(
    ("body", "result_type", "expected"),
    [
        (lambda s, x: rw.federated_map(np.negative, s), "float32@SERVER", -10),
        (lambda s, x: rw.federated_broadcast(s), "float32@CLIENTS", 10),
        (lambda s, x: rw.federated_map(same, rw.federated_broadcast(s)), "{float32}@CLIENTS", [10, 10]),
        (lambda s, x: rw.federated_map(max_of, (rw.federated_broadcast(s), x)), "{float32}@CLIENTS", [10, 10]),
        (lambda s, x: rw.federated_map(sum, (x, x, x)), "{float32}@CLIENTS", [3, 9]),
        (lambda s, x: rw.federated_zip((s, {"a": s})), "<float32,<a=float32>>@SERVER", (10, {"a": 10})),
        (lambda s, x: rw.federated_zip([x, (x,)]), "{<float32,<float32>>}@CLIENTS", [[1, (1,)], [3, (3,)]]),
        (lambda s, x: rw.federated_value({"a": 1}, rw.CLIENTS), "<a=int32>@CLIENTS", {"a": 1}),
        (lambda s, x: rw.federated_eval(lambda: 2.0, rw.CLIENTS), "{float32}@CLIENTS", [2, 2]),
        (lambda s, x: rw.federated_eval(lambda: 2.0, rw.SERVER), "float32@SERVER", 2),
        (lambda s, x: rw.federated_sum({"a": x, "b": x + x}), "<a=float32,b=float32>@SERVER", {"a": 4, "b": 8}),
        (lambda s, x: rw.federated_sum(rw.federated_value(1, rw.CLIENTS)), "int32@SERVER", 2),
        (lambda s, x: rw.federated_mean(x) + s, "float32@SERVER", 12),
        (lambda s, x: rw.federated_mean(value=x, weight=x), "float32@SERVER", 2.5),
        (lambda s, x: sum([rw.federated_min(x), rw.federated_max(x), s]), "float32@SERVER", 14),
        (lambda s, x: rw.federated_broadcast(s) + x, "{float32}@CLIENTS", [11, 13]),
    ],
)
def test_type_and_value(body, result_type, expected):
    comp = rw.federated_computation(body, server(F32), clients(F32))
    assert str(comp.type_signature.result) == result_type
    assert rw.interpret(comp, 10, [1, 3]) == comp(10, [1, 3]) == expected


def max_of(a, b):
    return np.maximum(a, b)


def test_structs_of_placed_values_are_zipped_for_a_call():
    inner = rw.federated_computation(lambda pair: pair[1], clients((F32, F32), all_equal=True))
    comp = rw.federated_computation(lambda s: inner((rw.federated_broadcast(s),) * 2), server(F32))
    assert (str(comp.type_signature.result), comp(2, num_clients=3)) == ("float32@CLIENTS", 2)


def test_secure_sums():
    @rw.federated_computation(clients({"a": I32, "b": np.int64}))
    def comp(x):
        return (
            rw.federated_secure_sum(x, max_input={"b": 2**40, "a": 3}),
            rw.federated_secure_sum_bitwidth(x.a, bitwidth=2),
            rw.federated_secure_modular_sum(x, modulus=5),
        )

    assert comp([(3, 2**40)] * 2) == ({"a": 6, "b": 2**41}, 6, {"a": 1, "b": 2**41 % 5})


@pytest.mark.parametrize("select", [rw.federated_select, rw.federated_secure_select])
def test_select(select):
    @rw.federated_computation(clients((I32, [None])), server((F32, [3])))
    def comp(keys, table):
        placed = select(keys, rw.federated_value(2, rw.SERVER), table, lambda rows, key: rows[key])
        return placed, rw.sequence_sum(select(client_keys=keys, max_key=2, server_val=table, select_fn=np.take))

    assert comp([[2, 0, 2], []], [5, 6, 7]) == ([[7, 5, 7], []], [19, 0])


def test_sequences_placed_or_not():
    @rw.federated_computation(F32, rw.SequenceType(F32), clients(rw.SequenceType(F32)), server(F32))
    def comp(n, alone, each, start):
        return (
            rw.sequence_sum(rw.sequence_map(lambda x: x * n, alone)),
            rw.sequence_map(lambda x: x + n, each),
            rw.sequence_reduce(each, (0, 0), lambda state, x: (state[0] + 1, state[1] * n + x)),
            rw.sequence_reduce(each, rw.federated_broadcast(start), np.add),
        )

    assert comp(10, [1, 2], [[1, 2], []], 5) == (30, [[11, 12], []], [(2, 12), (0, 0)], [8, 5])


def aggregate(member, zero, accumulate, merge=np.add, report=same):
    return rw.federated_computation(
        lambda x: rw.federated_aggregate(x, zero, accumulate, merge, report), clients(member)
    )


def add_each(a, b):
    return tuple(map(np.add, a, b))


@pytest.mark.parametrize(
    ("member", "zero", "expected"),
    [
        (np.float64, 0, "float64"),
        (np.float16, 0.0, "float16"),
        (np.uint8, 0, "uint8"),
        (I32, 0.0, "float64"),
        (I32, False, "int32"),
        (F32, np.float64(0), "float64"),
    ],
)
def test_a_python_zero_takes_the_dtype_that_it_meets(member, zero, expected):
    assert str(aggregate(member, zero, np.add).type_signature.result.member) == expected


def test_a_python_zero_is_not_rounded_on_the_way():
    assert aggregate(np.float64, 0.1, np.maximum, np.maximum)([0]) == 0.1


def test_a_count_stays_weak_until_it_is_reported():
    def merge(a, b):
        return a[0] + b[0], a[1] + b[1]

    comp = aggregate(F32, (0.0, 0), lambda s, x: (s[0] + x, s[1] + 1), merge, lambda total, n: (total / n, n, n / 2))
    assert str(comp.type_signature.result) == "<float32,int32,float32>@SERVER"
    assert comp([1, 2]) == (1.5, 2, 1)


def test_a_dtype_spreads_through_the_state_over_several_traces():
    comp = aggregate(np.float64, (0, 0, 0), lambda s, x: (s[0] + s[1], s[1] + s[2], s[2] + x), add_each)
    assert str(comp.type_signature.result) == "<float64,float64,float64>@SERVER"


def test_a_dimension_that_changes_becomes_unknown():
    comp = aggregate((F32, [2]), np.zeros((0, 2), F32), lambda s, x: np.vstack([s, x]), lambda a, b: np.vstack([a, b]))
    assert str(comp.type_signature.result) == "float32[?,2]@SERVER"
    rows = [[1, 2], [3, 4], [5, 6]]
    assert rw.interpret(comp, rows, topology=rw.Topology(2, 2)).tolist() == comp(rows).tolist() == rows


def test_a_state_in_a_dict_binds_by_name():
    comp = aggregate(
        F32,
        {"low": np.inf, "n": 0},
        lambda s, x: {"n": s["n"] + 1, "low": np.minimum(s["low"], x)},
        lambda a, b: {"n": a["n"] + b["n"], "low": np.minimum(a["low"], b["low"])},
    )
    assert rw.interpret(comp, [4, 2, 3], topology=rw.Topology(1)) == {"low": 2, "n": 3}


def test_typed_steps_give_zero_its_type():
    add = rw.local_computation(np.add, (np.int64, [2]), (np.int64, [2]))
    for accumulate, merge in ((add, add), (np.add, add), (add, np.add)):
        assert aggregate((np.int64, [2]), [0, 0], accumulate, merge)([[1, 2], [3, 4]]).tolist() == [4, 6]


LABELS = rw.FederatedType(rw.TensorType(np.int32, [None]), rw.CLIENTS)


def test_counts_are_summed_at_their_minlength():
    count = rw.local_computation(lambda y: np.bincount(y, minlength=3), LABELS.member)

    @rw.federated_computation(LABELS)
    def statistics(labels):
        counts = rw.federated_map(count, labels)
        parts = rw.federated_map(lambda c, y: {"share": c / y.size, "rest": count(y)[1:]}, (counts, labels))
        return (
            rw.federated_sum(counts),
            rw.federated_mean(parts["share"]),
            rw.federated_max({"rest": parts["rest"], "all": counts})["rest"],
            rw.federated_secure_sum(counts, 9),
        )

    assert [part.tolist() for part in statistics([[0, 2], [2]])] == [[1, 0, 2], [0.25, 0, 0.75], [0, 1], [1, 0, 2]]
    with pytest.raises(ValueError, match="not below the minlength"):
        statistics([[0], [3]])


def test_counts_with_no_minlength_have_no_shape_to_sum_at():
    with pytest.raises(TypeError, match=r"give np\.bincount a minlength"):
        rw.federated_computation(lambda labels: rw.federated_sum(rw.federated_map(np.bincount, labels)), LABELS)


@pytest.mark.parametrize(("combine", "dtype"), [(rw.federated_sum, np.bool_), (rw.federated_mean, np.int32)])
def test_a_wrong_dtype_is_answered_with_astype(combine, dtype):
    with pytest.raises(TypeError, match=r"convert it with \.astype"):
        rw.federated_computation(combine, rw.FederatedType(dtype, rw.CLIENTS))
