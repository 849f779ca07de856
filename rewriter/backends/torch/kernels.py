"""Operations as PyTorch spells them. Each is a batched form on tensors, and may give None to pass a case on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rewriter.backends.torch import memory, networks, products

_Kernel = Callable[..., Tensor | None]


def _lifted(x: Tensor, ndim: int) -> Tensor:
    return x if x.ndim == ndim else x[(slice(None), *[None] * (ndim - x.ndim))]


def _elementwise(function: Callable[..., Tensor], floats_only: bool = True) -> _Kernel:
    def kernel(*operands: Tensor, **options: Any) -> Tensor | None:
        if floats_only and not operands[-1].is_floating_point():
            return None
        ndim = max([x.ndim for x in operands])
        return function(*[_lifted(x, ndim) for x in operands], **options)

    return kernel


def _reduction(function: Callable[..., Tensor]) -> _Kernel:
    def kernel(x: Tensor, *, axes: Sequence[int], keepdims: bool) -> Tensor | None:
        return function(x, [axis + 1 for axis in axes], keepdims) if axes and x.is_floating_point() else None

    return kernel


def _sum_like(x: Tensor, like: Tensor) -> Tensor | None:
    if not x.is_floating_point():
        return None
    return x.sum_to_size(len(x), *_lifted(like, x.ndim).shape[1:]).reshape(len(x), *like.shape[1:])


def _cast(x: Tensor, *, dtype: str) -> Tensor | None:
    return x.to(getattr(torch, dtype)) if dtype in ("float32", "float64", "bool") else None


def _places(x: Tensor, indices: Tensor, axis: int, along: bool) -> tuple[Tensor, ...]:
    """The index of each axis of a batch up to `axis`, or of all if it is `along` that one."""
    low, high = torch.aminmax(indices)
    if not -x.shape[axis + 1] <= int(low) <= int(high) < x.shape[axis + 1]:
        raise IndexError
    indices = indices.long() if along else _lifted(indices.long(), indices.ndim + axis)
    sizes = x.shape if along else x.shape[: axis + 2]
    places = [
        torch.arange(n, device=x.device).view(-1, *[1] * (indices.ndim - 1 - i))
        for i, n in enumerate(sizes)
        if i != axis + 1
    ]
    return (*places[: axis + 1], indices, *places[axis + 1 :])


def _scatter(along: bool) -> _Kernel:
    def kernel(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, out: Tensor | None = None) -> Tensor:
        lanes = max(len(x), len(indices), len(updates))
        result = memory.empty((lanes, *x.shape[1:]), x).copy_(x) if out is None else out
        updates = _lifted(updates, x.ndim if along else x.ndim + indices.ndim - 2)
        return result.index_put_(_places(result, indices, axis, along), updates, accumulate=True)

    return kernel


def _relu_gradient(g: Tensor, y: Tensor, out: Tensor | None = None) -> Any:
    gradient = torch.ops.aten.threshold_backward
    if g.ndim > 3 and g.shape == y.shape and (alike := networks.laid_like(g, y)) is not g:
        g = out = alike
    return gradient(g, y, 0) if out is None else gradient(g, y, 0, grad_input=out)


_OF_FLOATS: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name)
        for name in "negative square sqrt reciprocal absolute exp expm1 log log1p tanh sin cos erf".split()  # noqa: SIM905
    },
    "divide": torch.divide,
    "expit": torch.sigmoid,
    "relu": lambda x, out=None: torch.threshold(x, 0, 0, out=out),
    "relu_gradient": _relu_gradient,
}
_OF_ANY = """add subtract multiply maximum minimum where isnan isfinite logical_and logical_or logical_not
    not_equal less less_equal greater greater_equal"""

KERNELS: dict[str, _Kernel] = {
    **{name: _elementwise(function) for name, function in _OF_FLOATS.items()},
    **{name: _elementwise(getattr(torch, name), floats_only=False) for name in _OF_ANY.split()},
    **networks.KERNELS,
    "equal": _elementwise(torch.eq, floats_only=False),
    "cast": _cast,
    "matmul": products.matmul,
    "einsum": products.einsum,
    "update": products.update,
    "sum": _reduction(torch.sum),
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    "sum_like": _sum_like,
    "pad": lambda x, widths: torch.nn.functional.pad(x, [width for pair in reversed(widths) for width in pair]),
    "take": lambda x, indices, axis: x[_places(x, indices, axis, along=False)],
    "take_along_axis": lambda x, indices, axis: x[_places(x, indices, axis, along=True)],
    "scatter_add": _scatter(along=False),
    "scatter_add_along_axis": _scatter(along=True),
}
# These take `out=`, which is one of the operands.
IN_PLACE = {*_OF_FLOATS, "add", "subtract", "multiply", "update", "scatter_add", "scatter_add_along_axis", "softmax"}
# NumPy is as quick at the others.
QUICKER_ON_CPU = {*IN_PLACE, *networks.KERNELS, "matmul", "einsum", "sum", "sum_like"} - {"sqrt"}
