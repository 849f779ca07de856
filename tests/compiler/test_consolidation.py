"""Each row of consolidation's contract, and each refusal."""

import numpy as np
import pytest

import rewriter as rw

consolidate = rw.consolidate_and_extract_local_processing


@pytest.mark.parametrize(
    ("text", "signature", "arguments", "expected"),
    [
        ("federated_apply(<(x:int32 -> add(x,1)),federated_value_at_server(2)>)", "( -> int32)", (), 3),
        ("federated_map_all_equal(<(x:int32 -> add(x,1)),federated_value_at_clients(2)>)", "( -> int32)", (), 3),
        ("federated_map(<(x:int32 -> add(x,1)),federated_value_at_clients(2)>)", "( -> int32)", (), 3),
        ("(s:int32@SERVER -> federated_apply(<(x:int32 -> add(x,x)),s>))", "(int32 -> int32)", (4,), 8),
        ("(c:{int32}@CLIENTS -> federated_zip_at_clients(<c,c>))", "(int32 -> <int32,int32>)", (4,), (4, 4)),
        ("(c:int32@CLIENTS -> federated_map_all_equal(<(x:int32 -> negative(x)),c>))", "(int32 -> int32)", (4,), -4),
        ("(let a=<2,3> in multiply(a[0],a[1]))", "( -> int32)", (), 6),
        ("(x:int32 -> (f:(int32 -> int32) -> f(f(x)))((y:int32 -> add(y,x))))", "(int32 -> int32)", (4,), 12),
        ("( -> federated_value_at_server(7))", "( -> int32)", (), 7),
        (
            "(c:{<int32,int32>}@CLIENTS -> generic_multiply(<c,generic_plus(<c,c>)>)[1])",
            "(<int32,int32> -> int32)",
            (2, 3),
            18,
        ),
        ("(s:int32*@SERVER -> federated_apply(<(x:int32* -> sequence_sum(x)),s>))", "(int32* -> int32)", ([1, 2],), 3),
    ],
)
@pytest.mark.parametrize("optimize", [True, False])
def test_local_work_becomes_one_section(text, signature, arguments, expected, optimize):
    result = consolidate(rw.parse(text), rw.Config(optimize=optimize))
    assert isinstance(result.term, rw.Section)
    assert str(result.type_signature) == signature
    assert result(*arguments) == expected


def test_generic_zero_and_divide():
    placed = rw.FederatedType((np.float32, rw.TensorType(np.float32, [2])), rw.SERVER)
    x = rw.Reference("x", placed)
    result = consolidate(rw.call_intrinsic("generic_divide", rw.Intrinsic("generic_zero", placed), x))
    np.testing.assert_equal(result(2.0, [0.0, -1.0]), (0.0, [np.nan, -0.0]))


def test_a_section_is_returned_as_it_is():
    section = rw.parse("section(x:int32 -> multiply(x,1))")
    assert consolidate(section).term is section


@pytest.mark.parametrize(
    "type_", [np.int32, rw.FederatedType(np.int32, rw.CLIENTS), rw.FederatedType(np.int32, rw.SERVER)]
)
def test_one_unbound_reference_becomes_the_argument(type_):
    x = rw.Reference("x", type_)
    result = consolidate(rw.call_intrinsic("generic_plus", x, x))
    assert (str(result.type_signature), result(21)) == ("(int32 -> int32)", 42)


def test_a_computation_keeps_its_containers():
    work = rw.federated_computation(
        lambda x: rw.federated_map(lambda v: {"twice": v + v}, x), rw.FederatedType(np.int32, rw.CLIENTS)
    )
    assert consolidate(work)(2) == {"twice": 4}


def test_optimisation_can_be_turned_off():
    term = rw.parse("(x:int32 -> multiply(x,subtract(3,2)))")
    assert str(consolidate(term)) == "section(x:int32 -> x)"
    assert str(consolidate(term, rw.Config(optimize=False))) == "section(x:int32 -> multiply(x,subtract(3,2)))"


X, Y = rw.Reference("x", np.int32), rw.Reference("y", np.int32)


@pytest.mark.parametrize(
    ("term", "precondition", "shown"),
    [
        ("(c:{int32}@CLIENTS -> federated_sum(c))", "must be local, and federated_sum", "federated_sum("),
        ("federated_broadcast(federated_value_at_server(1))", "must be local, and federated_broadcast", "(1)"),
        ("<federated_value_at_server(1),federated_value_at_clients(2)>", "one placement", "federated_value_at_clients"),
        ("(s:int32@SERVER -> federated_value_at_clients(1))", "placement of the result", "int32@SERVER"),
        ("(x:int32 -> federated_value_at_server(x))", "placement of the result", "federated_value_at_server(x)"),
        ("(s:int32@SERVER -> 1)", "placement of the result", "int32@SERVER"),
        ("(let f=(x:int32 -> x) in f)", "a lambda or a compiled section", "let"),
        ("(f:(int32 -> int32) -> f(1))", "must be data", "f(1)"),
        (rw.Lambda("x", np.int32, Y), "no unbound reference, and this has 'y'", "x:int32"),
        (rw.Struct([X, Y]), "at most one unbound reference, and this has 'x', 'y'", "<"),
    ],
)
def test_a_broken_precondition_is_named_and_shown(term, precondition, shown):
    with pytest.raises(ValueError, match=precondition) as raised:
        consolidate(rw.parse(term) if isinstance(term, str) else term)
    assert shown in str(raised.value).split(precondition)[1]
