"""To the graph and back, on drawn programs, which hold every kind of term."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import rewriter as rw
from rewriter.autodiff.forward import Forward
from rewriter.graph.lowering import Lowering
from rewriter.graph.readback import Readback
from rewriter.language.terms import from_fields
from rewriter.strategies import inputs, local_programs
from rewriter.verify.comparison import difference


@pytest.mark.parametrize("for_gradients", [False, True])
@settings(max_examples=75)
@given(program=local_programs().filter(lambda program: program.parameter_type), data=st.data())
def test_reading_back_keeps_the_value(for_gradients, program, data):
    args = data.draw(inputs(program)).args
    try:
        wanted = rw.interpret(program, *args)
    except (ValueError, IndexError, OverflowError):
        assume(False)
    reader = Forward(program) if for_gradients else Readback({})
    body, result = reader.body if for_gradients else Lowering(program).body(), program.type_signature.result
    got = rw.interpret(reader.function(body, from_fields(result, reader.terms(body.results))), *args)
    assert difference(result, got, wanted) is None
