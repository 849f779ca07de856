"""What a record's derivative and export are written against. Other packages supply the abstract methods."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rewriter.ops.record import OPS, Array, Attribute, Shape, Spec

_Symbol = TypeVar("_Symbol", bound="Symbol")


def operator_for(name: str, reflected: bool = False) -> Callable[[_Symbol, Any], _Symbol]:
    def method(self: _Symbol, other: Any) -> Any:
        return self.builder.apply(name, *((other, self) if reflected else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Symbol:
    """A tensor under construction. `handle` is whatever its builder knows it by."""

    builder: Builder
    handle: Any
    dtype: np.dtype[Any]
    shape: Shape

    __array_ufunc__ = None
    __add__, __radd__ = operator_for("add"), operator_for("add", True)
    __sub__, __rsub__ = operator_for("subtract"), operator_for("subtract", True)
    __mul__, __rmul__ = operator_for("multiply"), operator_for("multiply", True)
    __truediv__, __rtruediv__ = operator_for("divide"), operator_for("divide", True)
    __floordiv__, __rfloordiv__ = operator_for("floor_divide"), operator_for("floor_divide", True)
    __mod__, __rmod__ = operator_for("remainder"), operator_for("remainder", True)
    __lt__, __le__ = operator_for("less"), operator_for("less_equal")
    __gt__, __ge__ = operator_for("greater"), operator_for("greater_equal")
    __and__, __or__, __xor__ = operator_for("bitwise_and"), operator_for("bitwise_or"), operator_for("bitwise_xor")
    __lshift__, __rshift__ = operator_for("left_shift"), operator_for("right_shift")
    __matmul__ = operator_for("matmul")

    def __neg__(self) -> Symbol:
        return self.builder.negative(self)

    def __invert__(self) -> Symbol:
        return self.builder.invert(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    def astype(self, dtype: Any) -> Symbol:
        return self if self.dtype == dtype else self.builder.cast(self, dtype=np.dtype(dtype).name)


class Builder(abc.ABC):
    """`b.exp(x)` is the operation `exp`. A Python number takes the dtype of the last symbol among the operands."""

    @abc.abstractmethod
    def _operation(self, name: str, operands: list[Symbol], attributes: dict[str, Attribute]) -> Symbol: ...

    @abc.abstractmethod
    def _literal(self, value: Array) -> Symbol: ...

    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        if name not in OPS:
            raise AttributeError(name)
        return functools.partial(self.apply, name)

    def apply(self, name: str, /, *operands: Symbol | float, **attributes: Attribute) -> Symbol:
        dtype = [x.dtype for x in operands if isinstance(x, Symbol)][-1]
        symbols = [x if isinstance(x, Symbol) else self.constant(x, dtype) for x in operands]
        return self._operation(name, symbols, attributes)

    def constant(self, value: Any, dtype: Any = np.int64) -> Symbol:
        return self._literal(np.array(value, dtype))

    def size(self, x: Symbol, axis: int) -> Symbol:
        return self.dimension(x, axis=axis) if x.shape[axis] is None else self.constant(x.shape[axis])

    def positions(self, x: Symbol, axis: int) -> Symbol:
        """0, 1, ... for each place along the axis."""
        size = x.shape[axis]
        return self.arange(self.size(x, axis)) if size is None else self.constant(np.arange(size))

    def along(self, vector: Symbol, axis: int, ndim: int) -> Symbol:
        """The vector, with axes added so that it broadcasts along `axis` of a tensor of that rank."""
        for _ in range(axis + 1, ndim):
            vector = self.expand_dims(vector, axis=1)
        return vector

    def flip(self, x: Symbol, axis: int) -> Symbol:
        return self.slice(x, axis=axis, start=None, stop=None, step=-1)

    def permute(self, x: Symbol, axes: list[int]) -> Symbol:
        return x if axes == sorted(axes) else self.transpose(x, axes=tuple(axes))

    def move_axis(self, x: Symbol, source: int, destination: int) -> Symbol:
        axes = [axis for axis in range(x.ndim) if axis != source]
        return self.permute(x, [*axes[:destination], source, *axes[destination:]])

    def zeros_like(self, x: Symbol) -> Symbol:
        return self.broadcast_as(self.constant(0, x.dtype), x)

    # These three read `like` at run time only if its shape is not known before.

    def broadcast_as(self, x: Symbol, like: Symbol) -> Symbol:
        if None in like.shape:
            return self.broadcast_like(x, like)
        return x if x.shape == like.shape else self.broadcast_to(x, shape=like.shape)

    def reshape_as(self, x: Symbol, like: Symbol) -> Symbol:
        if None in like.shape:
            return self.reshape_like(x, like)
        return x if x.shape == like.shape else self.reshape(x, shape=like.shape)

    def sum_as(self, x: Symbol, like: Symbol) -> Symbol:
        """Undoes the broadcasting of `like` to the shape of `x`."""
        if None in like.shape:
            return self.sum_like(x, like)
        extra = x.ndim - like.ndim
        ones = tuple(axis for axis, size in enumerate(like.shape) if size == 1 and x.shape[extra + axis] != 1)
        if extra:
            x = self.sum(x, axes=tuple(range(extra)), keepdims=False)
        return self.sum(x, axes=ones, keepdims=True) if ones else x


class OnnxBuilder(Builder):
    """Builds an ONNX graph. An operation asked for by name is exported in its turn, so exports can use each other."""

    @abc.abstractmethod
    def node(
        self,
        operator: str,
        *inputs: Symbol,
        dtype: Any = None,
        shape: Shape | None = None,
        output: int = 0,
        **attributes: Any,
    ) -> Symbol:
        """One output of an ONNX operator. By default it has the first input's dtype and the inputs' common shape.

        Where runtimes lack the operator for that dtype, it runs on a wider one.
        """

    @abc.abstractmethod
    def repeat(
        self, count: Symbol, state: list[Symbol], step: Callable[..., tuple[list[Symbol], list[Symbol]]]
    ) -> list[Symbol]:
        """A loop. `step(i, *state)` gives the next state and some outputs; this, the last state and their stacks."""

    def sizes(self, x: Symbol, start: int = 0, stop: int | None = None) -> Symbol:
        """`x.shape[start:stop]` as a vector."""
        part = x.shape[start:stop]
        if None not in part:
            return self.constant(part)
        return self.node("Shape", x, dtype=np.int64, shape=(len(part),), start=start, end=start + len(part))

    def vector(self, *parts: Symbol | int) -> Symbol:
        """Joins int64 scalars and vectors."""
        symbols = [part if isinstance(part, Symbol) else self.constant([part]) for part in parts]
        vectors = [x if x.ndim else self.expand_dims(x, axis=0) for x in symbols]
        return self.concatenate(*vectors, axis=0) if vectors else self.constant(())

    def sizes_with(self, x: Symbol, axis: int, *parts: Symbol | int) -> Symbol:
        """The shape of `x` as a vector, with these parts in place of one axis."""
        return self.vector(self.sizes(x, 0, axis), *parts, self.sizes(x, axis + 1))

    def reshaped(self, x: Symbol, sizes: Symbol) -> Symbol:
        return self.node("Reshape", x, sizes, shape=(None,) * (sizes.shape[0] or 0), allowzero=1)

    def expanded(self, x: Symbol, sizes: Symbol) -> Symbol:
        """`x`, broadcast together with a shape."""
        rank = sizes.shape[0] or 0
        if rank > x.ndim or not {1, None} & set(x.shape):
            return self.node("Expand", x, sizes, shape=(None,) * max(x.ndim, rank))
        # The optimiser of onnxruntime drops an Expand from size 1 to size 0, unless that also adds an axis.
        return self.squeeze(self.expanded(x, self.vector(*[1] * (x.ndim - rank + 1), sizes)), axis=0)

    def flat(self, x: Symbol) -> Symbol:
        return x if x.ndim == 1 else self.reshaped(x, self.vector(self.count(x)))

    def count(self, x: Symbol) -> Symbol:
        return self.node("Size", x, dtype=np.int64, shape=())

    def numbered(self, x: Symbol) -> Symbol:
        """Each element's place in the flattened tensor."""
        return self.reshape_like(self.arange(self.count(x)), x)

    def ordered(self, x: Symbol) -> Symbol:
        """Maps uint64 to int64 and back, keeping the order. No wider dtype could stand in for it."""
        return (x.astype(np.int64) ^ -(2**63)).astype(np.int64 if x.dtype == np.uint64 else np.uint64)


class NotExportable(Exception):
    """What an export raises for operands that ONNX cannot handle."""
