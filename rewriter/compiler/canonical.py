"""Any program of data to its canonical form."""

from dataclasses import dataclass

from rewriter.compiler.config import Config
from rewriter.compiler.engine import Statistics
from rewriter.compiler.layout import Layout, Stage, only_section
from rewriter.compiler.plan import Plan, collector_paused
from rewriter.language.terms import Term, excerpt, free_names
from rewriter.language.types import FunctionType


@dataclass(frozen=True)
class Canonical:
    term: Term
    stages: tuple[Stage, ...]
    statistics: Statistics


def canonical_form(function: Term, config: Config) -> Canonical:
    """A function with no placement becomes one section; any other, sections with the communication between them."""
    statistics = Statistics()
    with collector_paused():
        term, stages = _lay_out(settled_plan(function, config, statistics))
    return Canonical(term, stages, statistics)


def settled_plan(function: Term, config: Config, statistics: Statistics) -> Plan:
    """A pass can reveal shapes that the source does not state, and so more to rewrite. Then there is a second."""
    signature = function.type_signature
    assert isinstance(signature, FunctionType)
    if function.free:
        raise ValueError(f"a program has no unbound reference, but {excerpt(function)} has {free_names(function)}")
    if any(part.has_function for part in signature.parts):
        raise TypeError(
            f"a compiled program takes and returns data, but this is {signature}; call it from one that does"
        )
    plan = Plan(function, config, statistics)
    return Plan(_lay_out(plan)[0], config, statistics) if plan.lacks_shapes else plan


def _lay_out(plan: Plan) -> tuple[Term, tuple[Stage, ...]]:
    if not plan.signature.has_placement:
        return only_section(plan, plan.signature.parameter, plan.signature.result), ()
    layout = Layout(plan)
    return layout.term, layout.stages
