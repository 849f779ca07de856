"""A term that would fail, in a branch that is not taken, has no effect on the terms that are computed."""

import numpy as np
import pytest

import rewriter as rw

# A term that fails unless y has one element, and a live one that a rule could take it for.
PAIRS = [
    ("add(b,broadcast_to(y,shape=(1,)))", "add(b,y)"),
    ("multiply(broadcast_to(y,shape=(1,)),b)", "multiply(y,b)"),
    ("add(b,broadcast_like(y,b))", "add(b,y)"),
    ("where(less(b,0.0),broadcast_to(y,shape=(1,)),b)", "where(less(b,0.0),y,b)"),
    ("where(less(b,0.0),b,broadcast_to(y,shape=(1,)))", "where(less(b,0.0),b,y)"),
    ("broadcast_to(broadcast_to(y,shape=(1,)),shape=(3,))", "broadcast_to(y,shape=(3,))"),
    ("reshape(squeeze(y,axis=0),shape=(1,))", "y"),
]


@pytest.mark.parametrize(("dead", "live"), PAIRS)
def test_a_dead_term_lends_neither_its_shape_nor_its_failure(dead, live):
    branch = f"cond(<equal(dimension(y,axis=0),int64(1)),( -> sum({dead},axes=(0,),keepdims=false)),( -> 0.0)>)"
    results = f"<{branch},{live},dimension({live},axis=0)>"
    source = rw.parse(f"(x:<float32[1],float32[?]> -> (let b=x[0],y=x[1] in {results}))")
    arguments = np.float32([10]), np.float32([1, 2, 3])
    _, value, size = rw.compile(source)(*arguments)
    np.testing.assert_array_equal(value, rw.interpret(source, *arguments)[1])
    assert size == 3


def test_a_check_stays_even_where_a_rule_needs_only_its_shape():
    source = rw.parse('(x:int32[2] -> multiply(check(x,less(x,5),message="too large"),0))')
    np.testing.assert_array_equal(rw.compile(source)([1, 2]), [0, 0])
    with pytest.raises(ValueError, match="too large"):
        rw.compile(source)([1, 7])


def test_what_cannot_fail_is_still_dropped_in_a_program_that_can():
    source = rw.parse("(x:int32[2] -> <take(x,x,axis=0),multiply(negative(x),0)>)")
    assert "negative" not in str(rw.compile(source))


def test_shapes_that_a_call_reveals_reach_the_rules_in_one_compilation():
    total = "sum(reshape(y,shape=(-1,)),axes=(0,),keepdims=false)"
    mean = f"(y:float32[?] -> divide({total},cast(dimension(y,axis=0),dtype=float32)))"
    compiled = rw.compile(rw.parse(f"(x:float32[4] -> {mean}(x))"))
    assert compiled.statistics.rule_counts["read-result"] == 1
    assert compiled.term is rw.compile(rw.parse("(x:float32[4] -> divide(sum(x,axes=(0,),keepdims=false),4.0))")).term


def test_sizes_that_clash_in_a_secure_sums_item_fail_only_at_a_client():
    item = "(v:int32[2] -> maximum(ensure_shape(v,shape=[?]),int32[3](1,2,3)))"
    form = rw.compile(rw.parse(f"(x:{{int32[2]}}@CLIENTS -> federated_secure_sum(<federated_map(<{item},x>),9>))"))
    assert form([]).tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="broadcast"):
        form([[1, 2]])
