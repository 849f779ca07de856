"""Hypothesis strategies for well-typed programs, their inputs, and topologies."""

from typing import Any

from hypothesis import strategies as st

from rewriter.language.program import Program
from rewriter.language.terms import Lambda, Term
from rewriter.language.types import Type
from rewriter.runtime.topology import Topology
from rewriter.verify.strategies.choices import Choices
from rewriter.verify.strategies.data import Palette, draw_length, draw_topology, draw_type, draw_value
from rewriter.verify.strategies.whole import Inputs as Inputs
from rewriter.verify.strategies.whole import draw_inputs, draw_local_program, draw_one_placement_program, draw_round


@st.composite
def types(draw: st.DrawFn) -> Type:
    """Types of unplaced data: tensors, some with unknown dimensions, and nested structs and sequences of them."""
    return draw_type(Choices(draw))


@st.composite
def values(draw: st.DrawFn, type_: Type, *, rounding: bool = True) -> Any:
    """Values of a type of unplaced data. With no `rounding`, finite floats are small whole numbers."""
    choose = Choices(draw)
    return draw_value(choose, type_, Palette(rounding, choose.one_in(2)), draw_length(choose))


@st.composite
def inputs(draw: st.DrawFn, comp: Program | Term, *, rounding: bool = True, num_clients: int | None = None) -> Inputs:
    """Arguments for `comp`, for 0 to 7 clients, with NaN, infinities, -0.0, integer extremes and empty tensors."""
    return draw_inputs(Choices(draw), comp, rounding=rounding, num_clients=num_clients)


@st.composite
def topologies(draw: st.DrawFn) -> Topology:
    """One group, a client a group, even and uneven groups, and one or many layers of merges."""
    return draw_topology(Choices(draw))


@st.composite
def local_programs(draw: st.DrawFn, *, rounding: bool = True, size: int = 8) -> Lambda:
    """Functions of unplaced data that take up to `size` steps, each of which may hold smaller functions.

    With no `rounding`, no result depends on the order of a sum or on a library's last digit.
    """
    return draw_local_program(Choices(draw), rounding=rounding, size=size)


@st.composite
def one_placement_programs(draw: st.DrawFn, *, rounding: bool = True, size: int = 8) -> Term:
    """What `consolidate_and_extract_local_processing` takes: work at one placement, with no communication.

    Most are functions. Some are placed values, with at most one unbound reference.
    """
    return draw_one_placement_program(Choices(draw), rounding=rounding, size=size)


@st.composite
def rounds(
    draw: st.DrawFn, *, rounding: bool = True, size: int = 8, map_reduce: bool = False, lawful: bool = True
) -> Lambda:
    """Whole programs, with any number of exchanges, and with parameters and results at every placement.

    With `map_reduce`, only those that a `MapReduceForm` can hold. Every aggregate obeys the laws, rounding aside,
    unless `lawful` is false.
    """
    return draw_round(Choices(draw), rounding=rounding, size=size, map_reduce=map_reduce, lawful=lawful)


def programs(*, rounding: bool = True, size: int = 8) -> st.SearchStrategy[Term]:
    """Closed programs of all three kinds."""
    return st.one_of(
        local_programs(rounding=rounding, size=size),
        one_placement_programs(rounding=rounding, size=size).filter(lambda term: not term.free),
        rounds(rounding=rounding, size=size),
    )
