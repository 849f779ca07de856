"""Computations: programs that can be called."""

from typing import Any

from rewriter import runtime, tracing
from rewriter.compiler.canonical import Canonical, canonical_form
from rewriter.compiler.config import Config
from rewriter.language.program import Program
from rewriter.language.terms import Term
from rewriter.runtime.topology import Topology


class Computation(Program):
    """A typed program. Calling it compiles it once and runs it; inside a trace, the call is recorded instead."""

    def __call__(self, /, *args: Any, num_clients: int | None = None, **kwargs: Any) -> Any:
        if tracing.is_traced_call(args, kwargs):
            return tracing.call(self, args, kwargs)
        if any(part.has_function for part in self.type_signature.parts):
            # What is to be compiled is not known until the functions are.
            return runtime.interpret(self, args, kwargs, num_clients=num_clients)
        return runtime.interpret(self.compiled(), args, kwargs, num_clients=num_clients)

    def compiled(self, config: Config | None = None) -> "CompiledComputation":
        return CompiledComputation(self, canonical_form(self.term, config or Config()))

    def __repr__(self) -> str:
        return f"<Computation {self.name}: {self.type_signature}>"


class CompiledComputation(Computation):
    """A computation in canonical form, with its exchanges and what the e-graph did to reach it."""

    def __init__(self, source: Program, canonical: Canonical) -> None:
        super().__init__(canonical.term, source.type_signature, source.name, source.parameter_name)
        self.stages, self.statistics = canonical.stages, canonical.statistics


def to_computation(comp: Program | Term) -> Computation:
    if isinstance(comp, Computation):
        return comp
    if isinstance(comp, Program):
        return Computation(comp.term, comp.type_signature, comp.name, comp.parameter_name)
    if isinstance(comp, Term):
        return Computation(comp)
    raise TypeError(
        f"a computation or a term is wanted, not {comp!r}; "
        "a Python function becomes one under federated_computation or local_computation, given its parameters' types"
    )


def interpret(
    comp: Program | Term, /, *args: Any, topology: Topology | None = None, num_clients: int | None = None, **kwargs: Any
) -> Any:
    """Runs `comp` as it stands, one client at a time. This is the definition of what it means."""
    return runtime.interpret(to_computation(comp), args, kwargs, num_clients=num_clients, topology=topology)
