"""Types and constants, from their messages."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rewriter.importers.tff.limits import Budget, Damaged, Unsupported, check_elements
from rewriter.language.terms import Literal, Operation, Term
from rewriter.language.types import (
    CLIENTS,
    DTYPES,
    SERVER,
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
)
from rewriter.ops import Array

# TensorFlow's numbering, which TFF shares.
DTYPE_NAMES = {
    **{1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "str", 8: "complex64"},
    **{9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16", 18: "complex128", 19: "float16", 20: "resource"},
    **{21: "variant", 22: "uint32", 23: "uint64"},
}
_PLACEMENTS = {"clients": CLIENTS, "server": SERVER}
_WRITTEN_OUT = 1024


def dtype_name(number: int) -> str:
    return DTYPE_NAMES.get(number, f"number {number}")


def supported_dtype(name: str) -> np.dtype[Any]:
    if name not in DTYPES:
        raise Unsupported(f"the dtype {name}")
    return DTYPES[name]


def decode_type(message: Any, budget: Budget) -> Type:
    budget.spend()
    match kind := message.WhichOneof("kind"):
        case "tensor":
            if message.tensor.unknown_rank:
                raise Unsupported("a tensor of unknown rank")
            return _tensor_type(message.tensor.dtype, [None if size == -1 else size for size in message.tensor.sizes])
        case "struct":
            return StructType(
                [(each.name or None, decode_type(each.value, budget)) for each in message.struct.elements]
            )
        case "sequence":
            return SequenceType(decode_type(message.sequence.element, budget))
        case "function":
            return FunctionType(decode_parameter(message, budget), decode_type(message.function.result, budget))
        case "federated":
            placed = message.federated
            if placed.placement.value.name not in _PLACEMENTS:
                raise Damaged(f"there is no placement {placed.placement.value.name!r}")
            placement = _PLACEMENTS[placed.placement.value.name]
            return FederatedType(decode_type(placed.member, budget), placement, placed.all_equal)
        case None:
            raise Damaged("a type is missing")
    raise Unsupported(f"a value of {kind} type")


def decode_parameter(message: Any, budget: Budget) -> Type | None:
    """The parameter of a function's type."""
    parameter = message.function.parameter
    return decode_type(parameter, budget) if parameter.WhichOneof("kind") else None


def decode_array(message: Any, budget: Budget) -> Term:
    """A constant of TFF's."""
    type_ = _tensor_type(message.dtype, list(message.shape.sizes))
    if message.HasField("content"):
        values = _from_bytes(message.content, type_)
    else:
        values = _from_list(getattr(message, type_.dtype.name).values, type_, budget)
    return Literal(values.reshape(list(message.shape.sizes)))


def decode_tensor(message: Any, budget: Budget) -> Term:
    """A constant of TensorFlow's. Its last listed value fills whatever the list leaves out."""
    shape = tuple(each.size for each in message.shape.dimensions)
    type_, count = _tensor_type(message.dtype, shape), math.prod(shape)
    if message.content:
        return Literal(_from_bytes(message.content, type_).reshape(shape))
    narrow = type_.dtype.kind in "iu" and type_.dtype.itemsize < 4
    values = _from_list(getattr(message, "int32" if narrow else type_.dtype.name), type_, budget)
    last = values[-1:] if values.size else np.zeros(1, type_.dtype)
    if values.size > count:
        raise Damaged(f"a constant of type {type_} lists {values.size} values")
    if values.size <= 1 and count > _WRITTEN_OUT:
        return Operation("broadcast_to", Literal(last.reshape(())), shape=shape)
    budget.allocate((count - values.size) * last.itemsize)
    return Literal(np.concatenate([values, last.repeat(count - values.size)]).reshape(shape))


def _tensor_type(dtype: int, shape: Sequence[int | None]) -> TensorType:
    type_ = TensorType(supported_dtype(dtype_name(dtype)), shape)
    check_elements(type_.shape)
    return type_


def _from_bytes(content: bytes, type_: TensorType) -> Array:
    if type_.dtype.kind == "U" or len(content) != math.prod(size or 0 for size in type_.shape) * type_.dtype.itemsize:
        raise Damaged(f"a constant of type {type_} has {len(content)} bytes")
    stored = np.dtype(np.uint8) if type_.dtype.kind == "b" else type_.dtype.newbyteorder("<")
    return np.frombuffer(content, stored).astype(type_.dtype)


def _from_list(values: Sequence[Any], type_: TensorType, budget: Budget) -> Array:
    if type_.dtype.kind == "U":
        # NumPy makes every string as wide as the widest.
        budget.allocate(len(values) * (4 * max(map(len, values), default=0) + 64))
        return np.array([_text(value) for value in values], str)
    budget.allocate(len(values) * type_.dtype.itemsize)
    if type_.dtype == np.float16:
        return np.fromiter(values, np.uint16).view(np.float16)
    return np.fromiter(values, type_.dtype)


def _text(value: bytes) -> str:
    text = value.decode(errors="replace")
    if text.encode() != value or text.endswith("\0"):
        raise Unsupported("a string of bytes that are not text")
    return text
