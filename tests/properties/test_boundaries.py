"""Data stays where it was put: whatever crosses a boundary in the form is computable from what did in the source.

So if two inputs put the same values on one of the source's wires, they must put the same values on that of the form.
"""

from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, note
from hypothesis import strategies as st

import rewriter as rw
from rewriter import strategies
from rewriter.language.terms import Call, Foreign, Intrinsic, Literal, call_intrinsic, intrinsic_operands
from rewriter.language.types import FunctionType, SequenceType, StructType
from rewriter.runtime import interpreter
from rewriter.runtime.meanings import PerClient, apply_intrinsic
from rewriter.verify.strategies import Inputs
from tests.properties.harness import FAILURES, examples, interpret
from tests.properties.variants import rewritten

# How many leading operands go up in the clear.
PLAIN = {f"federated_{name}": 1 for name in ("aggregate", "sum", "mean", "min", "max", "select")}
PLAIN["federated_weighted_mean"] = 2


def bits(value):
    if isinstance(value, PerClient):
        return bits(value.members)
    return tuple(map(bits, value)) if isinstance(value, tuple | list) else Literal(value)


def wires(comp, inputs):
    """What a run sends down, what it sends up in the clear, and what its secure sums reveal."""
    seen = defaultdict(list)

    def tapped(intrinsic, argument, clients):
        uri, result = intrinsic.uri, apply_intrinsic(intrinsic, argument, clients)
        if uri in PLAIN:
            whole = uri.removeprefix("federated_") in ("sum", "mean", "min", "max")
            seen["up"] += [bits(clients.members(each)) for each in ((argument,) if whole else argument[: PLAIN[uri]])]
        if uri == "federated_broadcast" or uri.endswith("_select"):
            seen["down" if uri == "federated_broadcast" else "selected"].append(bits(result))
        elif "_secure_" in uri:
            seen["secure"].append(bits(result))
        return result

    with mock.patch.object(interpreter, "apply_intrinsic", tapped):
        interpret(comp, inputs)
    return seen


def leaks(source, form, first, second):
    try:
        allowed = wires(source, first), wires(source, second)
    except FAILURES:
        assume(False)
    sent = wires(form, first), wires(form, second)
    names = ("down", "up", "selected", "secure")
    return [name for name in names if allowed[0][name] == allowed[1][name] and sent[0][name] != sent[1][name]]


def blank(type_):
    if isinstance(type_, StructType):
        return tuple(map(blank, type_))
    return [] if isinstance(type_, SequenceType) else np.zeros([size or 0 for size in type_.shape], type_.dtype)


def redacted(source):
    """The source, with all that it sends in the clear first blanked by a function that the compiler cannot see into."""

    def blanked(value):
        type_ = value.type_signature
        censor = Foreign(lambda _: blank(type_.member), FunctionType(type_.member, type_.member), "censor")
        return call_intrinsic("federated_apply" if type_.placement is rw.SERVER else "federated_map", censor, value)

    def redact(call):
        uri = call.function.uri if isinstance(call, Call) and isinstance(call.function, Intrinsic) else None
        if not (count := 1 if uri == "federated_broadcast" else PLAIN.get(uri)):
            return call
        operands = intrinsic_operands(call)
        return call_intrinsic(uri, *map(blanked, operands[:count]), *operands[count:])

    return rewritten(source, redact)


def other_inputs(source, first, data):
    """`first` with some placed arguments drawn anew. Unplaced ones, and the number of clients, are public."""
    second = data.draw(strategies.inputs(source, num_clients=first.num_clients))
    parameter = source.parameter_type
    types = parameter.parts if isinstance(parameter, StructType) else [parameter]
    fresh = [type_.has_placement and not data.draw(st.booleans()) for type_ in types]
    return Inputs(tuple(b if new else a for a, b, new in zip(first.args, second.args, fresh)), first.num_clients)


@pytest.mark.parametrize("prepare", [redacted, lambda source: source], ids=["redacted", "as_drawn"])
@examples(20)
@given(strategies.rounds(), st.data())
def test_data_stays_where_it_was_put(prepare, source, data):
    source = prepare(source)
    form = rw.compile(source)
    note(f"compiled: {form}")
    first = data.draw(strategies.inputs(source))
    assert not leaks(source, form, first, other_inputs(source, first, data))


def clipped_on_the_device(x):
    return rw.federated_sum(rw.federated_map(lambda v: np.minimum(v, 1), x))


def clipped_in_accumulate(x):
    return rw.federated_aggregate(x, 0, lambda s, v: s + np.minimum(v, 1), lambda a, b: a + b, lambda s: s)


def rounded_at_the_server(x):
    return rw.federated_broadcast(rw.federated_map(lambda v: v // 10, x))


def rounded_at_the_clients(x):
    return rw.federated_map(lambda v: v // 10, rw.federated_broadcast(x))


@pytest.mark.parametrize(
    ("placement", "source", "leaky", "first", "second", "wire"),
    [
        (rw.CLIENTS, clipped_on_the_device, clipped_in_accumulate, [5, 7], [6, 9], "up"),
        (rw.SERVER, rounded_at_the_server, rounded_at_the_clients, 41, 42, "down"),
        (rw.CLIENTS, lambda x: rw.federated_secure_sum(x, 9), lambda x: rw.federated_sum(x), [1, 2], [2, 1], "up"),
    ],
)
def test_a_leaky_form_is_caught(placement, source, leaky, first, second, wire):
    source, leaky = (rw.federated_computation(rw.FederatedType(np.int32, placement))(f) for f in (source, leaky))
    first, second = Inputs((first,), 2), Inputs((second,), 2)
    assert np.all(interpret(source, first) == interpret(leaky, first))
    assert leaks(source, leaky, first, second) == [wire]
    assert leaks(source, rw.compile(source), first, second) == []
