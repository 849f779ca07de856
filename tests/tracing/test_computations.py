"""The decorators, calls, containers, closures and higher-order functions."""

import collections
import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rewriter as rw
from rewriter.language.terms import Lambda, Section, subterms

F32 = np.float32
AT_CLIENTS, AT_SERVER = rw.FederatedType(F32, rw.CLIENTS), rw.FederatedType(F32, rw.SERVER)
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Model:
    x: object
    y: object

    def total(self):
        return self.x + self.y


@pytest.mark.parametrize(
    ("comp", "signature"),
    [
        (lambda: rw.local_computation(F32, np.int32)(lambda a, b: a), "(<a=float32,b=int32> -> float32)"),
        (lambda: rw.local_computation(lambda a, b: b, F32, np.int32), "(<a=float32,b=int32> -> int32)"),
        (lambda: rw.local_computation(lambda a, b: b, (F32, np.int32)), "(<float32,int32> -> int32)"),
        (lambda: rw.local_computation(lambda b, a: b, {"a": F32, "b": bool}), "(<a=float32,b=bool> -> bool)"),
        (lambda: rw.local_computation(lambda pair: pair[0], (F32, bool)), "(<float32,bool> -> float32)"),
        (lambda: rw.local_computation(lambda pair, i=1: pair[i], (F32, bool)), "(<float32,bool> -> bool)"),
        (lambda: rw.local_computation(lambda *xs: xs[1], F32, bool), "(<float32,bool> -> bool)"),
        (lambda: rw.local_computation(lambda: (1, 2.0, True, "a", 2**40)), "( -> <int32,float32,bool,str,int64>)"),
        (lambda: rw.federated_computation()(lambda: rw.federated_value(1, rw.SERVER)), "( -> int32@SERVER)"),
        (lambda: rw.federated_computation(lambda x: x * 2, F32), "(float32 -> float32)"),
        (lambda: rw.local_computation(np.add, F32, F32), "(<x=float32,y=float32> -> float32)"),
    ],
)
def test_signature(comp, signature):
    assert str(comp().type_signature) == signature


@pytest.mark.parametrize(
    "make",
    [lambda x, y: (x, y), lambda x, y: [x, y], dict, collections.OrderedDict, Point, Model],
    ids=["tuple", "list", "dict", "OrderedDict", "namedtuple", "dataclass"],
)
def test_containers_survive_every_step(make):
    seen, expected = [], make(x=F32(2), y=F32(4))

    def keep(struct):
        seen.append(type(struct))
        return struct

    @rw.federated_computation(rw.FederatedType(make(x=F32, y=F32), rw.CLIENTS))
    def comp(values):
        total = rw.federated_map(keep, rw.federated_sum(rw.federated_map(keep, values)))
        return total, make(x=total[0], y=total[1]), rw.federated_zip(make(x=total[0], y=total[1]))

    assert seen == [type(expected)] * 2
    for result in comp([make(x=1, y=2)] * 2):
        assert (type(result), result) == (type(expected), expected)


def test_a_dataclass_keeps_its_methods():
    assert rw.local_computation(lambda model: model.total(), Model(F32, F32))(Model(1, 2)) == 3


def test_dicts_bind_by_name_in_any_order():
    subtract = rw.local_computation(lambda d: d["a"] - d["b"], {"a": F32, "b": F32})
    at_clients = rw.federated_computation(
        lambda d: rw.federated_map(subtract, d), rw.FederatedType({"a": F32, "b": F32}, rw.CLIENTS)
    )

    @rw.federated_computation(rw.FederatedType({"b": F32, "a": F32}, rw.CLIENTS))
    def comp(d):
        shuffled = {"b": d.b, "a": d.a}
        local = rw.federated_map(lambda d: subtract(d) + subtract(b=d["b"], a=d["a"]), d)
        return rw.federated_map(subtract, d), rw.federated_map(subtract, shuffled), at_clients(d), local

    assert comp([{"a": 5, "b": 2}]) == ([3], [3], [3], [6])


def test_selection_from_placed_structs():
    @rw.federated_computation(rw.FederatedType({"type": F32, "items": (F32, F32), "a b": F32}, rw.CLIENTS))
    def comp(x):
        first, (second, third), _ = x
        assert (len(x), "type" in x, list(x.keys()), hasattr(x, "other")) == (3, True, ["type", "items", "a b"], False)
        return first, second, third, x.type, x.items[-1], x["a b"], x[2], x[1:]["a b"]

    assert comp([(1, (2, 3), 4)]) == ([1], [2], [3], [1], [3], [4], [4], [4])


def test_a_dict_in_a_federated_computation_answers_as_in_tff():
    comp = rw.federated_computation(lambda d: (d.a, d[1], d), collections.OrderedDict(a=F32, b=F32))
    result = comp({"a": 1, "b": 2})
    assert result == (1, 2, {"a": 1, "b": 2})
    assert type(result[2]) is collections.OrderedDict


def test_a_sole_parameter_goes_by_its_name():
    double = rw.local_computation(lambda value: value * 2, F32)
    assert double(value=2) == rw.local_computation(lambda x: double(value=x), F32)(2) == 4


def test_closed_local_work_is_a_section_and_a_closure_is_a_lambda():
    @rw.federated_computation(F32, AT_CLIENTS)
    def comp(scale, xs):
        closed, closure = rw.local_computation(lambda x: x + 1, F32), rw.local_computation(lambda x: x * scale, F32)
        assert (type(closed.term), type(closure.term)) == (Section, Lambda)
        return rw.federated_map(closure, rw.federated_map(closed, xs))

    assert comp(3, [1, 2]) == [6, 9]


def test_parameters_of_one_name_are_not_captured():
    def outer(x):
        first = x

        def middle(x):
            second = x
            add = rw.local_computation(lambda x: 100 * first + 10 * second + x, F32)
            return rw.local_computation(lambda x: add(x + 1), F32)(x + 1)

        return rw.local_computation(middle, F32)(x + 1)

    comp = rw.local_computation(outer, F32)
    assert comp(1) == rw.interpret(comp, 1) == 124


def test_functions_as_arguments_and_results():
    twice = rw.federated_computation(lambda f, x: f(f(x)), rw.FunctionType(F32, F32), F32)
    adder = rw.federated_computation(lambda n: rw.local_computation(lambda x: x + n, F32), F32)
    mapper = rw.federated_computation(rw.federated_map, rw.FunctionType(F32, F32), AT_CLIENTS)
    through = rw.federated_computation(lambda f, xs: f(xs), rw.FunctionType(AT_CLIENTS, AT_SERVER), AT_CLIENTS)

    @rw.federated_computation(F32, AT_CLIENTS)
    def comp(n, xs):
        return twice(adder(n), 1.0), mapper(lambda x: x * n, xs), through(rw.federated_sum, xs), twice(lambda x: 7, n)

    assert comp(3, [1, 2]) == (7, [3, 6], 3, 7)


def test_an_untyped_computation_is_traced_once_at_each_type():
    traced = []

    @rw.local_computation
    def scale(x, by=2):
        traced.append(str(x.type_signature))
        return x * by

    results = [scale(np.int8(2)), scale(np.int8(3)), scale(np.ones(2)).sum(), scale(np.float64(1), by=0.1), scale(1.5)]
    assert results == [4, 6, 4, 0.1, 3]
    assert [result.dtype for result in results] == ["int8", "int8", "float64", "float64", "float32"]
    assert traced == ["int8", "float64[2]", "float64", "float64"]


def test_an_untyped_federated_computation():
    @rw.federated_computation
    def scaled_sum(xs, by):
        return rw.federated_sum(rw.federated_map(lambda x: x * by, xs))

    assert rw.federated_computation(lambda xs: scaled_sum(xs, 2), AT_CLIENTS)([1, 2]) == 6


def test_an_untyped_computation_keeps_containers_apart():
    same = rw.local_computation(lambda x: x)
    assert [type(same(x)) for x in ((1, 2), [1, 2], Point(1, 2), {"x": 1, "y": 2})] == [tuple, list, Point, dict]


def test_an_untyped_closure_is_traced_anew():
    captured = []
    shift = rw.local_computation(lambda x: x + captured[-1])

    def comp(x):
        captured.append(x * 10 ** len(captured))
        return shift(x)

    assert [rw.local_computation(comp, F32)(1) for _ in range(2)] == [2, 11]


def program(xs):
    ys = rw.federated_map(rw.local_computation(lambda xs: np.sin(xs) + 1), xs)
    return rw.federated_aggregate(ys, 0, lambda a, x: a + x, np.add, lambda xs: xs / 2)


def test_tracing_twice_gives_one_term():
    assert rw.federated_computation(program, AT_CLIENTS).term is rw.federated_computation(program, AT_CLIENTS).term


def test_threads_trace_apart():
    expected, interval = rw.federated_computation(program, AT_CLIENTS).term, sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            texts = set(pool.map(lambda _: str(rw.federated_computation(program, AT_CLIENTS)), range(100)))
    finally:
        sys.setswitchinterval(interval)
    assert texts == {str(expected)}


def test_long_chains_and_shared_subterms_stay_linear():
    def chain(x):
        for _ in range(3000):
            x = rw.federated_map(lambda a, b: (a + b) / 2 + 1, (x, x))
        return x

    comp = rw.federated_computation(chain, AT_CLIENTS)
    assert len(subterms(comp.term)) < 5 * 3000
    assert rw.interpret(comp, [0]) == [3000]


def test_a_constant_is_read_when_it_is_used():
    table = np.ones(2, F32)

    def comp(x):
        first = x * table
        table[:] = 5
        return first + table, x * 0.0, x * -0.0

    total, zero, negative_zero = rw.local_computation(comp, F32)(2)
    assert (total.tolist(), np.signbit(zero), np.signbit(negative_zero)) == ([7, 7], False, True)


def test_a_parsed_term_serves_as_a_value_and_as_a_computation():
    total = rw.federated_computation(rw.parse("(x:{int32}@CLIENTS -> federated_sum(x))"))
    assert total([1, 2]) == 3
    assert rw.federated_computation(lambda: rw.federated_value(rw.parse("<1,2>"), rw.SERVER))() == (1, 2)


def test_a_computation_keeps_its_functions_name():
    def double(x):
        return x * 2

    assert rw.local_computation(double, np.int32).__name__ == rw.local_computation(double).__name__ == "double"
    with pytest.raises(AttributeError, match="not given its parameters' types"):
        _ = rw.local_computation(double).type_signature


def test_a_function_with_no_types_may_have_its_own_num_clients():
    share = rw.local_computation(lambda x, num_clients=1: x / num_clients)
    assert share(6.0, num_clients=3) == 2


def test_a_placed_struct_answers_as_its_container_does():
    state = collections.namedtuple("State", "old new")

    @rw.federated_computation(rw.FederatedType(state(np.int32, np.int32), rw.SERVER))
    def advance(x):
        with pytest.raises(TypeError, match=r"loop over \.keys"):
            [x[name] for name in x]
        return x._replace(old=x.new), x._asdict(), x.get("none", 0)

    assert advance((1, 2)) == (state(2, 2), {"old": 1, "new": 2}, 0)
