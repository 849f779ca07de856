"""Compiling, the fast path, printing and the topology all leave a drawn program's meaning alone."""

import pickle

import pytest
from hypothesis import given, note
from hypothesis import strategies as st

import rewriter as rw
from rewriter import strategies
from rewriter.api.computation import to_computation
from tests.properties.harness import KINDS, assert_same, examples, interpret, meaning

each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
@pytest.mark.parametrize("optimize", [True, False])
@examples(20)
@given(st.data())
def test_compiled_form_has_the_type_and_the_bits_of_the_source(kind, optimize, data):
    source = data.draw(KINDS[kind]())
    compiled = rw.compile(source, rw.Config(optimize=optimize))
    note(f"compiled: {compiled}")
    assert compiled.type_signature == to_computation(source).type_signature
    inputs, topology = data.draw(strategies.inputs(source)), data.draw(strategies.topologies())
    assert_same(source, meaning(source, inputs, topology), interpret(compiled, inputs, topology))


@pytest.mark.parametrize("kind", ["local", "one_placement", "round"])
@examples(40)
@given(st.data())
def test_fast_path_is_exact_where_nothing_rounds(kind, data):
    source = data.draw(KINDS[kind](rounding=False))
    inputs = data.draw(strategies.inputs(source))
    assert_same(source, meaning(source, inputs), to_computation(source)(*inputs.args, num_clients=inputs.num_clients))


@examples(20)
@given(st.data())
def test_lawful_aggregates_do_not_depend_on_the_topology(data):
    source = data.draw(strategies.rounds(rounding=False))
    inputs, topology = data.draw(strategies.inputs(source)), data.draw(strategies.topologies())
    assert_same(source, meaning(source, inputs), interpret(source, inputs, topology))


@each_kind
@examples(8)
@given(st.data())
def test_printing_parses_back(kind, data):
    source = data.draw(KINDS[kind]())
    for term in (to_computation(source).term, rw.compile(source).term):
        parsed = rw.parse(str(term))
        assert parsed.type_signature == term.type_signature
        assert str(parsed) == str(term)
    inputs = data.draw(strategies.inputs(source))
    assert_same(source, meaning(source, inputs), interpret(rw.parse(str(to_computation(source))), inputs))


@examples(20)
@given(strategies.programs())
def test_pickling_gives_the_same_term(term):
    assert pickle.loads(pickle.dumps(term)) is term
