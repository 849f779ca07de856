"""Single operations as machine code, for another back end: those that are many small steps to a library.

Machine code takes its lanes one after another. Here they are a loop's steps, or runs of an operand.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rewriter import locks
from rewriter.backends.interface import Declined
from rewriter.backends.llvm.formulas import Expander, steps_to
from rewriter.backends.llvm.kernel import Kernel
from rewriter.graph.nodes import Value
from rewriter.graph.routines import Routine
from rewriter.language.types import TensorType
from rewriter.ops import OPS, Array, Attribute, Op, Spec
from rewriter.ops.batching import batch_size
from rewriter.ops.builders import Symbol

# A loop goes through time for this many examples at once, whatever the batch, so that it is compiled once.
_EXAMPLES = 4
# For more examples than this, a library is better at weights that are too large for the cache.
_FEW_EXAMPLES, _CACHED_BYTES = 8, 4 << 20
_RUN = 1024


def _compiled(formula: Callable[..., Symbol], specs: Sequence[Spec], abreast: int = 1) -> Kernel | None:
    b, parameters = Expander(), [Value(TensorType(*spec)) for spec in specs]
    results = [formula(b, *map(b.symbol, parameters)).handle]
    with locks.preparing:
        try:
            return Kernel(Routine(parameters, results, steps_to(results, parameters)), [False], abreast)
        except Declined:
            return None


@functools.lru_cache(maxsize=64)
def _step(op: Op, attributes: tuple[Any, ...], held: int, specs: tuple[Spec, ...]) -> Kernel | None:
    """It takes the whole row before, in place of the state. Going backwards, it takes the weights transposed."""

    def formula(b: Any, before: Symbol, *others: Symbol) -> Symbol:
        operands = [*others[:-1], b.transpose(others[-1], axes=(1, 0))] if op.formula.backwards else others
        state = b.slice(before, axis=1, start=0, stop=held, step=1)
        return op.formula.step(b, state, *operands, **dict(attributes))  # type: ignore[no-any-return]

    return _compiled(formula, specs)


def looped(
    op: Op, batches: Sequence[Array], attributes: dict[str, Attribute], packed: Callable[[Array], Array]
) -> Array | None:
    """The batched form of an operation whose formula is a `Loop`. `packed` gives an aligned copy in C's order."""
    loop, lanes, dtype = op.formula, batch_size(*batches), batches[0].dtype
    shape: Any = op.infer(*(Spec(dtype, x.shape[1:]) for x in batches), **attributes).shape
    (time, examples, wide), held = shape, batches[0].shape[-1]
    xs, constants = batches[1 : 1 + loop.rows], list(batches[1 + loop.rows :])
    padded = -(-examples // _EXAMPLES) * _EXAMPLES
    if not 0 < lanes * padded <= 8 * time or (examples > _FEW_EXAMPLES and constants[0][0].nbytes > _CACHED_BYTES):
        return None
    # Products are quickest where both factors run along the axis that is summed.
    constants[-1] = constants[-1].mT if loop.backwards else constants[-1]
    constants = list(map(packed, constants))
    xs = [x if x[:1, :1].flags.c_contiguous else packed(x) for x in xs]
    xs = [np.pad(x, [(0, 0), (0, 0), (0, padded - examples), (0, 0)]) if padded > examples else x for x in xs]
    widths = [wide, *(x.shape[-1] for x in xs)]
    specs = (*(Spec(dtype, (_EXAMPLES, width)) for width in widths), *(Spec(dtype, x.shape[1:]) for x in constants))
    if (kernel := _step(op, tuple(attributes.items()), held, specs)) is None:
        return None
    result, order = np.empty((lanes, time + 1, padded, wide), dtype), slice(None, None, -1 if loop.backwards else 1)
    rows = result[:, order]
    rows[:, 0] = 0
    rows[:, 0, :examples, :held] = batches[0]
    for lane in range(lanes):
        for first in range(0, padded, _EXAMPLES):
            own, *given = (x[lane % len(x), :, first : first + _EXAMPLES] for x in (rows, *(x[:, order] for x in xs)))
            kernel.run(time, [own[:-1], *given, *(x[lane % len(x), np.newaxis] for x in constants)], [own[1:]])
    return rows[:, 1:, :examples][:, order]


@functools.cache
def _drawing() -> Kernel | None:
    specs = Spec(np.dtype(np.uint32), (2,)), Spec(np.dtype(np.uint64), (_RUN,))
    return _compiled(lambda b, key, counters: b.random_bits(key, counters), specs, abreast=8)


def random_bits(keys: Array, counters: Array) -> Any:
    if counters[0].size < 8 * _RUN or (kernel := _drawing()) is None:
        return OPS["random_bits"].batched(keys, counters)  # type: ignore[misc]
    size, lanes = counters[0].size, batch_size(keys, counters)
    result, whole = np.empty((lanes, size), np.uint64), size // _RUN * _RUN
    for lane, own in enumerate(result):
        key, flat = keys[lane % len(keys)], counters[lane % len(counters)].reshape(-1)
        kernel.run(size // _RUN, [key[np.newaxis], flat[:whole].reshape(-1, _RUN)], [own[:whole].reshape(-1, _RUN)])
        own[whole:] = OPS["random_bits"].kernel(key, flat[whole:])
    return result.reshape(lanes, *counters.shape[1:])
