"""The suite can fail: drawn programs catch a wrong rule that is passed to the compiler."""

import random

import pytest
from hypothesis import Phase, find, settings
from hypothesis import strategies as st

import rewriter as rw
from rewriter import strategies
from rewriter.verify.comparison import difference
from tests.properties.harness import FAILURES, interpret

# The first is wrong only for -0.0.
WRONG = {
    "add": '(rewrite (Binary "add" dtype x (Number dtype 0)) x :name "drop-any-zero")',
    "subtract": '(rewrite (Binary "subtract" dtype x y) x :name "drop-any-subtrahend")',
}


@pytest.mark.parametrize("operation", WRONG)
def test_a_wrong_rule_is_caught(operation, tmp_path):
    path = tmp_path / "wrong.egg"
    path.write_text(WRONG[operation])

    def changes_the_result(case, config):
        source, several_inputs = case
        if f"{operation}(" not in str(source):
            return False
        compiled = rw.compile(source, config)
        for inputs in several_inputs:
            try:
                expected = interpret(source, inputs)
            except FAILURES:
                continue
            if difference(source.type_signature.result, expected, interpret(compiled, inputs)):
                return True
        return False

    cases = strategies.local_programs().flatmap(
        lambda source: st.tuples(st.just(source), st.tuples(*[strategies.inputs(source)] * 4))
    )
    wrong = rw.Config(rules=[path])
    search = settings(max_examples=2000, phases=[Phase.generate])
    assert not changes_the_result(
        find(cases, lambda case: changes_the_result(case, wrong), settings=search, random=random.Random(0)), rw.Config()
    )
