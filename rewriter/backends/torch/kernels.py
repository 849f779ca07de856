"""Operations as PyTorch spells them. Each is a batched form on tensors, and may give None to pass a case on."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rewriter.backends.torch import memory, networks
from rewriter.graph.contractions import matmul_subscripts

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


def _einsum(*operands: Tensor, subscripts: str) -> Tensor | None:
    """A factor that all lanes share loses its leading axis, so that theirs join the rows of one product."""
    if len(operands) != 2 or not operands[0].is_floating_point():
        return None
    lane = next(letter for letter in string.ascii_letters if letter not in subscripts)
    (p, q), (*words, output) = (x if len(x) > 1 else x[0] for x in operands), subscripts.replace("->", ",").split(",")
    p_word, q_word = (lane * (len(x) > 1) + word for x, word in zip(operands, words))
    word = lane * (lane in p_word + q_word) + output
    sizes = dict(zip(p_word + q_word, p.shape + q.shape))
    is_plain = all(sum(letter in each for each in (p_word, q_word, word)) > 1 for letter in sizes)
    if (
        is_plain
        and len(set(p_word)) == p.ndim
        and len(set(q_word)) == q.ndim
        and p.shape == tuple(map(sizes.get, p_word))
    ):
        product = _product(p, q, p_word, q_word, word, sizes)
    else:
        product = torch.einsum(f"{p_word},{q_word}->{word}", p, q)
    return product if lane in word else product[None]


def _product(p: Tensor, q: Tensor, p_word: str, q_word: str, word: str, sizes: dict[str, int]) -> Tensor:
    """One stack of matrix products, laid out as the result is wanted if that can be."""
    if word[-1:] not in q_word:
        p, q, p_word, q_word = q, p, q_word, p_word
    stack = [letter for letter in word if letter in p_word and letter in q_word]
    # Rows and columns keep the order that they have in memory, so that they join with no copy.
    rows, columns, summed = (
        sorted(filter(wanted, own), key=lambda letter: -x.stride(own.index(letter)))
        for x, own, wanted in (
            (p, p_word, lambda letter: letter not in q_word),
            (q, q_word, lambda letter: letter not in p_word),
            (*((p, p_word) if p.numel() > q.numel() else (q, q_word)), lambda letter: letter not in word),
        )
    )

    def arranged(x: Tensor, own: str, *groups: list[str]) -> Tensor:
        ordered = x.permute([own.index(letter) for group in groups for letter in group])
        return ordered.reshape([math.prod(map(sizes.__getitem__, group)) for group in groups])

    p, q, order = (
        arranged(p, p_word, stack, rows, summed),
        arranged(q, q_word, stack, summed, columns),
        stack + rows + columns,
    )
    out = memory.empty((len(p), p.shape[1], q.shape[2]), p)
    torch.bmm(p, q, out=out) if stack else torch.mm(p[0], q[0], out=out[0])
    return out.view([sizes[letter] for letter in order]).permute(list(map(order.index, word)))


def _matmul(p: Tensor, q: Tensor) -> Tensor | None:
    if p.shape[-1] != q.shape[-2 if q.ndim > 2 else -1]:
        return None
    return _einsum(p, q, subscripts=matmul_subscripts(p.ndim - 1, q.ndim - 1))


def _matrices(x: Tensor, word: str, rows: str, columns: str) -> Tensor:
    ordered = x.permute(0, *[1 + word.index(letter) for letter in rows + columns])
    return ordered.reshape(len(x), math.prod(ordered.shape[1 : 1 + len(rows)]), -1)


def _update(
    base: Tensor, scale: Tensor, p: Tensor, q: Tensor, *, subscripts: str, join: str, out: Tensor | None = None
) -> Tensor | None:
    p_word, q_word, word = subscripts.replace("->", ",").split(",")
    if word[0] in q_word:
        p, q, p_word, q_word = q, p, q_word, p_word
    rows, columns = ("".join(filter(own.__contains__, word)) for own in (p_word, q_word))
    if rows + columns != word:
        return None
    summed = "".join(filter(q_word.__contains__, p_word))
    p, q, sign = _matrices(p, p_word, rows, summed), _matrices(q, q_word, summed, columns), 1 if join == "add" else -1
    # BLAS would not look at factors that it is to scale by 0, though they may hold NaN.
    alpha = scale.item() if len(scale) == 1 and scale.is_cpu else 0
    if not alpha:
        p, alpha = p * _lifted(scale, 3), 1
    lanes, matrix = max(len(base), len(p), len(q)), _matrices(base, word, rows, columns)
    in_place = out is not None and matrix.data_ptr() == out.data_ptr()
    target = matrix if in_place else memory.empty((lanes, *matrix.shape[1:]), base)
    if lanes == 1:
        result = torch.addmm(matrix[0], p[0], q[0], alpha=sign * alpha, out=target[0])
    else:
        result = torch.baddbmm(matrix, p.expand(lanes, -1, -1), q.expand(lanes, -1, -1), alpha=sign * alpha, out=target)
    return result.reshape(lanes, *base.shape[1:])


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
    "matmul": _matmul,
    "einsum": _einsum,
    "update": _update,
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
