"""Python's containers and keywords, through a call."""

import dataclasses

import numpy as np
import pytest

import rewriter as rw

VALUES = rw.FederatedType(np.int32, rw.CLIENTS)


@dataclasses.dataclass(frozen=True)
class Doubled:
    value: int
    square: int = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "square", self.value * self.value)
        object.__setattr__(self, "value", self.value * 2)


def test_a_constructor_runs_only_where_the_user_calls_it():
    total = rw.federated_computation(lambda x: rw.federated_sum(rw.federated_map(Doubled, x)), VALUES)([1, 2])
    assert (type(total), total.value, total.square) == (Doubled, 6, 5)


def test_a_struct_with_no_container_reads_like_a_dict():
    step = rw.local_computation(lambda x: {k: v + 1 for k, v in x.items()}, rw.StructType([("a", int), ("b", int)]))
    assert step((1, 2)) == {"a": 2, "b": 3}


@pytest.mark.parametrize("run", [lambda f, **kwargs: f(**kwargs), rw.interpret])
def test_a_parameter_may_have_the_name_of_a_setting(run):
    scaled = rw.local_computation(lambda num_clients, topology: num_clients * topology, np.int32, np.int32)
    assert run(scaled, num_clients=3, topology=4) == 12


def test_a_sole_parameter_keeps_its_name_when_compiled():
    total = rw.federated_computation(lambda values: rw.federated_sum(values), VALUES)
    assert total(values=[1, 2]) == rw.compile(total)(values=[1, 2]) == 3


def test_a_dict_of_stacked_fields_is_told_about_stacked():
    total = rw.federated_computation(rw.federated_sum, rw.FederatedType({"x": int}, rw.CLIENTS))
    with pytest.raises(TypeError, match=r"rw\.Stacked"):
        total({"x": np.arange(3)})
