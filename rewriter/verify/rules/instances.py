"""Well-typed terms that match a rule on tensors or structs, made from its patterns. The solver has no part in this."""

import contextlib
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
from hypothesis import reject
from hypothesis import strategies as st

from rewriter.compiler.spelling import read_scalar, read_shape
from rewriter.language.terms import Block, Lambda, Literal, Operation, Reference, Selection, Struct, Term
from rewriter.language.types import DTYPES, StructType, TensorType, Type
from rewriter.ops import OPS
from rewriter.proofs.tensors import MEANINGS
from rewriter.verify.operations import tensors
from rewriter.verify.rules.cases import cases, is_table
from rewriter.verify.rules.clauses import ARITHMETIC, COMPARISONS, Clause, Form, Pattern, Variable
from rewriter.verify.rules.tensor_proofs import choices_for

_PRIMITIVES: dict[str, Any] = {**ARITHMETIC, **COMPARISONS, "!=": operator.ne, "=": operator.eq}
_HEADS = {*MEANINGS, *_PRIMITIVES, "First", "Second", "Nothing", "Wanted"} - {"SourceIdentity"}
_NUMBERS = (0, 1, 2, 3, -1, -2, 7, 8, 127, 255)
_ATTEMPTS = 3_000


class _Miss(Exception):
    """These choices do not match the rule."""


@dataclass(frozen=True)
class Instance:
    """`matched` holds all that the rule looks at. A right side that cannot be typed is the error that says so."""

    values: dict[Reference, Any]
    matched: Term
    equations: list[tuple[Term, Term | str]]

    def function(self, result: Term) -> Lambda:
        """From a struct of the values."""
        argument = Reference("values", StructType([x.type_signature for x in self.values]))
        bindings = [(x.name, Selection(argument, index=i)) for i, x in enumerate(self.values)]
        return Lambda(argument.name, argument.type_signature, Block(bindings, result) if bindings else result)


def has_instances(clause: Clause) -> bool:
    """Whether the rule's patterns are terms. Frames, folds and crossings arise only inside the compiler."""
    named = all(isinstance(form.arguments[0], str) for form in clause.forms() if form.head == "Other")
    return named and all(form.head in _HEADS or is_table(form) for form in clause.forms())


def instances(clause: Clause, hints: Mapping[str, Any] | None = None, max_rank: int = 3) -> st.SearchStrategy[Instance]:
    """`hints` fixes some variables: a word, a number, or the scalar that fills a tensor."""
    given = hints or {}
    options = [
        case for case in cases(clause, choices_for(clause)) if all(given.get(x.name, v) == v for x, v in case.items())
    ]

    def match(seed: int) -> tuple["_Builder", Term] | None:
        random = Random(seed)
        for _ in range(_ATTEMPTS if options else 0):
            builder = _Builder(clause, random, random.choice(options), given, max_rank)
            with contextlib.suppress(_Miss, TypeError):
                return builder, builder.match()
        return None

    @st.composite
    def instance(draw: st.DrawFn) -> Instance:
        builder, matched = match(draw(st.integers(0, 2**32 - 1))) or reject()
        values = {x: _value(draw, x.type_signature, given.get(x.name)) for x in builder.references}
        return Instance(values, matched, builder.equations())

    # Hypothesis would retry a hopeless pattern for minutes.
    return instance() if match(0) or match(1) else st.nothing()


def _value(draw: st.DrawFn, type_: Type, hint: Any) -> Any:
    if not isinstance(type_, TensorType):
        return tuple(_value(draw, part, None) for part in type_.parts)
    sizes: Any = type_.shape
    hinted = isinstance(hint, np.generic) and hint.dtype == type_.dtype
    return np.full(sizes, hint) if hinted else draw(tensors(type_.dtype, sizes))


class _Builder:
    """One attempt. It proposes a dtype and a shape on the way down, and the type checker has the last word."""

    def __init__(self, clause: Clause, random: Random, case: Any, hints: Mapping[str, Any], max_rank: int) -> None:
        self.clause, self.random, self.hints = clause, random, hints
        self.bound: dict[Pattern, Any] = dict(case)
        self.references: list[Reference] = []
        self.on_left = True
        self.dtype = random.choice([word for word in case.values() if word in DTYPES] or list(DTYPES))
        self.base = tuple(self._size() for _ in range(min(max_rank, random.choice((0, 1, 1, 2, 2, 3)))))

    def match(self) -> Term:
        terms = [self.term(pattern, self.dtype, self.base) for pattern in self.clause.matched if _is_term(pattern)]
        for premise in sorted(self.clause.premises, key=lambda premise: premise.head in _PRIMITIVES):
            if not is_table(premise):
                terms += self._check(premise.head, *premise.arguments)
        return Struct(terms)

    def equations(self) -> list[tuple[Term, Term | str]]:
        self.on_left, found = False, list[tuple[Term, Term | str]]()
        for conclusion in self.clause.conclusions:
            if conclusion.head in ("=", "Shaped") and _is_term(conclusion.arguments[0]):
                left, right = self.term(conclusion.arguments[0], self.dtype, self.base), conclusion.arguments[1]
                try:
                    if conclusion.head == "Shaped":
                        found.append((left, Operation("ensure_shape", left, shape=self._sizes(right, ()))))
                    else:
                        found.append((left, self.term(right, self.dtype, self.base)))
                except (_Miss, TypeError) as error:
                    found.append((left, str(error)))
        return found

    def _check(self, head: str, *arguments: Pattern) -> list[Term]:
        terms = [self.term(arguments[0], self.dtype, self.base)] if head in ("Shaped", "Known", "Wanted") else []
        if head == "Shaped":
            holds = self._sizes(arguments[1], _shape(terms[0])) == _shape(terms[0])
        elif head == "Extent":
            shape = self._sizes(arguments[0], self.base)
            axis = self._number(arguments[1], range(len(shape)))
            holds = 0 <= axis < len(shape) and self._number(arguments[2], [shape[axis]]) == shape[axis]
        elif head == "Axis":
            axis = self.bound.get(arguments[0], {}).get("axis")
            holds = axis is not None and self._number(arguments[1], [axis]) == axis
        elif head == "Fits":
            wanted, shape = self.bound.get(arguments[0], {}).get("shape", [0]), self._sizes(arguments[1], self.base)
            holds = len(wanted) == len(shape) and all(a in (b, None) for a, b in zip(wanted, shape))
        elif head == "Known":
            holds = not terms[0].free
        else:
            holds = head == "Wanted" or _PRIMITIVES[head](*map(self._number, arguments))
        if not holds:
            raise _Miss
        return terms

    def term(self, pattern: Pattern, dtype: str, shape: tuple[int, ...], struct: bool = False) -> Term:
        if pattern not in self.bound:
            if isinstance(pattern, Form):
                self.bound[pattern] = self._form(pattern.head, pattern.arguments, dtype, shape)
            else:
                self.bound[pattern] = self._variable(pattern, dtype, shape, struct)
        term: Term = self.bound[pattern]
        return term

    def _variable(self, variable: Pattern, dtype: str, shape: tuple[int, ...], struct: bool) -> Term:
        type_: Any = TensorType(dtype, self.random.choice((shape, shape, shape, self._narrowed(shape), ())))
        if Form("Known", (variable,)) in self.clause.premises:
            return self._constant(type_, self.hints.get(str(variable)))
        self.references.append(Reference(str(variable), StructType([type_, type_]) if struct else type_))
        return self.references[-1]

    def _constant(self, type_: Any, hint: Any = None) -> Term:
        values = [
            self.random.choice((0.5, 1, 2, 3, 100)) if hint is None else hint for _ in range(math.prod(type_.shape))
        ]
        return Literal(np.array(values).astype(type_.dtype).reshape(type_.shape))

    def _form(self, head: str, parts: tuple[Any, ...], dtype: str, shape: tuple[int, ...]) -> Term:
        def word(i: int) -> Any:
            return self.bound.get(parts[i], parts[i])

        random = self.random
        match head:
            case "Number" | "Special":
                return _scalar(word(0), self._number(parts[1]) if head == "Number" else word(1))
            case "Constant":
                return self._constant(TensorType(dtype, shape))
            case "Unary" | "Binary":
                if word(0) not in OPS or not OPS[word(0)].elementwise:
                    raise _Miss(f"{word(0)} is not an elementwise operation")
                return Operation(word(0), *(self._of_dtype(x, word(1), shape) for x in parts[2:]))
            case "Where":
                return Operation(
                    "where", self.term(parts[0], "bool", shape), *(self.term(x, dtype, shape) for x in parts[1:])
                )
            case "Cast":
                return Operation("cast", self._of_dtype(parts[2], word(0), shape), dtype=word(1))
            case "BroadcastTo":
                x = self.term(parts[1], dtype, self._narrowed(shape))
                return Operation(
                    "broadcast_to", x, shape=self._sizes(parts[0], random.choice((shape, shape, _shape(x))))
                )
            case "Reshape":
                x = self.term(parts[1], dtype, shape)
                return Operation("reshape", x, shape=self._sizes(parts[0], self._regrouped(_shape(x))))
            case "Transpose":
                x = self.term(parts[1], dtype, shape)
                return Operation("transpose", x, axes=self._axes(parts[0], len(_shape(x))))
            case "Slice":
                return self._slice(parts, dtype, shape)
            case "Concatenate":
                axis = self._number(parts[0], range(len(shape)))
                first = self.term(parts[1], dtype, shape)
                resized = tuple(self._size() if i == axis else size for i, size in enumerate(_shape(first)))
                return Operation("concatenate", first, self.term(parts[2], dtype, resized), axis=axis)
            case "Other":
                return self._other(parts, dtype, shape)
            case "First" | "Second":
                return Selection(self.term(parts[0], dtype, shape, struct=True), index=int(head == "Second"))
        return Struct([self.term(x, dtype, shape) for x in parts])

    def _of_dtype(self, pattern: Pattern, dtype: str, shape: tuple[int, ...]) -> Term:
        x = self.term(pattern, dtype, shape)
        if x.type_signature != TensorType(dtype, _shape(x)):
            raise _Miss(f"{pattern} is {x.type_signature}, not of {dtype}")
        return x

    def _slice(self, parts: tuple[Any, ...], dtype: str, shape: tuple[int, ...]) -> Term:
        axis = self._number(parts[0], range(len(shape)))
        x = self.term(parts[3], dtype, tuple(size + 2 * (i == axis) for i, size in enumerate(shape)))
        size = _shape(x)[axis] if 0 <= axis < len(_shape(x)) else -1
        start = self._number(parts[1], [0, *range(size + 1)])
        stop = self._number(parts[2], [size, *range(start, size + 1)])
        if not 0 <= start <= stop <= size:
            raise _Miss(f"{start}:{stop} is not a slice of axis {axis} of {x.type_signature}")
        return Operation("slice", x, axis=axis, start=start, stop=stop, step=1)

    def _other(self, parts: tuple[Any, ...], dtype: str, shape: tuple[int, ...]) -> Term:
        (name, key, pattern), random = parts, self.random
        if name not in OPS:
            raise _Miss(f"{name} is not an operation")
        operands = _fields(self.term(pattern, dtype, shape))
        own = _shape(operands[0])
        if key not in self.bound:
            axes = tuple(axis for axis in range(len(own)) if random.random() < 0.5)
            pool = {"axis": random.randrange(len(own) + 1), "axes": axes, "keepdims": random.random() < 0.5}
            pool |= {"shape": tuple(random.choice((size, None)) for size in own), "message": "checked", "size": 2}
            pool |= {"dtype": random.choice(list(DTYPES)), "minlength": 3, "side": "left", "subscripts": "i,i->"}
            pool |= {"start": None, "stop": None, "step": -1, "widths": ((1, 0),) * len(own)}
            self.bound[key] = {attribute: pool.get(attribute) for attribute in OPS[name].attributes}
        return Operation(name, *operands, **self.bound[key])

    def _number(self, pattern: Pattern, options: Any = _NUMBERS) -> Any:
        if isinstance(pattern, Form):
            if pattern.head not in ARITHMETIC:
                return self.term(pattern, self.dtype, self.base)
            return ARITHMETIC[pattern.head](*map(self._number, pattern.arguments))
        if isinstance(pattern, Variable) and pattern not in self.bound:
            if not options:
                raise _Miss
            self.bound[pattern] = self.hints.get(pattern.name, self.random.choice(options))
        return self.bound.get(pattern, pattern)

    def _sizes(self, pattern: Pattern, proposal: tuple[int, ...]) -> Any:
        return read_shape(pattern) if isinstance(pattern, str) else self.bound.setdefault(pattern, proposal)

    def _axes(self, pattern: Pattern, rank: int) -> Any:
        if not isinstance(pattern, Form):
            return self._sizes(pattern, tuple(self.random.sample(range(rank), rank)))
        orders = [self._axes(part, rank) for part in pattern.arguments]
        if any(sorted(order) != list(range(rank)) for order in orders):
            raise _Miss(f"{pattern} is not an order of {rank} axes")
        return tuple(orders[0][axis] for axis in orders[1]) if len(orders) == 2 else (*orders, tuple(range(rank)))[0]

    def _size(self) -> int:
        return self.random.choice((0, 1, 1, 2, 2, 2, 3, 3, 3, 4))

    def _narrowed(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.random.choice((size, size, 1)) for size in shape[self.random.choice((0, 0, 1)) :])

    def _regrouped(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.random.choice((shape, shape[::-1], (math.prod(shape),), (1, *shape)))


def _is_term(pattern: Pattern) -> bool:
    return isinstance(pattern, Form) and pattern.head not in (*ARITHMETIC, "Order", "Then", "Unchanged")


def _shape(term: Term) -> Any:
    if not isinstance(term.type_signature, TensorType) or None in term.type_signature.shape:
        raise _Miss(f"{term} is not a tensor of known shape")
    return term.type_signature.shape


def _fields(term: Term) -> list[Term]:
    return [x for child in term.children for x in _fields(child)] if isinstance(term, Struct) else [term]


def _scalar(dtype: str, value: int | str) -> Term:
    try:
        scalar = read_scalar(dtype, value)
        if dtype != "str" and (isinstance(value, str) or scalar.value == value):
            return scalar
    except (KeyError, OverflowError, ValueError):
        pass
    raise _Miss(f"{dtype} does not hold {value}")
