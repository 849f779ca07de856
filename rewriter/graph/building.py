"""Makes nodes with a `Builder`."""

import numpy as np

from rewriter.graph.nodes import Node, Value
from rewriter.language.terms import Operation, Reference
from rewriter.language.types import TensorType
from rewriter.ops import Array, Attribute
from rewriter.ops.builders import Builder, Symbol


class NodeBuilder(Builder):
    """A symbol's handle is its `Value`."""

    def symbol(self, value: Value) -> Symbol:
        assert isinstance(value.type_, TensorType)
        return Symbol(self, value, *value.type_.spec)

    def _operation(self, name: str, operands: list[Symbol], attributes: dict[str, Attribute]) -> Symbol:
        term = Operation(name, *(Reference("x", x.handle.type_) for x in operands), **attributes)
        return self.symbol(Node("operation", [x.handle for x in operands], [term.type_signature], term).outputs[0])

    def _literal(self, value: Array) -> Symbol:
        return self.symbol(Value(TensorType(value.dtype, value.shape), constant=value[np.newaxis]))
