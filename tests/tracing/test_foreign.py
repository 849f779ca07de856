"""Foreign sections: what they are handed, what they may return, and how often they run."""

import numpy as np
import pytest

import rewriter as rw

VECTOR = rw.TensorType(np.float32, [None])


def over_clients(function, member=VECTOR):
    return rw.federated_computation(lambda xs: rw.federated_map(function, xs), rw.FederatedType(member, rw.CLIENTS))


def test_runs_once_for_each_client_inside_traced_work():
    calls = []

    def extremes(x):
        calls.append(x.tolist())
        return {"high": max(x), "count": len(x)}

    opaque = rw.foreign(extremes, VECTOR, {"count": np.int64, "high": np.float32})
    comp = over_clients(lambda x: opaque(x + 1)["high"] * opaque(x + 1)["count"])
    assert not calls
    assert comp([[1, 2], [3, 4], [5]]) == [6, 10, 6]
    assert sorted(calls) == [[2, 3], [4, 5], [6]]


def test_takes_containers_sequences_and_no_argument():
    weigh = rw.foreign(
        lambda b, a: [a["w"] * x for x in b], {"a": {"w": float}, "b": rw.SequenceType(float)}, rw.SequenceType(float)
    )
    assert weigh(a={"w": 2}, b=[1, 2]) == [2, 4]
    constant = rw.foreign(lambda: 3, None, np.int8)
    assert rw.federated_computation(lambda: rw.federated_eval(constant, rw.SERVER))() == constant() == 3


def test_cannot_reach_the_programs_arrays():
    buffer = np.zeros(2, np.float32)

    def scribbles(x):
        x *= 2
        buffer[:] = x
        return buffer

    opaque, data = rw.foreign(scribbles, VECTOR, VECTOR), np.array([[1, 2], [3, 4]], np.float32)
    comp = over_clients(lambda x: (opaque(x), x + 0))
    for results in (comp(rw.Stacked(data)), rw.interpret(comp, list(data))):
        assert np.array(list(results)).tolist() == [[[2, 4], [1, 2]], [[6, 8], [3, 4]]]


@pytest.mark.parametrize(
    ("result", "phrase"),
    [
        ({"w": np.zeros(3, np.float32), "n": 1}, r"field .w: wanted float32\[2\], but given float32\[3\]"),
        ({"w": np.zeros(2), "n": 1}, r"wanted float32\[2\], but given float64\[2\]"),
        ({"w": [0, 0], "n": 1.5}, "field .n: wanted int32"),
        ({"w": [0, 0]}, "lacks the field 'n'"),
        (None, "but given None"),
    ],
)
def test_its_result_is_checked(result, phrase):
    def wrong(x):
        return result

    with pytest.raises(TypeError, match=f"the foreign function wrong.*{phrase}"):
        over_clients(rw.foreign(wrong, VECTOR, {"w": (np.float32, [2]), "n": np.int32}))([[1]])


def test_placed_types_and_unfit_functions_are_refused():
    with pytest.raises(TypeError, match="function of unplaced data"):
        rw.foreign(abs, rw.FederatedType(float, rw.CLIENTS), float)
    with pytest.raises(TypeError, match="cannot be called on float32"):
        rw.foreign(lambda a, b: a, float, float)


def test_survives_pickling():
    cloudpickle = pytest.importorskip("cloudpickle")
    comp = over_clients(rw.foreign(lambda x: sorted(x)[-1], VECTOR, np.float32))
    assert rw.interpret(cloudpickle.loads(cloudpickle.dumps(comp.term)), [[1, 3, 2]]) == [3]
