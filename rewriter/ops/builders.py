"""What a record's derivative and export are written against. Other packages supply the abstract methods."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rewriter.ops.record import OPS, Array, Attribute, Shape, Spec


def _operator(name: str, reflected: bool = False) -> Callable[[Symbol, Any], Symbol]:
    return lambda self, other: self.builder.apply(name, *((other, self) if reflected else (self, other)))


@dataclass(frozen=True, eq=False)
class Symbol:
    """A tensor under construction. `handle` is whatever its builder knows it by."""

    builder: Builder
    handle: Any
    dtype: np.dtype[Any]
    shape: Shape

    __array_ufunc__ = None
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("left_shift"), _operator("right_shift")
    __matmul__ = _operator("matmul")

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
