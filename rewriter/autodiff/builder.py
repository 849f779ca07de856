"""The builder that derivatives make terms with.

A derivative often needs only the shape of a value. Reading an unknown size off the value itself would keep all the work
of the loss alive, so each size is traced back to the tensors that it came from, and read there.
"""

from functools import reduce
from typing import NamedTuple, TypeAlias

from rewriter.language.lines import note_derived
from rewriter.language.terms import Literal, Operation, Term
from rewriter.language.traversal import postorder
from rewriter.language.types import TensorType
from rewriter.ops import Array, Attribute, Spec
from rewriter.ops.builders import Builder, Symbol
from rewriter.ops.checks import replace_axis


class _Origin(NamedTuple):
    """The size of a term along one axis."""

    term: Term
    axis: int


# A known size, or the origins whose sizes broadcast to it.
_Size: TypeAlias = int | tuple[_Origin, ...]

# A size with more origins than this is read off its own tensor, which keeps the code linear in the program.
_MOST_ORIGINS = 4


class TermBuilder(Builder):
    def __init__(self) -> None:
        self._sizes: dict[Term, list[_Size]] = {}

    def symbol(self, term: Term) -> Symbol:
        return Symbol(self, term, *_spec(term))

    def size(self, x: Symbol, axis: int) -> Symbol:
        size = self._sizes_of(x.handle)[axis]
        if isinstance(size, int):
            return self.constant(size)
        sizes = [self.dimension(self.symbol(term), axis=its_axis) for term, its_axis in size]
        return reduce(lambda p, q: self.where(self.equal(p, 1), q, p), sizes)

    def broadcast_as(self, x: Symbol, like: Symbol) -> Symbol:
        return (
            x if self._stretched(like, x) == () and x.ndim == like.ndim else super().broadcast_as(x, self._blank(like))
        )

    def reshape_as(self, x: Symbol, like: Symbol) -> Symbol:
        return super().reshape_as(x, self._blank(like))

    def sum_as(self, x: Symbol, like: Symbol) -> Symbol:
        axes = self._stretched(x, like)
        if axes is None:
            return super().sum_as(x, self._blank(like))
        if x.ndim > like.ndim:
            x = self.sum(x, axes=tuple(range(x.ndim - like.ndim)), keepdims=False)
        return self.sum(x, axes=axes, keepdims=True) if axes else x

    def total(self, shares: list[Symbol]) -> Symbol:
        """Adds up the shares of one cotangent. One that is sparse is scattered straight onto the others."""
        total, *others = sorted(shares, key=lambda share: _scatters_onto_zeros(share.handle))
        for share in others:
            if _scatters_onto_zeros(share.handle):
                total = self.symbol(share.handle.with_children([total.handle, *share.handle.children[1:]]))
            else:
                total += share
        return total

    def _operation(self, name: str, operands: list[Symbol], attributes: dict[str, Attribute]) -> Symbol:
        return self.symbol(note_derived(Operation(name, *[x.handle for x in operands], **attributes)))

    def _literal(self, value: Array) -> Symbol:
        return self.symbol(Literal(value))

    def _stretched(self, large: Symbol, small: Symbol) -> tuple[int, ...] | None:
        """The axes of `small` that broadcasting to `large` stretches, unless only running could tell."""
        pairs = zip(self._sizes_of(large.handle)[large.ndim - small.ndim :], self._sizes_of(small.handle))
        axes = tuple(axis for axis, (p, q) in enumerate(pairs) if _as_set(p) != _as_set(q))
        return axes if all(small.shape[axis] == 1 for axis in axes) else None

    def _blank(self, like: Symbol) -> Symbol:
        """A tensor of the same shape that costs next to nothing."""
        sizes = self._sizes_of(like.handle)
        if None not in like.shape or any(size == (_Origin(like.handle, axis),) for axis, size in enumerate(sizes)):
            return like
        known = self.broadcast_to(self.constant(False, bool), shape=tuple(1 if n is None else n for n in like.shape))
        origins = [(origin, axis) for axis, size in enumerate(sizes) if not isinstance(size, int) for origin in size]
        rulers = [self.along(self._ruler(*origin), axis, like.ndim) for origin, axis in origins]
        blank = reduce(self.logical_or, [*rulers, known] if set(like.shape) - {None} else rulers)
        self._sizes[blank.handle] = sizes
        return blank

    def _ruler(self, term: Term, axis: int) -> Symbol:
        """A vector as long as one axis of a term."""
        x = self.broadcast_like(self.constant(False, bool), self.symbol(term))
        others = tuple(other for other in range(x.ndim) if other != axis)
        for other in others:
            if x.shape[other]:
                x = self.slice(x, axis=other, start=0, stop=1, step=1)
        return self.any(x, axes=others, keepdims=False) if others else x

    def _sizes_of(self, root: Term) -> list[_Size]:
        def sources(term: Term) -> tuple[Term, ...]:
            is_open = isinstance(term, Operation) and None in _spec(term).shape and term not in self._sizes
            return term.children if is_open else ()

        for term in postorder([root], sources):
            if term not in self._sizes:
                origins = self._origins(term) if isinstance(term, Operation) and sources(term) else {}
                self._sizes[term] = [
                    origins.get(axis, (_Origin(term, axis),)) if size is None else size
                    for axis, size in enumerate(_spec(term).shape)
                ]
        return self._sizes[root]

    def _origins(self, term: Operation) -> dict[int, _Size]:
        """For each axis of the result that is as long as some unknown axes of the operands, the origins of those."""
        found: dict[int, dict[_Origin, None]] = {}
        for operand, child in enumerate(term.children):
            for axis, size in enumerate(self._sizes[child]):
                if not isinstance(size, int):
                    if (places := _places_of(term, operand, axis)) is None:
                        return {}
                    for place in places:
                        found.setdefault(place, {}).update(dict.fromkeys(size))
        return {place: tuple(origins) for place, origins in found.items() if len(origins) <= _MOST_ORIGINS}


def _places_of(term: Operation, operand: int, axis: int) -> list[int] | None:
    """The axes of the result that take their size from this one, or None if the typing rule will not say.

    The rule is tried with that axis longer than any real one, to see where that length comes out.
    """
    longer_than_any = 2**50
    specs = list(map(_spec, term.children))
    specs[operand] = Spec(specs[operand].dtype, replace_axis(specs[operand].shape, axis, longer_than_any))
    try:
        shape = term.op.infer(*specs, **dict(term.attributes)).shape
    except TypeError:
        return None
    return [place for place, size in enumerate(shape) if size == longer_than_any]


def _spec(term: Term) -> Spec:
    assert isinstance(term.type_signature, TensorType)
    return term.type_signature.spec


def _as_set(size: _Size) -> object:
    return size if isinstance(size, int) else set(size)


def _scatters_onto_zeros(term: Term) -> bool:
    if not (isinstance(term, Operation) and term.op.name.startswith("scatter_add")):
        return False
    base = term.children[0]
    spread = base.children[0] if isinstance(base, Operation) and base.op.name.startswith("broadcast") else None
    return isinstance(spread, Literal) and not spread.value.any()
