"""Runs an exported graph on traced values."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from rewriter.importers.torch.exporting import ROOT, described
from rewriter.tracing import random
from rewriter.tracing.numpy_api.shapes import broadcast_to, positions, ravel, reshape
from rewriter.tracing.tensors import DType, Tensor, cast, operation

_Function = TypeVar("_Function", bound=Callable[..., Any])

# By an operator's name, with or without its overload. Each takes the `Step`, then all the schema's arguments.
TRANSLATIONS: dict[str, Callable[..., Any]] = {}


class Unsupported(Exception):
    """What about a use of an operator is not covered."""


def translates(names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        TRANSLATIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def to_dtype(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if not name.startswith(("bool", "int", "uint", "float16", "float32", "float64")):
        raise Unsupported(f"the dtype {name}")
    return np.dtype(name)


class Step:
    """One node, with what PyTorch worked out about its result."""

    def __init__(self, replay: "Replay", node: Node) -> None:
        self.replay, self.node, self.name = replay, node, _name(node).removesuffix("_")
        self.example: Any = node.meta.get("val")

    @property
    def dtype(self) -> DType:
        return to_dtype(torch.utils._pytree.tree_leaves(self.example)[0].dtype)

    @property
    def dims(self) -> tuple[int | None, ...]:
        return _dims(self.example)

    def common_dtype(self) -> DType:
        """What PyTorch promotes the first two arguments to."""
        operands: list[Any] = [x.meta["val"] if isinstance(x, Node) else x for x in self.node.args[:2]]
        return to_dtype(torch.result_type(*(0 if isinstance(x, torch.SymInt) else x for x in operands)))

    def key(self) -> Any:
        if self.replay.key is None:
            raise TypeError("in training it draws random numbers, so pass the model `key=`, or import module.eval()")
        self.replay.key, own = random.split(self.replay.key)
        return own

    def update(self, argument: int, value: Tensor) -> None:
        """Changes an argument in place."""
        target = self.node.args[argument]
        assert isinstance(target, Node)
        self.replay.write(target, value)


class Replay:
    """PyTorch updates tensors in place, and through views. So a view is taken afresh once its base has changed."""

    def __init__(self, key: Any) -> None:
        self.key = key
        self._values: dict[Node, Any] = {}
        self._parents: dict[Node, Node] = {}
        self._bases: dict[Node, Node] = {}
        # The value of its base that each view was taken from.
        self._taken_from: dict[Node, Any] = {}

    def run(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        given = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                self._values[node] = next(given)
            elif node.op == "get_attr":
                self._values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "output":
                return torch.fx.node.map_arg(node.args[0], self.read)
            else:
                try:
                    self._call(node)
                except Unsupported as error:
                    detail = f" with {error}" if error.args else ""
                    raise TypeError(f"rw.from_torch does not cover {node.target}{detail}, in {_place(node)}") from None
                except TypeError as error:
                    raise TypeError(f"{node.target} in {_place(node)}: {error}") from None

    def read(self, node: Node) -> Any:
        if node in self._bases and self._taken_from[node] is not self._values[self._bases[node]]:
            self._note_view(node, self._viewed(node, self.read(self._parents[node])))
        return self._values[node]

    def write(self, node: Node, value: Tensor) -> None:
        base, chain = self._bases.get(node, node), [node]
        while chain[-1] is not base:
            chain.append(self._parents[chain[-1]])
        if all(map(_is_in_place, chain[:-1])):
            self._values[base] = value
            return
        whole = self._values[base]
        places = reshape(positions(whole.size), whole.shape)
        for view in reversed(chain[:-1]):
            places = self._viewed(view, places, typed=False)
        self._values[base] = _typed(
            reshape(operation("scatter_set", ravel(whole), places, value, axis=0), whole.shape), base.meta["val"]
        )

    def _call(self, node: Node) -> None:
        value, source = self._translated(node, self.read), node.args[0] if node.args else None
        if isinstance(source, Node) and _is_in_place(node):
            self.write(source, value)
        if isinstance(source, Node) and (_is_in_place(node) or _storage(node) & _storage(source)):
            self._parents[node], self._bases[node] = source, self._bases.get(source, source)
            self._note_view(node, value)
        else:
            self._values[node] = value

    def _note_view(self, node: Node, value: Any) -> None:
        self._values[node], self._taken_from[node] = value, self._values[self._bases[node]]

    def _viewed(self, node: Node, parent: Any, typed: bool = True) -> Any:
        if _is_in_place(node) or _name(node) in ("to", "type_as"):
            return parent
        return self._translated(node, lambda x: parent if x is self._parents[node] else self.read(x), typed)

    def _translated(self, node: Node, read: Callable[[Node], Any], typed: bool = True) -> Any:
        step, target = Step(self, node), node.target
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), read)
        if getattr(target, "__module__", None) == "_operator" and callable(target):
            return target(*args)
        overload = f"{step.name}.{getattr(target, '_overloadname', '')}"
        if (translation := TRANSLATIONS.get(overload) or TRANSLATIONS.get(step.name)) is None:
            raise Unsupported
        if schema := getattr(target, "_schema", None):
            if any(x.is_out for x in schema.arguments):
                raise Unsupported("`out=`")
            args = (*args, *(kwargs.get(x.name, x.default_value) for x in schema.arguments[len(args) :]))
        result = translation(step, *args)
        return _typed(result, step.example) if typed else result


def _name(node: Node) -> str:
    name = str(getattr(node.target, "__name__", node.target)).split(".")[0]
    is_operator = name.startswith("__") and name.endswith("__")
    return name.strip("_").removeprefix("i") if is_operator else name


def _is_in_place(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return bool(schema and schema.arguments and (alias := schema.arguments[0].alias_info) and alias.is_write)


def _storage(node: Node) -> set[StorageWeakRef]:
    """The memory of a tensor, or that of a list of tensors if they all share it."""
    leaves = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    found = {StorageWeakRef(x.untyped_storage()) for x in leaves if torch.is_tensor(x)}  # type: ignore[no-untyped-call]
    return found if len(found) == 1 and (len(leaves) == 1 or node.target is not operator.getitem) else set()


def _dims(example: Any) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in example.shape)


def _typed(result: Any, example: Any) -> Any:
    """With PyTorch's dtype, and every size that it knows."""
    if isinstance(example, tuple | list):
        return [_typed(*pair) for pair in zip(result, example, strict=True)]
    if result is None or not torch.is_tensor(example):
        return result
    result = cast(result, to_dtype(example.dtype))
    if result.ndim != example.ndim:
        raise Unsupported("these ranks")
    shape = tuple(own if size is None else size for own, size in zip(result.dims, _dims(example)))
    return result if shape == result.dims else operation("ensure_shape", result, shape=shape)


def _place(node: Node) -> str:
    path, class_name = [("", "given"), *node.meta.get("nn_module_stack", {}).values()][-1]
    return described(path.removeprefix(ROOT).removeprefix("."), str(class_name).rsplit(".", 1)[-1])


def filled(value: Any, shape: Sequence[Any], dtype: Any) -> Tensor:
    return broadcast_to(cast(value, dtype), shape)
