"""The deployable forms: their types, their refusals, and their parts driven by hand."""

import dataclasses
from functools import reduce

import numpy as np
import pytest

import rewriter as rw
from rewriter import mapreduce

STATE, DATA = rw.FederatedType({"scale": np.float32}, rw.SERVER), rw.FederatedType(np.int32, rw.CLIENTS)


@rw.federated_computation(STATE, DATA)
def one_round(state, data):
    scaled = rw.federated_map(lambda s, x: s["scale"] * x.astype(np.float32), (rw.federated_broadcast(state), data))
    new_state = rw.federated_zip({"scale": rw.federated_mean(scaled)})
    return new_state, rw.federated_secure_sum(data, 100)


EXPECTED = ({"scale": 3.0}, 3)


def test_map_reduce_form_driven_by_hand():
    form = mapreduce.get_map_reduce_form_for_computation(one_round)
    context = form.prepare({"scale": 2.0})
    work = [form.work(x, context) for x in (1, 2)]
    total = reduce(form.merge, [form.accumulate(form.zero(), each[0]) for each in work], form.zero())
    secure = sum(each[2] for each in work)
    assert form.update({"scale": 2.0}, (form.report(total), (), secure, ())) == EXPECTED
    assert (form.secure_sum_bitwidth(), form.secure_sum_max_input(), form.securely_aggregates_tensors) == (
        (),
        100,
        True,
    )
    assert (form.server_state_label, form.client_data_label) == ("state", "data")
    assert mapreduce.get_computation_for_map_reduce_form(form)({"scale": 2.0}, [1, 2]) == EXPECTED


def test_summary_lists_each_part():
    lines = []
    mapreduce.get_map_reduce_form_for_computation(one_round).summary(lines.append)
    assert len(lines) == 10
    assert lines[1].split(": ") == ["work".ljust(26), "(<int32,float32> -> <float32,<>,int32,<>>)"]


def test_distribute_aggregate_form_driven_by_hand():
    form = mapreduce.get_distribute_aggregate_form_for_computation(one_round)
    outgoing, kept = form.server_prepare({"scale": 2.0})
    items = form.client_work([1, 2], form.server_to_client_broadcast(outgoing))
    assert tuple(form.server_result(kept, form.client_to_server_aggregation(kept, items))) == EXPECTED
    assert mapreduce.get_computation_for_distribute_aggregate_form(form)({"scale": 2.0}, [1, 2]) == EXPECTED


def test_broadcast_form():
    @rw.federated_computation(STATE, DATA)
    def scaled(state, data):
        doubled = rw.federated_broadcast(rw.federated_map(lambda s: s * 2, state["scale"]))
        return rw.federated_map(lambda s, x: {"y": s * x}, (doubled, data))

    form = mapreduce.get_broadcast_form_for_computation(scaled)
    assert form.client_processing(form.compute_server_context({"scale": 2.0}), 3) == {"y": 12}
    assert mapreduce.get_computation_for_broadcast_form(form)(state={"scale": 2.0}, data=[3]) == [{"y": 12}]
    with pytest.raises(ValueError, match="no aggregation"):
        mapreduce.get_broadcast_form_for_computation(
            rw.federated_computation(lambda _, x: rw.federated_broadcast(rw.federated_sum(x)), STATE, DATA)
        )


def test_client_keys_take_the_position_as_one_more_input():
    @rw.federated_computation(rw.FederatedType(rw.random.KEY, rw.SERVER), DATA)
    def noisy(key, _):
        return key, rw.federated_max(rw.federated_map(lambda k: rw.random.uniform(k, ()), rw.random.client_keys(key)))

    form, key = mapreduce.get_map_reduce_form_for_computation(noisy), rw.random.key(1)
    draws = [form.work(0, form.prepare(key), [0, i])[0] for i in range(3)]
    assert len(set(draws)) == 3
    assert max(draws) == noisy(key, [0] * 3)[1] == mapreduce.get_computation_for_map_reduce_form(form)(key, [0] * 3)[1]


def test_a_round_with_no_communication():
    idle = rw.federated_computation(lambda s, _: (s, rw.federated_value((), rw.SERVER)), STATE, DATA)
    rebuilt = mapreduce.get_computation_for_map_reduce_form(mapreduce.get_map_reduce_form_for_computation(idle))
    assert rebuilt({"scale": 1.0}, [1]) == ({"scale": 1.0}, ())


def test_state_initialization():
    initialize = rw.federated_computation(lambda: rw.federated_value({"scale": 1.5}, rw.SERVER))
    assert mapreduce.get_state_initialization_computation(initialize)() == {"scale": 1.5}
    with pytest.raises(TypeError, match="S@SERVER"):
        mapreduce.get_state_initialization_computation(one_round)


def twice(state, data):
    return state, rw.federated_sum(rw.federated_broadcast(rw.federated_sum(data)))


def selecting(state, data):
    keys = rw.federated_map(lambda x: x.reshape(1), data)
    chosen = rw.federated_select(keys, rw.federated_value(9, rw.SERVER), state, lambda _, key: key)
    return state, rw.federated_sum(rw.federated_map(rw.sequence_sum, chosen))


@pytest.mark.parametrize(
    "check",
    [mapreduce.get_map_reduce_form_for_computation, mapreduce.check_computation_compatible_with_map_reduce_form],
)
@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (twice, ValueError, r"(?s)a broadcast depends on an aggregate.*exchange 2.*federated_broadcast\("),
        (selecting, ValueError, "federated_select"),
        (lambda state, data: (state, data), TypeError, "a round is"),
        (lambda state, data: (rw.federated_sum(data), state), TypeError, "a round is"),
        (lambda state, data: state, TypeError, "a round is"),
    ],
)
def test_what_is_not_one_exchange_is_refused(check, body, error, message):
    with pytest.raises(error, match=message):
        check(rw.federated_computation(body, STATE, DATA))


def test_parts_that_do_not_fit_are_refused():
    form = mapreduce.get_map_reduce_form_for_computation(one_round)
    with pytest.raises(TypeError, match=r"do not fit.*merge"):
        dataclasses.replace(form, merge=form.accumulate)
