"""The back end that the others are priced against, and fall back on."""

from collections.abc import Sequence

from rewriter.backends.batches import Batch
from rewriter.backends.interface import Backend, Price
from rewriter.backends.numpy.machine import code_of
from rewriter.graph.routines import Routine


class NumPy(Backend):
    name = "numpy"

    def __init__(self, routine: Routine, summed: Sequence[bool] = ()) -> None:
        super().__init__(routine, summed)
        self._code = code_of(routine)

    def price(self) -> Price:
        return Price(start=0, rate=1)

    def prepare(self) -> None:
        pass

    def run(self, count: int, inputs: Sequence[Batch]) -> list[Batch]:
        return self._code.run(count, inputs)
