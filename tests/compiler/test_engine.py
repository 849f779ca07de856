"""The engine: deep and shared programs, limits, users' rules, and its company in the process."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rewriter as rw
from benchmarks.programs import chain, rungs
from rewriter.compiler import engine

X = rw.Reference("x", np.int32)
IDENTITY = rw.Lambda("x", np.int32, X)
INCREMENT = rw.Lambda("x", np.int32, rw.Operation("add", X, rw.Literal(1)))


def iterated(function, step, times):
    for _ in range(times):
        function = rw.Lambda("x", np.int32, step(function))
    return function


def test_long_and_shared_programs_take_a_few_rounds():
    for program, expected in ((chain(3000), [3001]), (rungs(300), [1])):
        compiled = rw.compile(program)
        assert compiled.statistics.iterations < 12
        assert compiled([1.0]) == expected


def test_deeply_nested_bindings_and_constants():
    term = X
    for _ in range(3000):
        term = rw.Block([("x", INCREMENT.result)], term)
    assert str(rw.compile(rw.Block([("x", rw.Literal(0))], term))) == "section( -> 3000)"


def test_deeply_nested_calls():
    assert rw.compile(iterated(INCREMENT, lambda f: rw.Call(INCREMENT, rw.Call(f, X)), 300))(0) == 301


def test_calls_whose_arguments_turn_out_equal_late_do_not_multiply():
    compiled = rw.compile(iterated(IDENTITY, lambda f: rw.Call(f, rw.Call(f, X)), 60))
    assert str(compiled) == "section(x:int32 -> x)"


def test_a_program_that_inlines_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(engine, "MAX_NODES", 5000)
    with pytest.raises(rw.LimitError, match="more than 5,000 nodes"):
        rw.compile(iterated(INCREMENT, lambda f: rw.Call(f, rw.Call(f, X)), 60))
    assert rw.compile(INCREMENT)(1) == 2


def test_calls_past_the_depth_limit_are_refused_before_any_rule_runs():
    with pytest.raises(rw.LimitError, match="nest more than 10,000 deep"):
        rw.compile(iterated(INCREMENT, lambda f: rw.Call(f, X), 10_001))


def test_too_many_rounds_are_refused(monkeypatch):
    monkeypatch.setattr(engine, "MAX_ROUNDS", 20)
    with pytest.raises(rw.LimitError, match="nest too deep"):
        rw.compile(iterated(INCREMENT, lambda f: rw.Call(f, X), 50))


def test_a_captured_variable_is_not_confused_with_a_shadowing_one():
    term = rw.parse("(x:int32 -> (let f=(y:int32 -> subtract(x,y)) in (x:int32 -> f(add(x,x)))(negative(x))))")
    assert rw.compile(term)(5) == 15


def test_loops_that_differ_only_in_names_merge():
    loop = "while_loop(<x,({0}:int32 -> less({0},9)),({0}:int32 -> add({0},x))>)"
    term = rw.parse(f"(x:int32 -> <{loop.format('a')},{loop.format('b')}>)")
    assert str(rw.compile(term)).count("while_loop") == 1


def test_loops_that_read_different_parameters_do_not_merge():
    inner = "while_loop(<0,(b:int32 -> less(b,5)),(b:int32 -> add(add({},b),1))>)"
    outer = "while_loop(<1,(a:int32 -> less(a,2)),(a:int32 -> {})>)"
    term = rw.parse(f"<{outer.format(inner.format('a'))},{outer.format(inner.format('b'))}>")
    assert rw.compile(term)() == rw.interpret(term) == (6, 7)


def test_what_fails_or_is_large_stays_unfolded():
    failing = rw.Operation("take", rw.Literal([1, 2]), rw.Literal(5), axis=0)
    large = rw.Operation("cumsum", rw.Literal(np.ones(100_000, np.int32)), axis=0)
    assert "take(" in str(rw.compile(failing))
    assert "cumsum(broadcast_to(" in str(rw.compile(large))


def compile_with(tmp_path, text, term="(x:float32 -> arccos(cos(x)))", encoding="utf-8"):
    path = tmp_path / "mine.egg"
    path.write_bytes(text.encode(encoding))
    return rw.compile(rw.parse(term), rw.Config(rules=[path]))


CANCEL = '; Not exact.\n(rewrite (Unary "arccos" d (Unary "cos" d x)) x :name "cancel")\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_rule_fires_in_that_compilation_alone(tmp_path, encoding):
    compiled = compile_with(tmp_path, CANCEL.replace("\n", "\r\n"), encoding=encoding)
    assert (str(compiled), compiled.statistics.rule_counts["cancel"] > 0) == ("section(x:float32 -> x)", True)
    assert "cos" in str(compile_with(tmp_path, ""))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n(rewrite (First x)", "mine.egg:2: .*never closed"),
        ("\n\n(rewrite (First x))", "mine.egg:3: "),
        (CANCEL + '(rewrite (Unary "a" 3 x) x)', "mine.egg:3: "),
        ("(rewrite (Unknown x) x)", "mine.egg:1: "),
        (CANCEL + CANCEL, "mine.egg:4: .*cancel"),
        ('(include "other.egg")', "mine.egg:1: .*only.*include"),
        ('\n(output "stolen.txt" (Nothing))', "mine.egg:2: .*only.*output"),
        ('(input Float "rows.tsv")', "only.*input"),
        ("(run 100)", "only.*run"),
        ('(rule () ((py-eval "1")))', "may not use 'py-eval'"),
        ("(rewrite " + "(First " * 10_000, "nested more than"),
    ],
)
def test_a_bad_rule_file_is_refused_by_file_and_line(tmp_path, text, message):
    with pytest.raises(rw.RuleError, match="(?s)" + message):
        compile_with(tmp_path, text)


@pytest.mark.parametrize(
    "runaway",
    [
        '(rewrite (Unary "cos" d x) (Unary "cos" d (Unary "cbrt" d (Unary "tan" d x))) :name "grow")',
        '(rule ((= a (Unary f d x)) (= b (Unary g d y))) ((Unary f d (Binary "hypot" d a b))) :name "grow")',
    ],
)
def test_rules_that_never_saturate_stop_at_the_budget(tmp_path, runaway):
    with pytest.warns(rw.BudgetWarning, match=r"the busiest is grow \(.*mine.egg:3\)"):
        compiled = compile_with(tmp_path, '(rewrite (Unary "sinh" d x) x)\n\n' + runaway)
    assert str(compiled) == "section(x:float32 -> arccos(cos(x)))"


def test_threads_compile_at_once():
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda n: chain(n)([0.0]), range(1, 7))) == [[n] for n in range(1, 7)]


SCRIPT = """
import sys, numpy as np, rewriter as rw
heavy = {"egglog.bindings", "z3", "hypothesis", "dask", "onnx", "google.protobuf", "llvmlite", "pyarrow", "tqdm"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
from benchmarks.programs import aggregations
print(rw.compile(aggregations(5)))
assert "egglog" not in sys.modules
import egglog
egglog.EGraph()
"""


def test_import_is_light_and_the_form_is_the_same_in_every_process(request):
    def printed(seed):
        command = [sys.executable, "-c", SCRIPT]
        return subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": seed}, cwd=request.config.rootpath)

    assert printed("1") == printed("2")


FORKING = """
import os, signal, sys, rewriter as rw
from benchmarks.programs import aggregations
rw.compile(aggregations(2))
if not os.fork():
    signal.alarm(60)
    assert [len(rw.compile(aggregations(n)).stages) for n in (2, 3)] == [1, 1]
else:
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_compiles_and_exits(request):
    assert subprocess.run([sys.executable, "-c", FORKING], cwd=request.config.rootpath).returncode == 0


@pytest.mark.parametrize("optimize", [True, False])
def test_idle_transpositions_of_two_ranks_stay_apart(optimize):
    twice = "transpose(transpose(transpose(x[1],axes=[0,1]),axes=[1,0]),axes=[0,1])"
    term = rw.parse(f"(x:<int32[2],int32[1,2]> -> <transpose(x[0],axes=[0]),{twice}>)")
    np.testing.assert_equal(rw.compile(term, rw.Config(optimize=optimize))([1, 2], [[3, 4]]), ([1, 2], [[3], [4]]))
