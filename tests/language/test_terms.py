"""Terms: typed when built, interned, immutable, and safe at any depth and any amount of sharing."""

import copy
import pickle

import numpy as np
import pytest

from rewriter.language.scopes import resolve
from rewriter.language.terms import (
    Block,
    Call,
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
from rewriter.language.types import CLIENTS, SERVER, FederatedType, TensorType
from rewriter.runtime.interpreter import evaluate

INT, FLOAT = TensorType(np.int32), TensorType(np.float32)
X, Y = Reference("x", INT), Reference("y", INT)
AT_SERVER = Reference("s", FederatedType(INT, SERVER))


def test_equal_terms_are_one_object():
    assert Operation("add", X, Literal(1)) is Operation("add", Reference("x", np.int32), Literal(np.int32(1)))
    assert Selection(Struct({"a": X}), name="a") is Selection(Struct([("a", X)]), index=0)


def test_literals_differ_by_their_bits_but_all_nans_are_one():
    assert len({Literal(0.0), Literal(-0.0), Literal(0), Literal(False), Literal([0]), Literal(0, np.int64)}) == 6
    assert Literal(np.float32("nan")) is Literal(-np.float32("nan"))


def test_a_term_cannot_be_changed():
    array = np.array([1, 2], np.int32)
    literal = Literal(array)
    array[0] = 9
    assert literal.value.tolist() == [1, 2]
    with pytest.raises(ValueError, match="read-only"):
        literal.value[0] = 9
    with pytest.raises(AttributeError, match="immutable"):
        X.name = "y"


def test_unbound_references():
    assert Lambda("x", INT, Struct([X, Y])).free == {Y}
    assert Block([("x", X)], X).free == {X}
    assert Block([("x", Y), ("y", X)], Y).free == {Y}
    assert not Block([("x", Literal(1)), ("y", X)], Y).free


def test_a_field_of_a_placed_struct_stays_placed():
    placed = Reference("p", FederatedType({"a": INT, "b": FLOAT}, CLIENTS))
    assert str(Selection(placed, name="b").type_signature) == "{float32}@CLIENTS"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Call(X, X), "only a function can be called"),
        (lambda: Call(Lambda("x", INT, X), Literal(1.0)), "takes int32, but is given float32"),
        (lambda: Call(Lambda("x", INT, X)), "is given none"),
        (lambda: Call(Lambda(None, None, X), X), "takes no argument"),
        (lambda: Lambda("x", FLOAT, X), "bound to float32, but used as int32"),
        (lambda: Lambda("x", None, X), "both a name and a type"),
        (lambda: Block([("x", Literal(1.0))], X), "bound to float32, but used as int32"),
        (lambda: Selection(X, index=0), "only a struct has fields"),
        (lambda: Selection(Struct([X]), index=1), "no field at index 1"),
        (lambda: Selection(Struct([X]), name="a"), "no field named 'a'"),
        (lambda: Struct([X, 3]), "a term is wanted"),
        (lambda: Literal(300, np.int8), "does not fit int8"),
        (lambda: Literal(1.5, np.int32), "does not fit int32"),
        (lambda: Literal(2**40), "does not fit int32"),
        (lambda: Literal([1, 2], INT), "cannot have the type"),
        (lambda: Operation("add", X, Literal(1.0)), r"add\(int32, float32\)"),
        (lambda: Operation("add", X, AT_SERVER), "unplaced tensors"),
        (lambda: Operation("cast", X), "its attributes are dtype"),
        (lambda: Section(Lambda("x", INT, Y)), "no unbound reference"),
        (lambda: Section(Lambda("s", AT_SERVER.type_signature, AT_SERVER)), "unplaced data"),
        (lambda: Intrinsic("federated_sum", INT), "must be a function"),
    ],
)
def test_an_ill_typed_term_cannot_be_built(build, message):
    with pytest.raises(TypeError, match=message):
        build()


def doubled(times):
    term = X
    for _ in range(times):
        term = Operation("add", term, term)
    return Lambda("x", INT, term)


def incremented(times):
    term = X
    for _ in range(times):
        term = Operation("add", term, Literal(1))
    return Lambda("x", INT, term)


def nested_calls(depth):
    term = X
    for _ in range(depth):
        term = Call(Lambda("x", INT, term), Operation("add", X, Literal(1)))
    return Lambda("x", INT, term)


def nested_blocks(depth):
    term = X
    for _ in range(depth):
        term = Block([("x", Operation("add", X, Literal(1)))], term)
    return Lambda("x", INT, term)


@pytest.mark.parametrize(
    ("build", "size", "result"),
    [
        (doubled, 100, 0),
        (doubled, 30, 2**30),
        (incremented, 3000, 3001),
        (nested_calls, 3000, 3001),
        (nested_blocks, 3000, 3001),
    ],
)
def test_no_step_walks_a_tree_or_recurses(build, size, result):
    term = build(size)
    assert build(size) == term
    assert len(subterms(term)) <= 2 * size + 5
    assert len(resolve(term)) <= 4 * size + 5
    assert pickle.loads(pickle.dumps(term)) is term
    assert copy.deepcopy(term) is term
    assert len(str(term)) < 400 * size
    assert len(repr(term)) < 400
    assert evaluate(term, np.array(1, np.int32)) == result
