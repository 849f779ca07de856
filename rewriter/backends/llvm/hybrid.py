"""Divides a routine: machine code runs what it covers, and NumPy then runs the rest."""

from collections.abc import Collection, Sequence

from rewriter.backends.batches import Batch
from rewriter.backends.llvm.ir import Uncovered
from rewriter.backends.llvm.kernel import Kernel
from rewriter.backends.numpy.machine import assemble_code
from rewriter.graph.costs import estimate
from rewriter.graph.nodes import Node, Value
from rewriter.graph.routines import Routine, Step, reads

MAX_STEPS = 2000
MAX_BODIES = 64
MAX_UNCOVERED = 16


class Hybrid:
    """Stands in for a routine's NumPy code. It may give a `Total` for a result that is only `summed`."""

    def __init__(self, routine: Routine, summed: Sequence[bool], front: Routine, rest: Routine) -> None:
        self._routine, self._front, self._rest = routine, front, rest
        whole = {*rest.parameters, *(value for value, only in zip(routine.results, summed) if not only)}
        self._kernel = Kernel(front, [value not in whole for value in front.results])
        self._code = assemble_code(rest)[rest]

    @classmethod
    def of(cls, routine: Routine, summed: Sequence[bool]) -> "Hybrid | None":
        """None if the routine is too large, or if machine code would do little of its work."""
        nested = routine.nested()
        if len(nested) > MAX_BODIES or sum(len(each.steps) for each in nested) > MAX_STEPS:
            return None
        uncovered: list[Node | None] = []
        while len(uncovered) <= MAX_UNCOVERED:
            front, rest = _divide(routine, uncovered)
            if not front.steps or 2 * estimate(front, 32).work < estimate(rest, 32).work:
                break
            try:
                return cls(routine, summed, front, rest)
            except Uncovered as error:
                uncovered.append(error.node)
        return None

    def run(self, count: int, inputs: Sequence[Batch]) -> list[Batch] | None:
        """The results, or None if the whole block must go to NumPy."""
        known = dict(zip([*self._routine.parameters, *self._routine.captures], inputs))
        results = self._kernel.run(count, [known[value] for value in self._front.parameters])
        if results is None:
            return None
        known.update(zip(self._front.results, results))
        known.update(zip(self._rest.results, self._code.run(count, [known[x] for x in self._rest.parameters])))
        return [known.get(value, value.constant) for value in self._routine.results]


def _divide(routine: Routine, uncovered: Collection[Node | None]) -> tuple[Routine, Routine]:
    """The front needs nothing that is uncovered, and hands over only tensors of known shape."""
    late: set[Value] = set()
    for step in routine.steps:
        if step.node in uncovered or not late.isdisjoint(reads(step)):
            late.update(step.node.outputs)
    made = [value for step in routine.steps for value in step.node.outputs]
    handed = {value for value in made if value.is_static and value not in late}
    rest = _part(routine.steps, [x for x in routine.results if x.node and x not in handed], handed)
    return _part(routine.steps, [x for x in (*routine.results, *rest.parameters) if x in handed], set()), rest


def _part(steps: Sequence[Step], results: Sequence[Value], given: set[Value]) -> Routine:
    """The steps that lead to the results from what is given, and from the routine's inputs."""
    needed, chosen = dict.fromkeys(results), []
    for step in reversed(steps):
        if any(value in needed and value not in given for value in step.node.outputs):
            chosen.append(step)
            needed.update(dict.fromkeys(reads(step)))
    own = {value for step in chosen for value in step.node.outputs}
    parameters = [value for value in needed if value not in own and value.constant is None]
    return Routine(parameters, list(dict.fromkeys(results)), chosen[::-1])
