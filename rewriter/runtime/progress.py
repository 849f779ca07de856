"""Shows how a long pass over the clients is going."""

import sys
import time
from typing import Any, Self

QUIET_SECONDS = 2.0


class Progress:
    """A bar on standard error, if that is a terminal, once the work has lasted a while."""

    def __init__(self, total: int | None, unit: str = "clients") -> None:
        self._total, self._unit, self._done = total, unit, 0
        self._start = time.monotonic()
        self._bar: Any = None

    def advance(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() - self._start >= QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(total=self._total, initial=self._done, unit=f" {self._unit}", unit_scale=True, leave=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
