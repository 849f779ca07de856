"""The e-graph's tables at one moment, and a way to point at its classes in an answer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from rewriter.language.traversal import postorder

# egglog's handle on a class, or on an integer or a string.
EClass: TypeAlias = Any


class Sorted(NamedTuple):
    sort: str
    eclass: EClass


class Snapshot:
    def __init__(self, tables: Mapping[str, Any], readers: Mapping[str, Callable[[EClass], Any]]) -> None:
        self.tables, self.readers = tables, readers

    def rows(self, table: str) -> list[tuple[list[EClass], EClass]]:
        """The inputs and the output of each row that no rule has subsumed."""
        return [(row.inputs, row.output) for row in self.tables[table].rows if not row.subsumed]

    def read(self, table: str) -> list[tuple[Any, ...]]:
        """The rows as flat tuples, with integers and strings as Python's."""
        readers = [self.readers.get(sort, lambda eclass: eclass) for sort in self.tables[table].input_sorts]
        return [(*(read(x) for read, x in zip(readers, inputs)), output) for inputs, output in self.rows(table)]

    def mapping(self, table: str) -> dict[Any, EClass]:
        """A constructor of one column, as a dict."""
        return {row[0]: row[1] for row in self.read(table)}

    def spell(self, classes: Sequence[Sorted], first_name: int) -> tuple[dict[Sorted, str], list[str]]:
        """An expression for each class, and the actions that define the names in them, numbered from `first_name`.

        A command cannot hold a class, so it retraces how the class was made.
        """
        origins: dict[Sorted, tuple[str, list[Sorted]]] = {}

        def parents(each: Sorted) -> list[Sorted]:
            origins[each] = self._origin(each)
            return [parent for parent in origins[each][1] if parent.sort not in self.readers]

        order = postorder(classes, parents)
        uses = Counter(parent for each in order for parent in origins[each][1])
        texts: dict[Sorted, str] = {}
        actions: list[str] = []
        for each in order:
            table, inputs = origins[each]
            text = f"({' '.join([table, *(texts.get(x) or self._literal(x) for x in inputs)])})"
            if len(text) > (40 if uses[each] > 1 else 400):
                name = f"({each.sort}Named {first_name + len(actions)})"
                actions.append(f"(union {name} {text})")
                text = name
            texts[each] = text
        return texts, actions

    def _literal(self, value: Sorted) -> str:
        read = self.readers[value.sort](value.eclass)
        return f'"{read}"' if value.sort == "String" else str(read)

    def _origin(self, made: Sorted) -> tuple[str, list[Sorted]]:
        """A class keeps the number of its oldest node, and that node's operands are older still."""
        for (table, sorts), row in self._makers[made.eclass]:
            inputs = list(map(Sorted, sorts, row.inputs))
            if all(x.sort in self.readers or x.eclass < made.eclass for x in inputs):
                return table, inputs
        raise AssertionError("egglog no longer numbers a class by its oldest node")

    @cached_property
    def _makers(self) -> dict[EClass, list[Any]]:
        makers = defaultdict(list)
        for name, table in self.tables.items():
            if table.output_sort in ("Value", "Type", "Frame", "Axes"):
                header = name, table.input_sorts
                for row in table.rows:
                    makers[row.output].append((header, row))
        return makers
