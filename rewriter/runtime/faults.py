"""Finds the user's line behind a failure, or behind a result that is not finite, by interpreting the source again.

Compiled code has no lines: rules merge and rewrite its operations. So a run that goes well pays nothing.
"""

import contextlib
import copy
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rewriter.language.lines import describe
from rewriter.language.program import Program
from rewriter.language.terms import Term
from rewriter.ops.debugging import silence
from rewriter.runtime.arguments import bind
from rewriter.runtime.interpreter import evaluate
from rewriter.runtime.interpreting import bound_with_clients
from rewriter.runtime.meanings import Clients, PerClient, Watcher
from rewriter.runtime.provenance import Tracker, is_finite, tensors_in
from rewriter.runtime.topology import Topology

# How long a failure may wait for its line, where its client does not fail alone.
_REPLAY_SECONDS = 3.0


class Call(NamedTuple):
    source: Program
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    num_clients: int | None


def add_line(error: Exception, call: Call) -> None:
    """Puts the line into the message of an error from the fast path, if the source fails in the same words."""
    if (culprit := vars(error).pop("culprit", None)) is None or not call.source.lines:
        return

    def own(value: Any, type_: Any, name: str) -> PerClient:
        return PerClient([culprit.members.get(name)])

    def alone() -> tuple[Any, Clients]:
        argument = bind(call.source.type_signature.parameter, call.source.parameter_name, call.args, call.kwargs, own)
        return argument, Clients(1, Topology(), [culprit.position])

    def together() -> tuple[Any, Clients]:
        return bound_with_clients(call.source, call.args, call.kwargs, call.num_clients)

    # What an aggregate gave this client needs all the others, and the interpreter holds them all at once.
    for start in [alone, together] if culprit.is_among_few else [alone]:
        watcher = _Timed(time.monotonic() + _REPLAY_SECONDS * (1 if start is together else 20))
        with contextlib.suppress(Exception), _replaying():
            _run(call.source, *start(), watcher)
        if type(watcher.error) is type(error) and str(watcher.error) == str(error):
            watcher.name_line(error, call.source)
            return


@dataclass
class _Timed(Watcher):
    deadline: float

    def run(self, term: Term, operands: Any, compute: Callable[[Any], Any]) -> Any:
        if time.monotonic() > self.deadline:
            raise TimeoutError
        return super().run(term, operands, compute)


@contextlib.contextmanager
def _replaying() -> Iterator[None]:
    with silence(), warnings.catch_warnings(action="ignore"):
        yield


def _run(source: Program, argument: Any, clients: Clients, watcher: Watcher) -> Any:
    return evaluate(source.term, argument, num_clients=clients.number, positions=clients.positions, watcher=watcher)


def rereadable(call: Call) -> Call:
    """The call with a list for each argument that can be read only once."""

    def kept(value: Any) -> Any:
        return list(map(copy.deepcopy, value)) if isinstance(value, Iterator) else value

    return call._replace(args=list(map(kept, call.args)), kwargs={name: kept(x) for name, x in call.kwargs.items()})


def check_finite(result: Any, call: Call) -> None:
    """Raises if a result is not finite, and says where the first such value that reaches one came from."""
    if all(map(is_finite, tensors_in(result))):
        return
    origin = None
    with contextlib.suppress(Exception), _replaying():
        argument, clients = bound_with_clients(call.source, call.args, call.kwargs, call.num_clients)
        tracker = Tracker(clients)
        origin = tracker.origin_of(_run(call.source, tracker.given(argument), clients, tracker))
    if origin is None:
        raise FloatingPointError(
            f"a result of {call.source.name} is not finite, but none is found when it is interpreted as written; "
            "the cause may be rounding, fast_math, or data that cannot be read twice"
        )
    lines = describe(call.source.lines.get(origin.term, ())) if origin.term else ""
    raise FloatingPointError(f"{origin.story}, and it reaches a result{lines}")
