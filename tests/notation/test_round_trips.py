"""Every term prints as text that parses back to the very same term."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import rewriter as rw
from rewriter import strategies
from rewriter.language.layout import LINE_WIDTH
from rewriter.language.terms import (
    Block,
    Call,
    Foreign,
    Intrinsic,
    Lambda,
    Literal,
    Operation,
    Reference,
    Section,
    Selection,
    Struct,
    subterms,
)
from rewriter.language.types import DTYPES

X = Reference("x", np.float32)
AWKWARD_NAMES = [
    *("let", "in", "section", "foreign", "nan", "inf", "true", "None", "float32", "add", "federated_map", "SERVER"),
    *("generic_zero", "%1", "a b", 'say "hi"', "<a,b>", "a=b", "[0]", "#", "\\", "\n", "\0", "é", "名前", "1", "->"),
]


def round_trip(term):
    text = str(term)
    assert rw.parse(text) is term
    return text


@settings(max_examples=150)
@given(strategies.programs())
def test_drawn_programs(term):
    round_trip(term)
    assert rw.parse(str(term.type_signature)) is term.type_signature


@settings(max_examples=25)
@given(strategies.programs(), st.data())
def test_open_subterms_of_drawn_programs(term, data):
    for subterm in data.draw(st.lists(st.sampled_from(subterms(term)), min_size=10, max_size=10)):
        round_trip(subterm)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=20)
@given(data=st.data())
def test_literals_of_every_dtype(dtype, data):
    shape = data.draw(arrays.array_shapes(min_dims=0, min_side=0, max_side=4))
    round_trip(Literal(data.draw(arrays.arrays("U4" if dtype == "str" else dtype, shape))))


def test_every_float16_and_random_bits_of_wider_floats():
    bits = np.random.default_rng(0).integers(0, 2**64, 2000, np.uint64)
    for values in (np.arange(2**16, dtype=np.uint16).view(np.float16), bits.view(np.float32), bits.view(np.float64)):
        round_trip(Literal(values))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1.8, "1.8"),
        (1e7, "10000000.0"),
        (-0.0, "-0.0"),
        (float("nan"), "nan"),
        (float("-inf"), "-inf"),
        (-(2**31), "-2147483648"),
        (True, "true"),
        (np.uint64(2**64 - 1), "uint64(18446744073709551615)"),
        (np.float64(0.1), "float64(0.1)"),
        (np.zeros((64, 10), np.float32), "float32[64,10](0.0)"),
        (np.array([0.0, -0.0], np.float32), "float32[2](0.0,-0.0)"),
        (np.zeros((0, 3), np.int8), "int8[0,3]()"),
        ('a"b', r'str("a\"b")'),
        # Its shortest decimal, read through a float64, rounds to the next float32.
        (np.uint32(0x15AE43FD).view(np.float32), "7.038530691851209e-26"),
    ],
)
def test_how_literals_are_spelled(value, text):
    assert round_trip(Literal(value)) == text


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_awkward_names(name):
    pair = Reference(name, rw.StructType([(name, np.float32)]))
    field = Selection(pair, name=name)
    checked = Operation("check", Operation("add", field, field), Literal(True), message=name)
    body = Block([(name, Struct({name: checked}))], Struct([field, checked, Intrinsic("generic_zero", np.int32)]))
    round_trip(body)
    round_trip(Lambda(name, pair.type_signature, body))
    assert rw.parse(str(pair.type_signature)) is pair.type_signature


def test_references_that_need_their_type():
    assert round_trip(X) == "(x:float32)"
    wide = Reference("v", (np.int32, [None]))
    assert round_trip(Lambda("v", (np.int32, [3]), wide)) == "(v:int32[3] -> (v:int32[?]))"


def test_an_intrinsic_shows_its_type_only_where_its_argument_does_not():
    each, same = rw.FederatedType(np.int32, rw.CLIENTS), rw.FederatedType(np.int32, rw.CLIENTS, True)
    total = Intrinsic("federated_sum", rw.FunctionType(each, rw.FederatedType(np.int32, rw.SERVER)))
    assert "-> federated_sum(x))" in round_trip(Lambda("x", each, Call(total, Reference("x", each))))
    assert "(federated_sum:(" in round_trip(Lambda("x", same, Call(total, Reference("x", same))))


def test_a_shared_term_is_named_where_it_is_used_and_is_not_a_block():
    twice = Operation("add", X, X)
    branch = Lambda(None, None, Operation("multiply", twice, twice))
    assert round_trip(Lambda("x", np.float32, branch)) == "(x:float32 -> ( -> (let %1=add(x,x) in multiply(%1,%1))))"


def test_one_term_under_two_binders_of_its_name_is_named_under_each():
    twice = Operation("add", X, X)
    term = Lambda("x", np.float32, Struct([twice, Block([("x", twice)], Struct([twice, twice]))]))
    assert round_trip(term) == "(x:float32 -> (let %1=add(x,x) in <%1,(let x=%1,%2=add(x,x) in <%2,%2>)>))"


def test_sections_and_empty_blocks():
    identity = Lambda("x", np.float32, X)
    assert round_trip(Section(identity)) == "section(x:float32 -> x)"
    assert round_trip(Struct([Section(identity), identity])) == "(let %1=(x:float32 -> x) in <section(%1),%1>)"
    assert round_trip(Block([], Struct([]))) == "(let in <>)"


def test_a_foreign_section_prints_by_name_and_does_not_parse():
    text = str(Foreign(abs, rw.FunctionType(np.float32, np.float32), "my model"))
    assert text == 'foreign("my model":(float32 -> float32))'
    with pytest.raises(ValueError, match="line 1, column 1: a foreign section is a Python function"):
        rw.parse(text)


def test_long_text_is_broken_into_lines():
    wide = rw.StructType({f"field_number_{i}": (np.float32, [i]) for i in range(40)})
    fields = [Selection(Reference("x", wide), index=i) for i in range(40)]
    text = round_trip(Lambda("x", wide, Struct([*fields, Literal(np.arange(500))])))
    assert max(map(len, text.splitlines())) <= LINE_WIDTH


WRAPPERS = {
    "chain": lambda term: Operation("sin", term),
    "doubling": lambda term: Operation("add", term, term),
    "blocks": lambda term: Block([("x", Operation("sin", X))], term),
    "bindings": lambda term: Block([("y", term)], Reference("y", np.float32)),
    "lambdas": lambda term: Call(Lambda("x", np.float32, Operation("add", term, Literal(np.float32(1)))), X),
    "selections": lambda term: Selection(Struct([term, term]), index=1),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_deep_and_shared_terms_have_text_of_linear_size(wrap):
    depth, term = 4000, X
    for _ in range(depth):
        term = wrap(term)
    assert len(round_trip(Lambda("x", np.float32, term))) < 250 * depth


def test_a_term_with_exponentially_many_meanings_has_text_of_linear_size():
    x, y = X, Reference("y", np.float32)
    term = Operation("add", x, y)
    for _ in range(100):
        term = Operation("add", Call(Lambda(x.name, np.float32, term), x), Block([(x.name, y)], term))
        x, y = y, x
    assert len(round_trip(Lambda("x", np.float32, term))) < 20_000
