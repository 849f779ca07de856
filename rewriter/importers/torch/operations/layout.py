"""Making tensors, changing their shapes, and picking from them."""

import itertools
import math
from typing import Any

import numpy as np

from rewriter.importers.torch.replaying import TRANSLATIONS, Step, Unsupported, filled, translates
from rewriter.tracing import random
from rewriter.tracing.numpy_api.shapes import broadcast_to, merge_axes, positions, reshape
from rewriter.tracing.tensors import HANDLERS, Tensor, as_tensor, cast, operation

# What PyTorch writes for a slice with no end.
_ENDLESS = 2**62


def _reshaped(step: Step, x: Any, sizes: Any) -> Any:
    """A lone unknown size is left for the reshape to work out, which ties it to no other tensor."""
    if step.dims.count(None) <= 1 and 0 not in step.dims:
        return x if x.dims == step.dims else reshape(x, [-1 if size is None else size for size in step.dims])
    return reshape(x, sizes)


def _at(axis: int, rank: int, key: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis % rank), key)


@translates("slice")
def _slice(step: Step, x: Any, axis: int, start: Any, stop: Any, every: int = 1) -> Any:
    stop = None if isinstance(stop, int) and stop >= _ENDLESS else stop
    start = None if isinstance(start, int) and start == 0 else start
    return x if start is None and stop is None and every == 1 else x[_at(axis, x.ndim, slice(start, stop, every))]


@translates("split split_with_sizes chunk unsafe_split unsafe_chunk tensor_split.sections")
def _split(step: Step, x: Any, _: Any, axis: int) -> Any:
    sizes = [part.shape[axis] for part in step.example]
    if not all(isinstance(size, int) for size in sizes):
        raise Unsupported("parts whose sizes are not known")
    return [_slice(step, x, axis, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@translates("squeeze")
def _squeeze(step: Step, x: Any, axes: Any = None) -> Any:
    if axes is None and None in x.dims:
        raise Unsupported("no `dim`, on a tensor whose batch may be 1")
    chosen = range(x.ndim) if axes is None else np.atleast_1d(axes).tolist()
    return np.squeeze(x, tuple(axis for axis in chosen if x.ndim and x.dims[axis] == 1))


@translates("expand broadcast_to")
def _expand(step: Step, x: Any, sizes: Any, *_: Any) -> Any:
    own = [1] * (len(sizes) - x.ndim) + list(x.shape)
    return broadcast_to(x, [kept if isinstance(size, int) and size < 0 else size for size, kept in zip(sizes, own)])


@translates("cat concat concatenate")
def _concatenate(step: Step, parts: Any, axis: int) -> Any:
    """An empty vector goes with any shape."""
    return np.concatenate([cast(x, step.dtype) for x in [x for x in parts if x.dims != (0,)] or parts], axis)


@translates("pad constant_pad_nd")
def _pad(step: Step, x: Any, widths: Any, mode: Any = "constant", value: Any = None) -> Any:
    mode, value = ("constant", mode) if step.name == "constant_pad_nd" else (mode, value)
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2]))[::-1]
    if any(isinstance(width, Tensor) for width in widths):
        raise Unsupported("widths that are not known")
    x = x[tuple(slice(max(-before, 0) or None, min(after, 0) or None) for before, after in pairs)]
    pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if mode == "constant":
        return np.pad(x, pairs, constant_values=value or 0)
    return np.pad(x, pairs, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))  # type: ignore[arg-type]


def _key(indices: Any) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@translates("index_put")
def _put(step: Step, x: Any, indices: Any, values: Any, accumulate: bool) -> Any:
    x = x.copy()
    if accumulate:
        np.add.at(x, _key(indices), cast(values, x.dtype))
    else:
        x[_key(indices)] = cast(values, x.dtype)
    return x


def _corner(x: Any, index: Any, but: int | None = None) -> Any:
    """An index may be smaller than what it goes with."""
    sizes = enumerate(zip(x.dims, index.dims))
    return x[tuple(slice(None if axis == but or own == size else size) for axis, (own, size) in sizes)]


@translates("scatter.src scatter.value scatter_add")
def _scatter(step: Step, x: Any, axis: int, index: Any, source: Any) -> Any:
    places = [positions(size).reshape(-1, *[1] * (x.ndim - 1 - i)) for i, size in enumerate(index.shape)]
    places[axis] = index
    return _put(step, x, places, _corner(source, index) if np.ndim(source) else source, step.name == "scatter_add")


@translates("arange")
def _arange(step: Step, *args: Any) -> Any:
    count = {"default": 1, "start": 2, "start_step": 3}[step.node.target._overloadname]  # type: ignore[union-attr]
    return HANDLERS[np.arange](*args[:count])


@translates("one_hot")
def _one_hot(step: Step, x: Any, classes: int) -> Any:
    if classes < 0:
        raise Unsupported("no `num_classes`")
    x = operation("check", x, (x >= 0) & (x < classes), message="a label is not the number of a class")
    return x[..., None] == np.arange(classes)


@translates("pixel_shuffle")
def _pixel_shuffle(step: Step, x: Any, factor: int) -> Any:
    *stack, channels, height, width = x.shape
    blocks = np.moveaxis(x.reshape(*stack, channels // factor**2, factor, factor, height, width), (-4, -3), (-3, -1))
    return _reshaped(step, blocks, [*stack, -1, height * factor, width * factor])


@translates("wrap_with_set_grad_enabled")
def _with_gradients(step: Step, enabled: bool, body: Any, *args: Any) -> Any:
    results = step.replay.run(body, args)
    # Through what it changes in place, too, a block under `no_grad` passes no gradient.
    for i, inner in enumerate(body.graph.find_nodes(op="placeholder")):
        if (after := step.replay.read(inner)) is not args[i]:
            step.update(2 + i, after if enabled else operation("stop_gradient", after))
    return [x if enabled or not isinstance(x, Tensor) else operation("stop_gradient", x) for x in results]


@translates("wrap_with_autocast")
def _with_autocast(step: Step, device: str, dtype: Any, enabled: bool, cache: Any, body: Any, *args: Any) -> Any:
    if enabled:
        raise Unsupported("autocasting switched on")
    return step.replay.run(body, args)


def _unflatten(step: Step, x: Any, axis: int, sizes: Any) -> Any:
    return _reshaped(step, x, [*x.shape[: axis % x.ndim], *sizes, *x.shape[axis % x.ndim + 1 :]])


def _unfold(step: Step, x: Any, axis: int, size: int, every: int) -> Any:
    return _slice(step, operation("windows", x, axis=axis % x.ndim, size=size), axis % x.ndim, None, None, every)


def _diff(step: Step, x: Any, n: int, axis: int, before: Any, after: Any) -> Any:
    return np.diff(_concatenate(step, [part for part in (before, x, after) if part is not None], axis), n, axis)


translates("view reshape _unsafe_view")(_reshaped)
translates("view_as reshape_as")(lambda step, x, other: _reshaped(step, x, other.shape))
translates("contiguous clone alias to _to_copy type_as lift_fresh_copy resolve_conj")(lambda step, x, *_: x)
translates("_assert_tensor_metadata _assert_scalar sym_constrain_range_for_size")(lambda step, *_: None)
translates("transpose swapaxes swapdims")(lambda step, x, i, j: np.swapaxes(x, i, j) if x.ndim else x)
translates("t numpy_T")(lambda step, x: x.T)
translates("movedim moveaxis")(lambda step, x, source, target: np.moveaxis(x, source, target))
translates("repeat tile")(lambda step, x, counts: np.tile(x, counts))
for _name, _value in {"zeros": 0, "empty": 0, "ones": 1}.items():
    TRANSLATIONS[_name] = lambda step, sizes, *_, value=_value: filled(value, sizes, step.dtype)
    TRANSLATIONS[f"new_{_name}"] = lambda step, x, sizes, *_, value=_value: filled(value, sizes, step.dtype)
    TRANSLATIONS[f"{_name}_like"] = lambda step, x, *_, value=_value: filled(value, x.shape, step.dtype)
TRANSLATIONS.update(
    {
        "view.dtype": lambda step, x, dtype: x.view(step.dtype),
        "repeat_interleave.self_int": lambda step, x, count, axis, _: np.repeat(x, count, axis),
        "eye.default": lambda step, n, *_: HANDLERS[np.eye](n),
        "eye.m": lambda step, n, m, *_: HANDLERS[np.eye](n, m),
    },
    full=lambda step, sizes, value, *_: filled(value, sizes, step.dtype),
    new_full=lambda step, x, sizes, value, *_: filled(value, sizes, step.dtype),
    full_like=lambda step, x, value, *_: filled(value, x.shape, step.dtype),
    fill=lambda step, x, value: filled(value, x.shape, step.dtype),
    zero=lambda step, x: filled(0, x.shape, step.dtype),
    copy=lambda step, x, source, _: filled(source, x.shape, step.dtype),
    scalar_tensor=lambda step, value, *_: cast(value, step.dtype),
    linspace=lambda step, start, stop, count, *_: as_tensor(np.linspace(start, stop, count)),
    rand=lambda step, sizes, *_: random.uniform(step.key(), sizes, dtype=step.dtype),
    randn=lambda step, sizes, *_: random.normal(step.key(), sizes, step.dtype),
    rand_like=lambda step, x, *_: random.uniform(step.key(), x.shape, dtype=step.dtype),
    randn_like=lambda step, x, *_: random.normal(step.key(), x.shape, step.dtype),
    detach=lambda step, x: operation("stop_gradient", x),
    sym_size=lambda step, x, axis: x.shape[axis],
    sym_numel=lambda step, x: math.prod(x.shape),
    flatten=lambda step, x, start, end: merge_axes(x, start % x.ndim, end % x.ndim + 1) if x.ndim else x[None],
    unflatten=_unflatten,
    unsqueeze=lambda step, x, axis: np.expand_dims(x, axis),
    permute=lambda step, x, axes: np.transpose(x, axes),
    mT=lambda step, x: x.mT,
    expand_as=lambda step, x, other: broadcast_to(x, other.shape),
    broadcast_tensors=lambda step, tensors: np.broadcast_arrays(*tensors),
    stack=lambda step, parts, axis: np.stack([cast(x, step.dtype) for x in parts], axis),
    unbind=lambda step, x, axis: [x[_at(axis, x.ndim, i)] for i in range(len(step.example))],
    select=lambda step, x, axis, i: x[_at(axis, x.ndim, i)],
    narrow=lambda step, x, axis, start, length: _slice(step, _slice(step, x, axis, start, None), axis, 0, length),
    index=lambda step, x, indices: x[_key(indices)],
    index_select=lambda step, x, axis, index: np.take(x, index.reshape(-1), axis),
    gather=lambda step, x, axis, index, _: np.take_along_axis(_corner(x, index, axis % x.ndim), index, axis),
    take_along_dim=lambda step, x, index, axis: np.take_along_axis(x, index, axis),
    flip=lambda step, x, axes: np.flip(x, axes),
    roll=lambda step, x, shifts, axes: np.roll(x, tuple(shifts), tuple(axes) or None),
    tril=lambda step, x, offset: np.tril(x, offset),
    triu=lambda step, x, offset: np.triu(x, offset),
    diag=lambda step, x, offset: np.diag(x, offset),
    diagonal=lambda step, x, offset, i, j: np.diagonal(x, offset, i, j),
    unfold=_unfold,
    diff=_diff,
)
