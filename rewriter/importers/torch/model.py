"""A PyTorch module as a function of its weights."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from rewriter.importers.torch import operations  # noqa: F401
from rewriter.importers.torch.exporting import ROOT, Skeleton, export, in_modes
from rewriter.importers.torch.replaying import Replay, Unsupported, to_dtype
from rewriter.language.terms import Literal
from rewriter.ops import Array, Shape
from rewriter.tracing import random
from rewriter.tracing.frames import open_frame
from rewriter.tracing.tensors import Tensor, as_tensor, cast, operation

_RUNNING = ("running_mean", "running_var")
_FORMULAS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": lambda *sizes: functools.reduce(np.minimum, sizes),
    "Max": lambda *sizes: functools.reduce(np.maximum, sizes),
    "And": lambda *tests: functools.reduce(operator.and_, tests),
    "Or": lambda *tests: functools.reduce(operator.or_, tests),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}


class _Call(NamedTuple):
    """All that a trace of the module depends on."""

    skeleton: Skeleton
    tensors: tuple[tuple[str, Shape], ...]


def _to_array(name: str, tensor: torch.Tensor) -> Array:
    try:
        to_dtype(tensor.dtype)
    except Unsupported as error:
        raise TypeError(f"rw.from_torch does not cover {error}, which `{name}` has; call module.float()") from None
    return tensor.detach().cpu().numpy()


def split_tensors(value: Any) -> tuple[list[Any], Skeleton]:
    """The tensors and arrays in some containers, with PyTorch's as NumPy's, and what is left."""
    leaves, structure = pytree.tree_flatten(value)
    leaves = [_to_array("an input", leaf) if torch.is_tensor(leaf) else leaf for leaf in leaves]
    marks = tuple(... if isinstance(leaf, Tensor | np.ndarray | np.generic) else leaf for leaf in leaves)
    return [leaf for leaf, mark in zip(leaves, marks) if mark is ...], Skeleton(structure, marks)


class Imported:
    """The module as it was when it was imported. It is traced again for each new shape of its inputs."""

    def __init__(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"rw.from_torch takes a torch.nn.Module, not {type(module).__name__}")
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise TypeError("the module has lazy parameters; call it once before rw.from_torch")
        self.module, self._modes = module, {each: each.training for each in module.modules()}
        own = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        first_names = {id(tensor): name for name, tensor in own.items()}
        every = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
        self._names = {f"{ROOT}.{name}": first_names[id(tensor)] for name, tensor in every}
        self._device = next((tensor.device for tensor in own.values()), torch.device("cpu"))
        trained = [name for name, tensor in module.named_parameters() if tensor.requires_grad]
        self.weights = {name: _to_array(name, own[name]).copy() for name in trained}
        self._fixed = {name: Literal(_to_array(name, x)) for name, x in own.items() if name not in self.weights}
        self._programs: dict[_Call, ExportedProgram] = {}
        self._examples: list[Tensor] = []
        self._structure = pytree.tree_structure((tuple(args), dict(sorted(kwargs.items()))))
        # One trace now finds what is not covered, and which buffers change.
        with open_frame(None, is_local=True):
            blanks: Any = {name: np.broadcast_to(cast(0, w.dtype), w.shape) for name, w in self.weights.items()}
            self._examples, _ = self._inputs(args, kwargs)
            _, after = self._replay(blanks, args, kwargs, as_tensor(random.key(0)))
            changed = {name for name, value in after.items() if value.term is not self._fixed.get(name, value.term)}
        counters = [
            f"{name.removesuffix(_RUNNING[0])}num_batches_tracked" for name in own if name.endswith(_RUNNING[0])
        ]
        self.statistics = {
            name: self._fixed[name].value.copy()
            for name, _ in module.named_buffers()
            if name in changed or name.endswith(_RUNNING) or name in counters
        }

    def call(self, weights: Any, statistics: Any, args: Any, kwargs: Any, key: Any) -> tuple[Any, dict[str, Tensor]]:
        given = _matched("weights", weights, self.weights)
        given |= {} if statistics is None else _matched("statistics", statistics, self.statistics)
        output, after = self._replay(given, args, kwargs, None if key is None else as_tensor(key))
        return output, {name: after[name] for name in self.statistics}

    def write(self, weights: Any, statistics: Any) -> None:
        with open_frame(None, is_local=True):
            checked = _matched("weights", weights, self.weights)
            checked |= {} if statistics is None else _matched("statistics", statistics, self.statistics)
        own = {**dict(self.module.named_parameters()), **dict(self.module.named_buffers())}
        with torch.no_grad():
            for name in checked:
                own[name].copy_(torch.tensor(np.asarray((weights if name in self.weights else statistics)[name])))

    def _inputs(self, args: Any, kwargs: Any) -> tuple[list[Tensor], _Call]:
        given, skeleton = split_tensors((tuple(args), dict(sorted(kwargs.items()))))
        tensors = list(map(as_tensor, given))
        if skeleton.structure == self._structure and len(tensors) == len(self._examples):
            tensors = [
                cast(x, example.dtype) if np.can_cast(x.dtype, example.dtype, "same_kind") else x
                for x, example in zip(tensors, self._examples)
            ]
        return tensors, _Call(skeleton, tuple((x.dtype.name, x.dims) for x in tensors))

    def _program(self, call: _Call) -> ExportedProgram:
        if call not in self._programs:
            examples = []
            for i, (dtype, dims) in enumerate(call.tensors):
                known = self._examples[i].dims if i < len(self._examples) else ()
                # PyTorch takes a size of 0 or 1 to be fixed.
                sizes = [max(2, *known[axis : axis + 1], 2) if n is None else n for axis, n in enumerate(dims)]  # type: ignore[type-var]
                examples.append(torch.empty(sizes, dtype=getattr(torch, dtype), device=self._device))  # type: ignore[arg-type]
            unknown = [[axis for axis, size in enumerate(dims) if size is None] for _, dims in call.tensors]
            with in_modes(self._modes):
                self._programs[call] = export(self.module, call.skeleton, examples, unknown)
        return self._programs[call]

    def _replay(self, given: Mapping[str, Any], args: Any, kwargs: Any, key: Any) -> tuple[Any, dict[str, Tensor]]:
        """The output, and each parameter and buffer as the module leaves it."""
        tensors, call = self._inputs(args, kwargs)
        program, replay = self._program(call), Replay(key)
        nodes = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs))
        examples = [node.meta["val"] for node, spec in nodes.items() if spec.kind is InputKind.USER_INPUT]
        own = {name: Tensor(literal) for name, literal in self._fixed.items()} | dict(given)
        remaining, inputs = iter(_as_assumed(tensors, examples)), []
        for spec in nodes.values():
            if spec.kind is InputKind.USER_INPUT:
                inputs.append(next(remaining))
            elif spec.target in self._names:
                inputs.append(own[self._names[spec.target]])
            else:
                inputs.append(as_tensor(_to_array(str(spec.target), program.constants[str(spec.target)])))
        results = [x.copy() if isinstance(x, Tensor) else x for x in replay.run(program.graph_module, inputs)]
        for (node, spec), before in zip(nodes.items(), inputs):
            if spec.target in self._names and (after := replay.read(node)) is not before:
                own[self._names[spec.target]] = after
        return program.call_spec.out_spec.unflatten(results), own


def _matched(what: str, given: Any, wanted: Mapping[str, Array]) -> dict[str, Tensor]:
    if not hasattr(given, "keys") and (wanted or given != ()):
        raise TypeError(f"`{what}` must be a dict like model.{what}, but is {given!r:.80}")
    names = set(given.keys()) if wanted else set()
    for name in sorted(names.symmetric_difference(wanted)):
        raise TypeError(f"`{what}` {'lacks' if name in wanted else 'has the unknown entry'} {name!r}")
    matched = {name: as_tensor(given[name]) for name in wanted}
    for name, x in matched.items():
        if x.dims != wanted[name].shape or x.dtype.kind not in (wanted[name].dtype.kind, "f"):
            like = f"{wanted[name].dtype.name}{list(wanted[name].shape)}"
            raise TypeError(f"`{what}[{name!r}]` must be {like}, but is {x.type_signature}")
    return {name: cast(x, wanted[name].dtype) for name, x in matched.items()}


def _as_assumed(tensors: list[Tensor], examples: Sequence[Any]) -> list[Tensor]:
    """The inputs, with checks of what PyTorch took for granted about their unknown sizes.

    It also takes each to be at least 2, but only so as to know that it does not broadcast.
    """
    sizes, guards, checked = {}, [], []
    for x, example in zip(tensors, examples, strict=True):
        shape = tuple(size if isinstance(size, int) else None for size in example.shape)
        checked.append(x if shape == x.dims else operation("ensure_shape", x, shape=shape))
        for axis, size in enumerate(example.shape):
            if isinstance(size, torch.SymInt):
                sizes[size.node._expr], guards = x.shape[axis], size.node.shape_env.guards

    def value(formula: Any) -> Any:
        if formula.is_Integer or formula in sizes:
            return sizes.get(formula) if formula in sizes else int(formula)
        if type(formula).__name__ not in _FORMULAS:
            raise TypeError(f"PyTorch's trace holds only where {formula}; state the inputs' shapes in their type")
        return _FORMULAS[type(formula).__name__](*map(value, formula.args))

    for guard in (each.expr for each in guards if each.expr.free_symbols):
        if not (type(guard).__name__ == "Unequality" and 1 in guard.args):
            message = f"the module's Python code takes another way at this size: it was traced where {guard}"
            checked[0] = operation("check", checked[0], as_tensor(value(guard)), message=message)
    return checked
