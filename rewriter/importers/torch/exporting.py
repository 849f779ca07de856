"""Has `torch.export` trace a module, at the shapes of one call."""

import contextlib
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from rewriter.language.containers import Fields

# The name that the module has within what is exported.
ROOT = "module"
_CELLS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}

pytree.register_pytree_node(Fields, lambda x: (list(x), x._names), Fields)


@torch.library.custom_op("rewriter::recurrent", mutates_args=())
def _recurrent(
    x: torch.Tensor,
    state: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    cell: str,
) -> list[torch.Tensor]:
    raise NotImplementedError("it stands for a recurrent layer in a trace, and never runs")


@_recurrent.register_fake
def _recurrent_shapes(x: torch.Tensor, state: Sequence[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    *_, bidirectional, _, _ = settings
    return [x.new_empty(*x.shape[:2], state[0].shape[2] * (1 + bidirectional)), *map(torch.empty_like, state)]


class _Shortcuts(torch.overrides.TorchFunctionMode):
    """Two things in PyTorch's own layers that a trace is better without."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A transformer looks at whether its mask is the causal one, only as a hint. Any mask may be applied as it is.
        if function is torch.Tensor.__bool__ and _is_within("_detect_is_causal_mask"):
            return False
        # To find a recurrent layer's shapes, PyTorch would go through its every step, which takes seconds.
        if function in _CELLS and not kwargs and isinstance(args[3], bool):
            x, state, *others = args
            return tuple(_recurrent(x, [state] if torch.is_tensor(state) else state, *others, _CELLS[function]))
        return function(*args, **kwargs or {})


def _is_within(function: str) -> bool:
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(None))


class Skeleton(NamedTuple):
    """Arguments without their tensors. `leaves` has `...` where each goes."""

    structure: pytree.TreeSpec
    leaves: tuple[Any, ...]

    def filled(self, tensors: Sequence[Any]) -> Any:
        given = iter(tensors)
        return self.structure.unflatten([next(given) if leaf is ... else leaf for leaf in self.leaves])


class _Caller(torch.nn.Module):
    """Takes tensors alone, and gives plain containers."""

    def __init__(self, module: torch.nn.Module, skeleton: Skeleton) -> None:
        super().__init__()
        self.add_module(ROOT, module)
        self._filled = skeleton.filled

    def forward(self, *tensors: torch.Tensor) -> Any:
        args, kwargs = self._filled(tensors)
        with _Shortcuts():
            return _plain(self.get_submodule(ROOT)(*args, **kwargs))


def _plain(output: Any) -> Any:
    """A record such as Hugging Face's keeps its names. What is no data, such as a cache, is left out."""
    if isinstance(output, Mapping):
        fields = {name: plain for name, value in output.items() if (plain := _plain(value)) is not None}
        return fields if type(output) is dict else Fields(fields.values(), tuple(fields))
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return Fields(map(_plain, output), output._fields)
    if isinstance(output, tuple | list):
        return (list if isinstance(output, list) else tuple)(map(_plain, output))
    return output if isinstance(output, torch.Tensor | torch.SymInt | int | float) else None


@contextlib.contextmanager
def in_modes(modes: Mapping[torch.nn.Module, bool]) -> Iterator[None]:
    """Puts each module in training or evaluation for a while."""
    before = {module: module.training for module in modes}
    try:
        for module, training in modes.items():
            module.training = training
        yield
    finally:
        for module, training in before.items():
            module.training = training


def export(
    module: torch.nn.Module,
    skeleton: Skeleton,
    examples: Sequence[torch.Tensor],
    unknown: Sequence[Sequence[int]],
) -> ExportedProgram:
    """`unknown` lists, for each example, the axes whose size is not known until run time."""
    shapes = (tuple(dict.fromkeys(axes, Dim.AUTO) for axes in unknown),) if any(unknown) else None
    with warnings.catch_warnings():
        # PyTorch's own recurrent layers set this off.
        warnings.filterwarnings("ignore", "The tensor attributes? .*_flat_weights")
        try:
            caller = _Caller(module, skeleton)
            return torch.export.export(caller, tuple(examples), dynamic_shapes=shapes, strict=False)
        except Exception as error:
            cause = str(error).strip().split("\n")[0]
            if "DataDependent" in type(error).__name__:
                cause = "its Python code branches or loops on a tensor's values; write that with torch.where"
            raise TypeError(f"PyTorch cannot trace {_culprit(module, error)}: {cause}") from error


def _culprit(root: torch.nn.Module, error: BaseException) -> str:
    """The innermost module that was running."""
    names = {id(module): name for name, module in root.named_modules()}
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    found = next((owner for owner in reversed(owners) if id(owner) in names), root)
    return described(names[id(found)], type(found).__name__)


def described(path: str, class_name: str) -> str:
    return f"the module `{path}` ({class_name})" if path else f"the module {class_name}"
