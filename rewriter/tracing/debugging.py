"""What `rewriter.debug` offers."""

import builtins
from pathlib import Path
from typing import Any

import numpy as np

from rewriter.language.types import FederatedType, SequenceType
from rewriter.tracing.frames import is_tracing
from rewriter.tracing.intrinsics import federated_map, sequence_map
from rewriter.tracing.locations import callers_line
from rewriter.tracing.mismatches import mismatch
from rewriter.tracing.tensors import Tensor, as_tensor, is_weak, operation
from rewriter.tracing.values import Value, open_container


def print(value: Any, label: str | None = None) -> Any:
    """Gives back `value`, a tensor or a struct, and shows each tensor of it on standard output when that is computed.

    Use the result: a program is pure, so what nothing uses never runs. The label is by default the file and line.
    """
    if not isinstance(label, str | None):
        raise mismatch("label", "a string, after the value", label)
    line = callers_line()
    return _shown(value, label or (f"{Path(line.file).name}:{line.number}" if line else "value"))


def _shown(value: Any, label: str) -> Any:
    if opened := open_container(value):
        names = [i if name is None else name for i, name in enumerate(opened.names)]
        return opened.rebuilt(_shown(part, f"{label}[{name!r}]") for name, part in zip(names, opened.values))
    if not is_tracing():
        builtins.print(f"{label}: {np.asarray(value)!s}")
        return value
    if not isinstance(value, Value):
        return Tensor(operation("debug_print", as_tensor(value), label=label).term, is_weak(value))
    if not isinstance(value.type_signature, FederatedType | SequenceType):
        raise mismatch("value", "data, with one placement or none", value)
    each = federated_map if isinstance(value.type_signature, FederatedType) else sequence_map
    return each(lambda member: _shown(member, label), value)
