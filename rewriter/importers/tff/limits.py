"""What a TFF file may ask of the reader, and the ways in which one is refused."""

import math
from collections.abc import Iterable

from rewriter.language.limits import LimitError

MAX_BYTES = 64 * 2**20
MAX_NODES = 300_000
MAX_CALL_DEPTH = 48
MAX_ELEMENTS = 2**31


class Damaged(ValueError):
    """A file that TFF could not have written."""


class Unsupported(ValueError):
    """Things in a sound file whose meaning we cannot keep. Each argument names one."""


class Budget:
    """What is left for one file: nodes to translate, and bytes of constants to unpack."""

    def __init__(self) -> None:
        self._nodes, self._bytes = MAX_NODES, 2 * MAX_BYTES

    def foresee(self, nodes: int) -> None:
        if nodes > self._nodes:
            raise LimitError(f"it has more than {MAX_NODES:,} nodes, counting a function's each time it is inlined")

    def spend(self, nodes: int = 1) -> None:
        self.foresee(nodes)
        self._nodes -= max(nodes, 0)

    def allocate(self, size: int) -> None:
        self._bytes -= size
        if self._bytes < 0:
            raise LimitError(f"its constants unpack to more than {2 * MAX_BYTES >> 20} MiB")


def check_elements(shape: Iterable[int | None]) -> None:
    if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise LimitError(f"a tensor has more than {MAX_ELEMENTS:,} elements")
