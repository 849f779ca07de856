"""A program's parameter and result, taken apart into pieces that are each placed or wholly unplaced."""

from collections.abc import Iterator

from rewriter.language.terms import Selection, Struct, Term
from rewriter.language.types import FederatedType, Placement, StructType, Type

Path = tuple[int, ...]


def pieces(type_: Type, path: Path = ()) -> Iterator[tuple[Path, Type]]:
    """The placed values in a type and its largest unplaced parts, each with its path."""
    if isinstance(type_, StructType) and type_.has_placement:
        for index, part in enumerate(type_):
            yield from pieces(part, (*path, index))
    else:
        yield path, type_


def join_pieces(type_: Type, terms: Iterator[Term]) -> Term:
    if isinstance(type_, StructType) and type_.has_placement:
        return Struct([(name, join_pieces(part, terms)) for name, part in type_.items()])
    return next(terms)


def members(type_: Type) -> Type:
    """What one participant holds of a value of this type."""
    if isinstance(type_, StructType):
        return type_.with_parts(map(members, type_))
    return type_.member if isinstance(type_, FederatedType) else type_


def homes(type_: Type) -> set[Placement | None]:
    return {piece.placement if isinstance(piece, FederatedType) else None for _, piece in pieces(type_)}


def select(term: Term, path: Path) -> Term:
    for index in path:
        term = Selection(term, index=index)
    return term


def fields_of(piece: Term) -> list[Term]:
    """Each tensor and sequence of a piece, in its place."""
    type_ = piece.type_signature
    struct = type_.member if isinstance(type_, FederatedType) else type_
    if isinstance(struct, StructType):
        return [leaf for index in range(len(struct)) for leaf in fields_of(Selection(piece, index=index))]
    return [piece]
