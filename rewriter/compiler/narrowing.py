"""A loop or a branch that has only some fields, as a function of the whole one's operands. Rules then inline it."""

from collections.abc import Sequence
from typing import Any

from rewriter.compiler.liveness import Fields
from rewriter.compiler.pieces import fields_of
from rewriter.compiler.readback import assemble
from rewriter.language.terms import Call, Intrinsic, Lambda, Reference, Selection, Struct, Term, call_intrinsic
from rewriter.language.types import Type


def narrowed(intrinsic: Intrinsic, fields: Fields, wanted: Sequence[Any]) -> Lambda:
    """It returns the `wanted` trees, with each number replaced by that field of the result."""
    parameter, result = intrinsic.type_signature.parts
    argument = Reference("operands", parameter)
    operands = [Selection(argument, index=i) for i in range(3)]
    narrow: Any = {"cond": _cond, "while_loop": _while_loop, "scan": _scan}[intrinsic.uri]
    values = dict(zip(fields.live, fields_of(narrow(result, fields.live, *operands))))

    def build(tree: Any) -> Term:
        return Struct(list(map(build, tree))) if isinstance(tree, tuple) else values[tree]

    return Lambda(argument.name, parameter, Struct(list(map(build, wanted))))


def _cond(result: Type, live: list[int], predicate: Term, *branches: Term) -> Term:
    return call_intrinsic("cond", predicate, *(Lambda(None, None, _only(live, Call(branch))) for branch in branches))


def _while_loop(result: Type, live: list[int], init: Term, test: Term, body: Term) -> Term:
    state = Reference("state", _only(live, Reference("whole", result)).type_signature)
    whole = _filled(result, live, state, init)
    functions = [
        Lambda(state.name, state.type_signature, x) for x in (Call(test, whole), _only(live, Call(body, whole)))
    ]
    return call_intrinsic("while_loop", _only(live, init), *functions)


def _scan(result: Type, live: list[int], rows: Term, init: Term, step: Term) -> Term:
    carry, count = result.parts[0], len(fields_of(init))
    carried, outputs = [i for i in live if i < count], [i - count for i in live if i >= count]
    state, row = _only(carried, Reference("whole", carry)).type_signature, step.type_signature.parts[0].parts[1]
    pair = Reference("pair", [state, row])
    stepped = Call(step, Struct([_filled(carry, carried, Selection(pair, index=0), init), Selection(pair, index=1)]))
    halves = [_only(kept, Selection(stepped, index=i)) for i, kept in enumerate((carried, outputs))]
    return call_intrinsic("scan", rows, _only(carried, init), Lambda(pair.name, pair.type_signature, Struct(halves)))


def _only(kept: list[int], whole: Term) -> Term:
    fields = fields_of(whole)
    return fields[kept[0]] if len(kept) == 1 else Struct([fields[i] for i in kept])


def _filled(type_: Type, kept: list[int], narrow: Term, init: Term) -> Term:
    """A whole state. No live field reads the others, so those keep their first values."""
    own = dict(zip(kept, fields_of(narrow)))
    return assemble(type_, (own.get(i, first) for i, first in enumerate(fields_of(init))))
