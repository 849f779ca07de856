"""A round of one exchange, split into the sections that a MapReduce system runs."""

from collections.abc import Sequence

from rewriter.compiler.aggregator import Aggregator, carried_by, packed, paths_in
from rewriter.compiler.config import Config
from rewriter.compiler.engine import Statistics
from rewriter.compiler.layout import Layout
from rewriter.compiler.nodes import Node
from rewriter.compiler.pieces import Path, homes, members
from rewriter.compiler.plan import Plan
from rewriter.compiler.readback import Output, Typed, section
from rewriter.compiler.staging import SECURE_SUMS, Exchange
from rewriter.language.intrinsics import POSITION
from rewriter.language.terms import Term, excerpt
from rewriter.language.types import CLIENTS, SERVER, FederatedType, FunctionType, StructType, Type

_LINES_SHOWN = 60


def round_plan(function: Term, config: Config) -> Plan:
    """The plan of a round that has a MapReduceForm."""
    signature = function.type_signature
    assert isinstance(signature, FunctionType)
    result = signature.result
    fits = _takes_state_and_data(signature) and isinstance(result, StructType) and len(result) == 2
    if not (
        fits
        and homes(result) <= {SERVER}
        and members(signature.parts[0].parts[0]).is_assignable_from(members(result.parts[0]))
    ):
        raise TypeError(f"a round is (<S@SERVER,{{D}}@CLIENTS> -> <S@SERVER,X@SERVER>), but this is {signature}")
    return _one_exchange(Plan(function, config, Statistics()))


def map_reduce_sections(plan: Plan) -> list[Term]:
    """prepare, work, zero, accumulate, merge, report, the bound of each kind of secure sum, and update."""
    exchange = plan.exchanges[0] if plan.exchanges else Exchange()
    state, data = members(plan.signature.parts[0]).parts
    aggregator = Aggregator(plan.extraction, exchange)
    sums = [exchange.crossings[route] for route in SECURE_SUMS]
    bounded = [[node.children[0] for node in nodes] for nodes in sums]
    prepare = section(state, _input(plan, 0, ()), carried_by(exchange.crossings["down"]))
    uploads = [carried_by(nodes) for nodes in (aggregator.uploads, *bounded)]
    work = _client_section(plan, [data, prepare.type_signature.result], 0, uploads)
    item, *summed = work.type_signature.parts[-1].parts
    operators = aggregator.functions(item, section)
    bounds = [section(None, {}, packed([node.children[1] for node in nodes])) for nodes in bounded]
    paths = _input(plan, 0, (0,))
    for index, nodes in enumerate([aggregator.reports, *sums]):
        paths |= paths_in(nodes, 1, index)
    totals = StructType([operators[-1].type_signature.parts[-1], *summed])
    update = section(
        StructType([state, totals]), paths, _results(plan, StructType(members(plan.signature.result).parts))
    )
    return [prepare, work, *operators, *bounds, update]


def broadcast_sections(function: Term, config: Config) -> list[Term]:
    """compute_server_context and client_processing."""
    signature = function.type_signature
    assert isinstance(signature, FunctionType)
    if not (
        _takes_state_and_data(signature)
        and isinstance(signature.result, FederatedType)
        and homes(signature.result) == {CLIENTS}
    ):
        raise TypeError(f"a BroadcastForm is made of (<S@SERVER,{{D}}@CLIENTS> -> {{X}}@CLIENTS), not {signature}")
    plan = Plan(function, config, Statistics())
    if any(node.kind == "Cross" and node.data[0] != "down" for node in plan.live):
        aggregate = next(call for stage in Layout(plan).stages for call in stage.up)
        raise ValueError(f"a BroadcastForm has no aggregation, but this has one: {excerpt(aggregate)}")
    state, data = members(signature.parts[0]).parts
    context = section(state, _input(plan, 0, ()), carried_by(_broadcast(_one_exchange(plan))))
    return [
        context,
        _client_section(plan, [context.type_signature.result, data], 1, _results(plan, signature.result.member)),
    ]


def _takes_state_and_data(signature: FunctionType) -> bool:
    parts = signature.parameter.parts if isinstance(signature.parameter, StructType) else ()
    kinds = [(part.placement, part.all_equal) if isinstance(part, FederatedType) else None for part in parts]
    return kinds == [(SERVER, True), (CLIENTS, False)]


def _one_exchange(plan: Plan) -> Plan:
    if any(exchange.selects for exchange in plan.exchanges):
        raise ValueError("this form has no place for federated_select; rewriter.compile takes such a program")
    if len(plan.exchanges) > 1:
        layout = Layout(plan)
        first, second = layout.stages[:2]
        raise ValueError(
            f"this form has one exchange, but the program needs {len(plan.exchanges)}, which rewriter.compile takes: "
            f"a broadcast depends on an aggregate.\n  exchange 1, {first}\n  exchange 2, {second}\n"
            + "\n".join(str(layout.term).splitlines()[:_LINES_SHOWN])
        )
    return plan


def _client_section(plan: Plan, parameters: Sequence[Type], data: int, output: Output) -> Term:
    """A function of the client's data and the broadcast, in either order, and then its position if that is read."""
    positions: dict[Node, Path] = {node: (2,) for node in plan.live if node.kind == "Position"}
    paths = _input(plan, 1, (data,)) | paths_in(_broadcast(plan), 1 - data) | positions
    return section(StructType([*parameters, *[POSITION] * len(positions)]), paths, output)


def _broadcast(plan: Plan) -> list[Node]:
    return plan.exchanges[0].crossings["down"] if plan.exchanges else []


def _input(plan: Plan, number: int, path: Path) -> dict[Node, Path]:
    return {node: path for node in plan.live if node.kind == "Input" and node.data[0] == number}


def _results(plan: Plan, type_: Type) -> Typed:
    return Typed([node for _, nodes in plan.outputs for node in nodes], type_)
