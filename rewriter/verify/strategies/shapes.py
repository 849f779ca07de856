"""Steps that make dimensions which the compiler cannot know, and steps whose values depend on a shape."""

from rewriter.language.terms import Literal, Operation, Term
from rewriter.language.types import TensorType
from rewriter.verify.strategies.scope import Scope, Step, tensor_type

_INT64 = TensorType("int64")


def open_tensor(scope: Scope) -> Term:
    """Numbers with an unknown dimension: some at hand, or a vector whose length, 0 to 3, depends on the data."""
    found = scope.find(lambda t: isinstance(t, TensorType) and None in t.shape and t.dtype.kind != "U")
    if found is not None and not scope.choose.one_in(4):
        return found
    length = Operation("remainder", scope.converted(scope.tensor(), _INT64), Literal(4, _INT64))
    elements = scope.of_type(TensorType(tensor_type(scope.tensor()).dtype, [3]))
    return Operation("take", elements, Operation("arange", length), axis=0)


def shape_of(scope: Scope, x: Term) -> Term:
    """Something that shows the shape of `x`, so that a wrong belief about it becomes a wrong value."""
    rank = len(tensor_type(x).shape)
    if rank and scope.choose.one_in(2):
        return Operation("dimension", x, axis=scope.choose.below(rank))
    return Operation("broadcast_like", scope.of_type(TensorType("int32")), x)


SHAPE_STEPS: tuple[Step, ...] = (open_tensor, lambda scope: shape_of(scope, scope.tensor()))
