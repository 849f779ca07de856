"""The inliner on drawn programs, which hold every kind of term."""

from hypothesis import assume, given, settings
from hypothesis import strategies as st

import rewriter as rw
from rewriter.autodiff.inlining import Inliner
from rewriter.language.terms import Lambda
from rewriter.strategies import inputs, local_programs
from rewriter.verify.comparison import difference


@settings(max_examples=100)
@given(program=local_programs().filter(lambda program: program.parameter_type), data=st.data())
def test_inlining_keeps_the_value(program, data):
    args = data.draw(inputs(program)).args
    try:
        wanted = rw.interpret(program, *args)
    except (ValueError, IndexError, OverflowError):
        assume(False)
    inlined = Inliner(program)
    got = rw.interpret(Lambda(inlined.parameter.name, program.parameter_type, inlined.body), *args)
    assert difference(program.type_signature.result, got, wanted) is None
