"""The suite can fail: drawn programs catch a wrong rule that is passed to the compiler."""

import pytest
from hypothesis import Phase, find, settings
from hypothesis import strategies as st

import rewriter as rw
from rewriter import strategies
from rewriter.verify.comparison import difference
from tests.properties.harness import FAILURES, interpret


@pytest.mark.parametrize(("operation", "replacement"), [("add", "x"), ("multiply", '(Binary "subtract" dtype x x)')])
def test_a_rule_that_is_wrong_only_for_the_sign_of_zero_is_caught(operation, replacement, tmp_path):
    path = tmp_path / "wrong.egg"
    path.write_text(f'(rewrite (Binary "{operation}" dtype x (Number dtype 0)) {replacement} :name "be-wrong")')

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
    search = settings(max_examples=500, phases=[Phase.generate])
    assert not changes_the_result(
        find(cases, lambda case: changes_the_result(case, wrong), settings=search), rw.Config()
    )
