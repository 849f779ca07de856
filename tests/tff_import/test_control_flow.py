"""Calls, branches, loops, assertions, variables and lists in TensorFlow sections."""

import numpy as np
import pytest

import rewriter as rw
from rewriter.language.terms import Intrinsic, subterms
from tests.tff_import.building import Shape, check, evaluate, load, section

ROWS = np.arange(6, dtype=np.float32).reshape(3, 2)


def intrinsics(program):
    return {term.uri: term.type_signature for term in subterms(program.term) if isinstance(term, Intrinsic)}


def count_to(g, limit, values, body):
    """A loop whose first two values are its counter and its limit. `body(g, i, *values)` gives the others."""
    test = g.function(2 + len(values), lambda g, i, limit, *rest: g.Less(i, limit))
    step = g.function(2 + len(values), lambda g, i, limit, *rest: [g.AddV2(i, 1), limit, *body(g, i, *rest)])
    return g.effect(g.While(0, limit, *values, cond=test, body=step)).first(2 + len(values))[2:]


def test_a_function_is_called_by_attribute_or_by_name():
    def build(g, x):
        both = g.function(1, lambda g, x: [g.Neg(x), g.Square(x)])
        return [g.PartitionedCall(x, f=both)[1], g.node(both.name, x)]

    check(build, [3], 9, -3)


@pytest.mark.parametrize(
    ("predicate", "holds"), [(True, True), (0.0, False), (-2, True), ("", False), ([0], True), ([], False)]
)
def test_what_a_conditional_takes_for_true(predicate, holds):
    def build(g, p):
        return g.If(p, then_branch=g.function(0, lambda g: 1), else_branch=g.function(0, lambda g: 0))

    check(build, [predicate], int(holds))


@pytest.mark.parametrize(("number", "wanted"), [(0, 0), (1, 10), (3, 30), (4, 40), (5, 40), (-1, 40)])
def test_a_case_out_of_range_takes_the_last_branch(number, wanted):
    check(lambda g, n: g.Case(n, branches=[g.function(0, lambda g, k=k: 10 * k) for k in range(5)]), [number], wanted)


def test_a_branch_that_is_not_taken_does_not_fail():
    def build(g, rows, i):
        gather, first = g.function(2, lambda g, x, i: g.GatherV2(x, i, 0)), g.function(2, lambda g, x, i: [[9.0]])
        return g.If(g.Less(i, 3), rows, i, then_branch=gather, else_branch=first)

    check(build, [ROWS, 1], ROWS[1])
    check(build, [ROWS, 7], [9.0])


@pytest.mark.parametrize("turns", [0, 3])
def test_a_loop_may_grow_a_tensor_and_hand_on_an_axis(turns):
    def build(g, n, rows):
        return count_to(g, n, [rows, 1], lambda g, i, x, axis: [g.ConcatV2(x, x, axis), axis])[0]

    check(build, [turns, ROWS], np.tile(ROWS, 2**turns))


def test_a_change_that_shows_only_on_a_later_turn_is_carried():
    def build(g, n):
        return count_to(g, n, [0, 0, 0], lambda g, i, a, b, c: [b, c, i])

    check(build, [6], 3, 4, 5)


def test_nested_loops_update_a_variable():
    def build(g, n):
        def inner(g, j, i, variable):
            g.effect(g.AssignAddVariableOp(variable, g.Mul(i, j)))
            return [i, variable]

        variable = g.VarHandleOp(shared_name="total")
        g.effect(g.AssignVariableOp(variable, 100))
        before = g.effect(g.ReadVariableOp(variable))
        count_to(g, n, [variable], lambda g, i, variable: count_to(g, i, [i, variable], inner)[1:])
        return [before, g.ReadVariableOp(variable)]

    check(build, [5], 100, 100 + sum(i * j for i in range(5) for j in range(i)))


@pytest.mark.parametrize("taken", [False, True])
def test_a_branch_updates_a_variable(taken):
    def build(g, p, rows):
        def update(g, variable):
            g.effect(g.ResourceScatterSub(variable, [0, 0], 1.0))
            return []

        variable = g.VarHandleOp()
        g.effect(g.AssignVariableOp(variable, rows))
        g.effect(g.If(p, variable, then_branch=g.function(1, update), else_branch=g.function(1, lambda g, v: [])))
        return g.ResourceGather(variable, [0, 2])

    check(build, [taken, ROWS], [[-2.0 * taken, 1 - 2 * taken], [4, 5]])


@pytest.mark.parametrize(
    ("op", "slots", "operands", "attributes", "wanted"),
    [
        ("GradientDescent", [], [0.5, 2.0], {}, [0.0]),
        ("Momentum", [4.0], [0.5, 2.0, 0.5], {}, [-1.0, 4.0]),
        ("Momentum", [2.0], [0.5, 2.0, 0.5], {"use_nesterov": True}, [-0.75, 3.0]),
        ("KerasMomentum", [4.0], [0.5, 2.0, 0.5], {}, [2.0, 1.0]),
        ("AdagradV2", [5.0], [0.5, 1.0, 2.0], {}, [0.75, 9.0]),
        ("RMSProp", [2.0, 4.0], [0.5, 0.5, 0.25, 1.0, 2.0], {}, [-0.5, 3.0, 1.5]),
        ("Adam", [0.0, 4.0], [0.5, 0.75, 1.0, 0.5, 0.75, 2.0, 2.0], {}, [0.75, 1.0, 4.0]),
    ],
)
def test_fused_optimizer(op, slots, operands, attributes, wanted):
    def build(g, *values):
        variables = [g.VarHandleOp() for _ in values]
        for pair in zip(variables, values):
            g.effect(g.AssignVariableOp(*pair))
        g.effect(g.node(f"ResourceApply{op}", *variables, *operands, **attributes))
        return [g.ReadVariableOp(each) for each in variables]

    check(build, [1.0, *slots], *wanted)


def require_small(g, x):
    g.effect(g.Assert(g.Less(x, 3), "too large:", "x = ", g.AsString(x)))
    return []


def guarded_as_tensorflow_does(g, x):
    def fail(g, holds):
        g.effect(g.Assert(holds, "too large"))
        return holds

    holds = g.Less(x, 3)
    g.effect(g.If(holds, holds, then_branch=g.function(1, lambda g, holds: holds), else_branch=g.function(1, fail)))


@pytest.mark.parametrize(
    "assertion",
    [
        require_small,
        guarded_as_tensorflow_does,
        lambda g, x: g.effect(g.StatefulPartitionedCall(x, f=g.function(1, require_small))),
        lambda g, x: count_to(g, g.AddV2(x, 1), [], require_small),
        lambda g, x: g.effect(
            g.If(x, x, then_branch=g.function(1, require_small), else_branch=g.function(1, lambda g, x: []))
        ),
    ],
)
def test_an_assertion_holds_up_results_that_do_not_use_it(assertion):
    def build(g, x):
        assertion(g, x)
        return 7

    check(build, [2], 7)
    with pytest.raises(ValueError, match=r"^too large(\n|$)"):
        evaluate(build, [3], [7])


def test_a_guarded_assertion_needs_no_branch():
    assert not intrinsics(load(section(np.int32, np.int32, lambda g, x: guarded_as_tensorflow_does(g, x) or x)))


def test_an_assertion_that_nothing_waits_for_is_not_run():
    check(lambda g, x: g.Assert(False, "never") and x, [1], 1)


def test_a_loop_carries_only_what_changes():
    program = load(
        section(np.int32, np.int32, lambda g, n: count_to(g, n, [1, 2], lambda g, i, a, b: [a, g.Neg(b)])[1])
    )
    assert str(intrinsics(program)["while_loop"].result) == "<int32,int32>"
    assert rw.interpret(program, 3) == -2


@pytest.mark.parametrize("element_shape", [[2], [-1], -1])
def test_a_loop_maps_the_rows_of_a_list(element_shape):
    def build(g, rows):
        def body(g, i, given, results):
            row = g.TensorListGetItem(given, i, element_shape, element_dtype=np.float32)
            return [given, g.TensorListSetItem(results, i, g.Square(row))]

        given = g.TensorListFromTensor(rows, element_shape)
        results = g.TensorListReserve(element_shape, 4, element_dtype=np.float32)
        results = count_to(g, g.TensorListLength(given), [given, results], body)[1]
        return g.TensorListStack(results, element_shape, element_dtype=np.float32)

    check(build, [ROWS], np.pad(ROWS**2, [(0, 1), (0, 0)]))


def test_a_gradient_pops_what_a_loop_pushed():
    def build(g, x):
        def push(g, i, x, saved):
            return [g.Mul(x, 2.0), g.TensorListPushBack(saved, x)]

        def pop(g, i, total, saved):
            popped = g.TensorListPopBack(saved, [-1], element_dtype=np.float32)
            return [g.AddV2(g.Mul(total, 10.0), popped[1]), popped]

        saved = count_to(g, 3, [x, g.EmptyTensorList([-1], -1, element_dtype=np.float32)], push)[1]
        return count_to(g, 3, [g.ZerosLike(x), saved], pop)[0]

    check(build, [[1.0, 2.0]], [421.0, 842.0])


def test_a_list_of_tensors_of_two_shapes_fails():
    def build(g, first, second):
        items = g.TensorListPushBack(g.EmptyTensorList([-1], -1, element_dtype=np.float32), first)
        return g.TensorListStack(g.TensorListPushBack(items, second), [-1], element_dtype=np.float32)

    with pytest.raises(ValueError, match="must have one shape"):
        evaluate(build, [ROWS[0, :0], ROWS[0]], [ROWS], unknown=True)


@pytest.mark.parametrize("taken", [False, True])
def test_a_gradient_reads_what_one_branch_saved(taken):
    def build(g, p, x):
        save, skip = (
            g.function(1, lambda g, x: g.OptionalFromValue(g.Square(x))),
            g.function(1, lambda g, x: g.OptionalNone()),
        )
        read = g.function(1, lambda g, saved: g.OptionalGetValue(saved, output_shapes=[Shape()]))
        saved = g.If(p, x, then_branch=save, else_branch=skip)
        return g.If(p, saved, then_branch=read, else_branch=g.function(1, lambda g, saved: 0))

    check(build, [taken, 3], 9 * taken)
