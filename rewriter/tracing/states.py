"""The type of the state of a fold or a loop, found by retracing its steps until the type settles."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rewriter.language.program import Program
from rewriter.language.types import FunctionType, StructType, TensorType, Type, join, leaves
from rewriter.tracing.functions import as_function, conform, sealed, trace
from rewriter.tracing.mismatches import check_callable, field_path, fields_for, mismatch
from rewriter.tracing.tensors import default_dtype, held_dtype, is_large, is_weak, kind_order
from rewriter.tracing.values import Typed, Value, parameter_for, to_python, to_typed

_Traced = TypeVar("_Traced")


class Declared(NamedTuple):
    """The type of a state, and the name of the step that says so."""

    type: Type
    step: str


class State:
    """A state that starts as `start`. A Python scalar takes the dtype that it meets, and a dimension that changes
    becomes unknown. Each change widens the type, so there are only so many.

    A scalar that meets no dtype stays weak. It keeps Python's precision, unless the state is `sent` between machines:
    then it is 32 bits wide, as in TFF.
    """

    def __init__(
        self, name: str, start: Any, declared: Declared | None = None, *, sent: bool = False, of: str = ""
    ) -> None:
        self._owner = of
        self._name, self._start, self._sent = name, start, sent
        self._origin = f"in `{name}`" if declared is None else f"`{declared.step}` takes it"
        if declared is None:
            self.type, self.weak = parameter_for(start)
            self.type = to_typed(start).type if sent else self.type
        else:
            self.type, self.weak = declared.type, [False] * len(leaves(declared.type))
        if not self.type.is_local_data:
            raise mismatch(name, "data with no placement", start)
        self._began_weak = list(self.weak)

    def settle(self, trace_steps: Callable[[], _Traced]) -> _Traced:
        while True:
            before = self.type, list(self.weak)
            traced = trace_steps()
            if (self.type, self.weak) == before:
                return traced

    def start(self) -> Typed:
        return Typed(conform(self._name, self._start, self.type), self.type)

    def widened_by(self, name: str, value: Any) -> Typed:
        """Makes room for `value` as the next state, and gives it as one."""
        self.type = self._widen(name, self.type, value, iter(range(len(self.weak))))
        return Typed(conform(name, value, self.type), self.type)

    def step(self, name: str, function: Any, other: Type | None = None) -> Typed:
        """A function from the state and an `other`, or else from two states, to the next state."""
        check_callable(name, function)
        pair, weak = StructType([self.type, other or self.type], tuple), self.weak * (1 if other else 2)
        if isinstance(function, Program | Value):
            given = as_function(name, function, pair, weak=weak)
            if self.type.is_assignable_from(given.type.parts[-1]):
                return given
        result = f"{name}'s result"
        finish = partial(self.widened_by, result)
        return sealed(trace(function, pair, by_field=True, weak=weak, finish=finish, role=name))

    def to_python(self, typed: Typed) -> Any:
        return to_python(typed, self.weak)

    def _widen(self, name: str, held: Type, value: Any, positions: Iterator[int]) -> Type:
        if isinstance(held, StructType):
            fields = enumerate(fields_for(name, value, held))
            return held.with_parts([self._widen(field_path(name, held, i), held[i], x, positions) for i, x in fields])
        position = next(positions)
        if is_weak(value):
            if not (self.weak[position] and isinstance(held, TensorType)) or kind_order(value) < kind_order(held):
                return held
            self.weak[position] = not is_large(value)
            dtype = default_dtype(value) if self._sent else held_dtype(value)
            return TensorType(dtype if kind_order(value) > kind_order(held) else np.promote_types(dtype, held.dtype))
        given = to_typed(value).type
        if self._began_weak[position] and isinstance(given, TensorType) and isinstance(held, TensorType):
            if given.shape:
                raise TypeError(
                    f"`{name}` must be a scalar as in `{self._name}`, but is {given}; start from an array of that shape"
                )
            fits = (
                kind_order(held) <= kind_order(given) if self.weak[position] else np.can_cast(held.dtype, given.dtype)
            )
            if fits:
                self.weak[position] = False
                return given
        if (both := join(held, given)) is None:
            error = mismatch(name, f"{held} as {self._origin}", value)
            if isinstance(held, TensorType) and isinstance(given, TensorType) and held.dtype != given.dtype:
                why = f"the state of {self._owner} keeps its dtype, so " if self._owner else ""
                raise TypeError(f"{error}; {why}convert it with .astype(np.{held.dtype.type.__name__})")
            raise error
        return both


def declared_state(*steps: Any, names: tuple[str, ...] = ("accumulate", "merge")) -> Declared | None:
    """The state of the first step that has a type already: the first of the pair that it takes."""
    for name, step in zip(names, steps, strict=True):
        if isinstance(step, Program | Value) and isinstance(step.type_signature, FunctionType):
            pair = step.type_signature.parameter
            if isinstance(pair, StructType) and len(pair) == 2:
                return Declared(pair[0], name)
    return None
