"""The solver's meaning of each elementwise operation, against the interpreter."""

import itertools

import numpy as np
import pytest
import z3
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from rewriter.language.terms import Lambda, Literal, Operation, Reference, Selection
from rewriter.language.types import DTYPES, StructType, TensorType
from rewriter.ops import OPS
from rewriter.ops.record import Tolerance
from rewriter.proofs.scalars import IDEAL, MACHINE, Inexpressible
from rewriter.runtime.interpreter import evaluate

NUMERIC = [dtype for dtype in DTYPES.values() if dtype.kind != "U"]
BOOL = np.dtype(bool)
ELEMENTWISE = sorted(name for name, op in OPS.items() if op.elementwise and name != "check")


def instances(name):
    """Each well-typed use of the operation on scalars, as a function of a struct."""
    settings = [{"dtype": dtype.name} for dtype in NUMERIC] if OPS[name].attributes == ("dtype",) else [{}]
    for dtype, attributes in itertools.product(NUMERIC, settings):
        for dtypes in [(BOOL, dtype, dtype)] if name == "where" else [(dtype,), (dtype, dtype)]:
            parameter = Reference("x", StructType(map(TensorType, dtypes)))
            try:
                body = Operation(name, *(Selection(parameter, index=i) for i in range(len(dtypes))), **attributes)
            except TypeError:
                continue
            yield Lambda("x", parameter.type_signature, body)


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        return np.array([0.0, -0.0, 1, -2.5, np.nan, np.inf, -np.inf, info.max, info.smallest_subnormal], dtype)
    info = np.iinfo(dtype)
    return np.array(sorted({0, 1, 3, info.bits, info.min, info.max, *([-1, -7] if info.min else [])}), dtype)


def is_left_open(op, values):
    if op.name in ("minimum", "maximum", "fmin", "fmax"):
        return not any(values)
    return op.tolerance is Tolerance.FUNCTION or op.name in ("floor_divide", "remainder", "fmod")


def disagreement(reading, function, values):
    """Why the interpreter's result is not the solver's, or not among those that the solver leaves open."""
    body, dtype = function.result, values[-1].dtype
    operands = [reading.constant(value) for value in values]
    undefined = z3.is_true(z3.simplify(reading.undefined(body.op.name, dtype, *operands)))
    try:
        result = evaluate(function, tuple(map(np.asarray, values)))[()]
    except ValueError:
        return None if undefined else "the kernel fails"
    if reading is IDEAL and not np.isfinite(result):
        return None if undefined else f"the kernel gives {result}"
    if undefined:
        return f"the kernel gives {result}, where the solver has no value"
    meaning = z3.simplify(reading.apply(body.op.name, dtype, *operands, **dict(body.attributes)))
    expected = reading.constant(result)
    if not (meaning.eq(expected) or z3.is_true(z3.simplify(meaning == expected))):
        may_be_open = reading is IDEAL or (dtype.kind == "f" and is_left_open(body.op, values))
        if not may_be_open or z3.SimpleSolver().check(meaning == expected) != z3.sat:
            return f"the kernel gives {result!r}, the solver {meaning}"
    return None


def dtypes_of(function):
    return [part.dtype for part in function.parameter_type]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_machine_reading_at_the_edges(name):
    functions = list(instances(name))
    assert functions
    for function in functions:
        for values in itertools.islice(itertools.product(*map(edges, dtypes_of(function))), 100):
            assert not disagreement(MACHINE, function, values), (function, values)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_machine_reading_on_drawn_operands(name):
    functions = list(instances(name))

    @settings(max_examples=5)
    @given(st.data())
    def check(data):
        drawn = {dtype: data.draw(hnp.arrays(dtype, 3, fill=st.nothing())) for dtype in NUMERIC}
        for function in functions:
            values = [drawn[dtype][i] for i, dtype in enumerate(dtypes_of(function))]
            assert not disagreement(MACHINE, function, values), (function, values)

    check()


@pytest.mark.parametrize("name", sorted(set(ELEMENTWISE) - {"bitcast"}))
def test_ideal_reading_where_nothing_rounds_or_wraps(name):
    samples = {"bool": [False, True], "int64": [0, 2, -3, 7], "float64": [0, 0.5, -0.25, 1, -2, 4]}
    for function in instances(name):
        dtypes = dtypes_of(function)
        if all(dtype.name in samples for dtype in [*dtypes, function.result.type_signature.dtype]):
            for values in itertools.product(*(np.array(samples[dtype.name], dtype) for dtype in dtypes)):
                assert not disagreement(IDEAL, function, values), (function, values)


@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
def test_constants_come_back(dtype):
    for value in edges(dtype):
        assert Literal(MACHINE.to_numpy(MACHINE.constant(value), dtype)) is Literal(value)
        if np.isfinite(value):
            assert IDEAL.to_numpy(IDEAL.constant(value), dtype) == value


def test_a_wrong_meaning_would_be_noticed():
    class Truncating(type(MACHINE)):
        def apply(self, name, dtype, /, *operands):
            return operands[0] / operands[1]

    function = next(f for f in instances("floor_divide") if dtypes_of(f)[0] == np.int32)
    assert "the solver" in disagreement(Truncating(), function, [np.int32(-7), np.int32(2)])


def test_what_a_reading_cannot_say():
    with pytest.raises(Inexpressible, match="inf is not a real number"):
        IDEAL.constant(np.float32("inf"))
    with pytest.raises(Inexpressible, match="no sort for str"):
        MACHINE.sort(DTYPES["str"])
