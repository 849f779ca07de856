"""Refuses a function that draws from a global random generator, as the draw would be frozen into the program."""

import contextlib
import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from rewriter.tracing.locations import at_line, is_ours

_Result = TypeVar("_Result")


def without_global_draws(run: Callable[[], _Result]) -> _Result:
    before = _generators()
    result = run()
    # Another thread may have drawn, so the function is blamed only for a line that draws in two more runs.
    if _generators() != before and (first := _lines_that_draw(run)):
        again = _lines_that_draw(run)
        if place := next((place for place in first if place in again), None):
            message = (
                "a traced function draws from the global random generator, so every client and every round would get "
                "the same numbers; use rw.random with a key, or draw a constant before the trace"
            )
            raise at_line(TypeError(message), *place)
    return result


def _generators() -> tuple[Any, ...]:
    state = np.random.get_state(legacy=False)
    words = [np.asarray(part).tobytes() if isinstance(part, np.ndarray) else part for part in state["state"].values()]
    return words, state["has_gauss"], random.getstate()


def _lines_that_draw(run: Callable[[], object]) -> list[tuple[str, int]]:
    found: list[tuple[str, int]] = []
    places: list[tuple[str, int]] = []
    state = _generators()

    def watch(frame: FrameType, event: str, _: object) -> Any:
        nonlocal state
        if is_ours(frame) or frame.f_globals.get("__name__") == "random":
            return None
        before, state = state, _generators()
        if state != before:
            found.extend(places[-1:])
        if event != "call":
            places.pop()
        if event != "return":
            places.append((frame.f_code.co_filename, frame.f_lineno))
        return watch

    debugger = sys.gettrace()
    sys.settrace(watch)
    try:
        with contextlib.suppress(Exception):
            run()
    finally:
        sys.settrace(debugger)
    return found
