"""Branches and loops over values and cells. Only what differs by branch, or changes in a loop, passes through."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from rewriter.importers.tff.execution import PASSED, Scope, expect
from rewriter.importers.tff.limits import Unsupported
from rewriter.importers.tff.shaping import arange, zeros
from rewriter.importers.tff.tensors import Size, Tensor
from rewriter.importers.tff.values import Handle, Optional, TensorList, Value, paired_parts, parts, with_parts
from rewriter.language.terms import Lambda, Selection, Struct, Term, call_intrinsic
from rewriter.language.types import SequenceType, StructType, TensorType, Type, join

Branch: TypeAlias = Callable[[Scope], list[Value]]
# A loop's values by their place, and its cells by their handle.
_Slots: TypeAlias = dict[int | Handle, Value]


def branch(scope: Scope, predicate: Tensor, if_true: Branch, if_false: Branch) -> list[Value]:
    if predicate.value is not None:
        return if_true(scope) if predicate.value else if_false(scope)
    first, second = (replace(scope, given=given, cells=dict(scope.cells)) for given in (predicate, scope.given))
    scope.library.budget.spend(len(scope.cells) // 8)
    results = list(zip(if_true(first), if_false(second), strict=True))
    _lift_assertion(scope, predicate, first, second)
    handles = [handle for handle in first.cells if handle in second.cells]
    pairs = [*results, *((first.cells[handle], second.cells[handle]) for handle in handles)]
    pairs = [(_completed(a, b), _completed(b, a)) for a, b in pairs]
    terms = [pair for a, b in pairs for pair in paired_parts(a, b)]
    chosen = {pair: place for place, pair in enumerate(dict.fromkeys(p for p in terms if p[0] is not p[1]))}
    for a, b in chosen:
        _joined(a.type_signature, b.type_signature)
    sides = (Lambda(None, None, Struct([pair[side] for pair in chosen])) for side in range(2))
    choice = call_intrinsic("cond", predicate.term, *sides)
    merged = (Selection(choice, index=chosen[pair]) if pair in chosen else pair[0] for pair in terms)
    values = [with_parts(a, merged) for a, _ in pairs]
    scope.cells = dict(zip(handles, values[len(results) :]))
    return values[: len(results)]


def while_loop(
    scope: Scope,
    initial: Sequence[Value],
    test: Callable[[Scope, list[Value]], Tensor],
    body: Callable[[Scope, list[Value]], list[Value]],
) -> list[Value]:
    loop = _Loop(scope, initial)
    while True:
        state, inner = scope.parameter(loop.state_type())
        following = loop.advance(inner, body(inner, loop.enter(inner, state)))
        if following is not None:
            break
    _, inner = scope.parameter(loop.state_type())
    values = loop.enter(inner, state)
    cells = dict(inner.cells)
    predicate = test(inner, values).term
    if any(inner.cells.get(handle) != value for handle, value in cells.items() if handle != PASSED):
        raise Unsupported("a loop's condition that changes a variable or an iterator")
    if inner.cells[PASSED] != cells[PASSED]:
        predicate = inner.guarded(predicate)
    functions = (Lambda(state.name, state.type_signature, result) for result in (predicate, following))
    return loop.enter(scope, call_intrinsic("while_loop", loop.start(), *functions))


def fold(
    scope: Scope, sequence: Term, initial: Sequence[Value], body: Callable[[Scope, list[Value], Term], list[Value]]
) -> list[Value]:
    element = expect(SequenceType, sequence.type_signature).element
    loop = _Loop(scope, initial)
    while True:
        pair, inner = scope.parameter(StructType([loop.state_type(), element]))
        values = loop.enter(inner, Selection(pair, index=0))
        following = loop.advance(inner, body(inner, values, Selection(pair, index=1)))
        if following is not None:
            function = Lambda(pair.name, pair.type_signature, following)
            return loop.enter(scope, call_intrinsic("sequence_reduce", sequence, loop.start(), function))


def tabulate(scope: Scope, count: Size, row: Callable[[Scope, Tensor], Sequence[Value]]) -> list[Tensor]:
    """The tensors of `row(0)`, `row(1)`..., each stacked. `row` sees no cells."""
    pair, inner = scope.parameter(StructType([StructType([]), TensorType("int64")]))
    tensors = [expect(Tensor, each) for each in row(inner, Tensor(Selection(pair, index=1)))]
    result = Struct([Struct([]), Struct([inner.guarded(x.term) for x in tensors])])
    scanned = call_intrinsic("scan", arange(count).term, Struct([]), Lambda(pair.name, pair.type_signature, result))
    return [Tensor(Selection(Selection(scanned, index=1), index=i)) for i in range(len(tensors))]


class _Loop:
    """Finds a loop's state. At first nothing is in it; a part joins when the body changes it, and its type widens.

    So an axis or a shape that a loop merely hands on stays a constant inside it.
    """

    def __init__(self, scope: Scope, initial: Sequence[Value]) -> None:
        self._count = len(initial)
        self._initial: _Slots = {**dict(enumerate(initial)), **scope.cells}  # type: ignore[dict-item]
        self._entered: _Slots = {}
        self._state: dict[tuple[int | Handle, int], Type] = {}

    def state_type(self) -> Type:
        return StructType(list(self._state.values()))

    def start(self) -> Term:
        return Struct([parts(self._initial[slot])[place] for slot, place in self._state])

    def enter(self, scope: Scope, state: Term) -> list[Value]:
        """Gives `scope` the cells, and returns the values, as they are when the state is `state`."""
        scope.library.budget.spend(len(self._initial) // 8)
        fields = {key: Selection(state, index=i) for i, key in enumerate(self._state)}
        self._entered = {
            slot: with_parts(value, (fields.get((slot, place), term) for place, term in enumerate(parts(value))))
            for slot, value in self._initial.items()
        }
        scope.cells = {slot: value for slot, value in self._entered.items() if isinstance(slot, Handle)}
        return [self._entered[place] for place in range(self._count)]

    def advance(self, scope: Scope, values: list[Value]) -> Term | None:
        """The next state, or None if the body must be translated again because the state has grown."""
        if len(values) != self._count:
            raise ValueError(f"a loop of {self._count} values returns {len(values)}")
        before, ended = (dict(self._state), dict(self._initial)), {}
        for slot, entered in self._entered.items():
            value = scope.read(slot) if isinstance(slot, Handle) else values[slot]
            if isinstance(entered, TensorList) and (completed := _completed(entered, value)) != entered:
                self._initial[slot] = completed
                continue
            for place, (old, new) in enumerate(paired_parts(entered, value)):
                ended[slot, place] = new
                if new is not old:
                    self._state[slot, place] = _joined(old.type_signature, new.type_signature)
        return Struct([ended[key] for key in self._state]) if (self._state, self._initial) == before else None


def _lift_assertion(scope: Scope, predicate: Tensor, first: Scope, second: Scope) -> None:
    """TensorFlow writes `assert p` as `if not p: assert p`, which needs no branch."""
    before, after = scope.cells[PASSED], expect(Tensor, second.cells[PASSED])
    if first.cells[PASSED] == before == after.operand_of("check") and after.term.children[1] is predicate.term:
        first.cells[PASSED] = after


def _joined(first: Type, second: Type) -> Type:
    if (joined := join(first, second)) is None:
        raise Unsupported(f"a value that may be {first} or {second}")
    return joined


def _completed(value: Value, other: Value) -> Value:
    """An empty value, in the form that its counterpart has."""
    match value, other:
        case Optional(present, None), Optional(_, contents):
            return Optional(present, contents)
        case TensorList(None, length), TensorList(Tensor() as rows) if length is not None:
            empty = zeros([length, *(size or 0 for size in rows.shape[1:])], rows.dtype)
            return TensorList(empty, None, value.settled)
    return value
