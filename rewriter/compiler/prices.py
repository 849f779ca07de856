"""What one node costs by itself, estimated from types: the bytes that it sends, and the time that it takes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rewriter.compiler.nodes import Node, Spread, leaves
from rewriter.language.types import TensorType, Type
from rewriter.ops.record import as_view

# Time is counted in bytes of memory traffic, which is what most operations wait for.
_CALL = 64
_PRODUCTS_PER_BYTE = 6
# Work that is not each client's own, nor each turn's of a loop, is done once for about so many.
_SHARED_AMONG = 128
# Stands for an unknown size, and for the length of a sequence.
_TYPICAL = 32


class Price(NamedTuple):
    """For each client. Any saving of bytes outweighs any of time."""

    bytes: int = 0
    time: float = 0.0


FREE = Price()


def price_of(node: Node) -> Price:
    price: Price | None = node.price
    if price is None:
        price = node.price = _price(node)
    return price


def _price(node: Node) -> Price:
    if node.kind == "Cross":
        # What the aggregator reports is sent once, and not by a client.
        sent = sum(map(_bytes, leaves(node.type)))
        return Price(time=(_CALL + sent) / _SHARED_AMONG) if node.data[0] == "report" else Price(bytes=sent)
    if node.outcome is None:
        return Price(time=_CALL) if node.kind == "Primitive" else FREE
    repeats = _is_repeated(node)
    # An operand that many share stays in the cache, and a product with it is one product for them all.
    read = tuple([_is_repeated(field) or not repeats for child in node.children for field in child.fields()])
    price: Price | None = node.outcome.prices.get((repeats, read))
    if price is None:
        price = node.outcome.prices[repeats, read] = Price(time=_time(node, read) / (1 if repeats else _SHARED_AMONG))
    return price


def total(live: Sequence[Node], cost: Callable[[Node], float]) -> float:
    """Of a whole program, with the work in each loop counted for each of its turns."""
    callers = {x.eclass: node for node in live if node.kind == "Primitive" for x in node.children[0].fields()}

    def in_all(node: Node) -> float:
        around = [callers[binder] for binder in node.binders if binder in callers]
        is_shared = len(around) == len(node.binders) > 0 and all(x.spread is not Spread.EACH_CLIENT for x in around)
        return cost(node) * math.prod(map(_turns, around)) / (_SHARED_AMONG if is_shared else 1)

    return sum(map(in_all, live))


def time_of(node: Node) -> float:
    return price_of(node).time


def arithmetic_of(node: Node) -> float:
    if node.outcome is None:
        return 0
    op, attributes, operands, result, *_ = node.outcome
    arithmetic = op.arithmetic(_sizes(result), *map(_sizes, operands), **attributes)
    return arithmetic / (1 if _is_repeated(node) else _SHARED_AMONG)


def _turns(primitive: Node) -> int:
    if primitive.data[0] == "scan":
        return _sizes(leaves(primitive.children[0].type)[0])[0]
    return 1 if primitive.data[0] == "cond" else _TYPICAL


def _is_repeated(node: Node) -> bool:
    return node.spread is Spread.EACH_CLIENT or bool(node.binders)


def _time(node: Node, read: tuple[bool, ...]) -> float:
    assert node.outcome is not None
    op, attributes, operands, result, *_ = node.outcome
    if op.cost is as_view:
        return _CALL
    arithmetic = op.arithmetic(_sizes(result), *map(_sizes, operands), **attributes)
    traffic = _bytes(result) + sum(_bytes(operand) for operand, is_read in zip(operands, read) if is_read)
    return _CALL + traffic + arithmetic / (_PRODUCTS_PER_BYTE if op.uses_blas else 1)


def _sizes(type_: TensorType) -> tuple[int, ...]:
    return tuple([_TYPICAL if size is None else size for size in type_.shape])


def _bytes(type_: Type) -> int:
    if isinstance(type_, TensorType):
        return math.prod(_sizes(type_)) * (type_.dtype.itemsize or _TYPICAL)
    return _TYPICAL * sum(map(_bytes, type_.parts))
