"""A round's deployable forms do what the round does."""

from hypothesis import given
from hypothesis import strategies as st

import rewriter as rw
from rewriter import strategies
from rewriter.language.terms import Section
from rewriter.language.types import StructType
from tests.properties.harness import assert_same, examples, interpret, meaning


def spread(part, value):
    """A struct goes in as its fields."""
    return value if isinstance(part.type_signature.parameter, StructType) else [value]


def secure_total(intrinsic, type_, values, bound):
    """One of the three secure sums, over whatever the clients gave it."""
    if not type_.parts and isinstance(type_, StructType):
        return ()
    total = rw.federated_computation(
        lambda x, b: intrinsic(x, b), rw.FederatedType(type_, rw.CLIENTS), bound.type_signature.result
    )
    return rw.interpret(total, values, rw.interpret(bound))


def drive_map_reduce_form(form, state, clients, topology):
    run = rw.interpret
    down = run(form.prepare, *spread(form.prepare, state))
    up = [run(form.work, data, down) for data in clients]
    total = topology.fold(
        [each[0] for each in up],
        run(form.zero),
        lambda s, x: run(form.accumulate, s, x),
        lambda a, b: run(form.merge, a, b),
    )
    report = run(form.report, *spread(form.report, total))
    secure = [
        (rw.federated_secure_sum_bitwidth, form.secure_sum_bitwidth),
        (rw.federated_secure_sum, form.secure_sum_max_input),
        (rw.federated_secure_modular_sum, form.secure_modular_sum_modulus),
    ]
    sums = [
        secure_total(intrinsic, form.work.type_signature.result[i], [each[i] for each in up], bound)
        for i, (intrinsic, bound) in enumerate(secure, 1)
    ]
    return run(form.update, state, (report, *sums))


def drive_distribute_aggregate_form(form, state, clients, topology):
    def run(part, *args):
        return rw.interpret(part, *args, num_clients=len(clients), topology=topology)

    to_broadcast, kept = run(form.server_prepare, state)
    received = run(form.server_to_client_broadcast, *spread(form.server_to_client_broadcast, to_broadcast))
    aggregated = run(form.client_to_server_aggregation, kept, run(form.client_work, clients, received))
    return run(form.server_result, kept, aggregated)


def check_forms(source, inputs, topology, expected):
    form = rw.mapreduce.get_map_reduce_form_for_computation(source)
    parts = (form.prepare, form.work, form.zero, form.accumulate, form.merge, form.report, form.update)
    assert all(isinstance(part.term, Section) for part in parts)
    assert_same(source, expected, drive_map_reduce_form(form, *inputs.args, topology))
    rebuilt = rw.mapreduce.get_computation_for_map_reduce_form(form)
    assert rebuilt.type_signature == source.type_signature
    assert_same(source, expected, interpret(rebuilt, inputs, topology))

    form = rw.mapreduce.get_distribute_aggregate_form_for_computation(source)
    assert_same(source, expected, drive_distribute_aggregate_form(form, *inputs.args, topology))
    rebuilt = rw.mapreduce.get_computation_for_distribute_aggregate_form(form)
    assert_same(source, expected, interpret(rebuilt, inputs, topology))


@examples(15)
@given(strategies.rounds(map_reduce=True), strategies.topologies(), st.data())
def test_driving_the_parts_and_the_rebuilt_round_equal_the_source(source, topology, data):
    inputs = data.draw(strategies.inputs(source))
    check_forms(source, inputs, topology, meaning(source, inputs, topology))
