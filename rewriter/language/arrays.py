"""What NumPy would misread in the arrays and tables that users bring."""

from itertools import chain
from typing import Any

import numpy as np

from rewriter.ops import Array

MASKED = "it has masked elements; fill them first"
_NUMPY_RANK = 64


def is_frame(value: Any) -> bool:
    """Whether this is a data frame or an Arrow table. Iterating over one gives its columns or their labels."""
    return hasattr(type(value), "columns") and hasattr(type(value), "shape")


def has_masked(value: Any) -> bool:
    """Whether an array, or any in nested lists, has an element whose mask `np.asarray` would drop."""
    level = [value]
    for _ in range(_NUMPY_RANK):
        kinds = set(map(type, level))
        if any(hasattr(kind, "recordmask") for kind in kinds) and any(map(np.ma.is_masked, level)):
            return True
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        level = list(chain.from_iterable({id(x): x for x in level if isinstance(x, list | tuple)}.values()))
    return False


def unmasked(value: Any) -> Array:
    """`np.asarray`, for a constant."""
    if has_masked(value):
        raise TypeError(f"a masked array cannot be a tensor: {MASKED}")
    return np.asarray(value)
