"""Finds the client at fault when a block fails."""

from collections.abc import Callable

import numpy as np

from rewriter.ops import Array
from rewriter.runtime.vectorised.blocks import Block


def blame(block: Block, error: Exception, run: Callable[[Block], object]) -> Exception:
    """The error of the window's first client that fails alone, or else of the fewest that fail together."""

    def failure(lanes: Array) -> Exception | None:
        try:
            run(block._replace(lanes=lanes))
        except Exception as error:
            return error
        return None

    window = block.window
    lanes = np.arange(window.count)
    parts = np.array_split(lanes, min(window.count, max(2, len(window.blocks))))
    while found := next(((part, own) for part in parts if (own := failure(part))), None):
        lanes, error = found
        parts = np.array_split(lanes, 2) if len(lanes) > 1 else []
    name = block.shard.name(window.start + lanes[0])
    error.add_note(f"at {name}" if len(lanes) == 1 else f"among the {len(lanes):,} clients from {name}")
    return error
