"""Text as people type it: shorthands, and errors that point at their cause."""

import random
import re

import pytest

import rewriter as rw
from rewriter.language.limits import LimitError

MEAN = """(arg:{float32}@CLIENTS ->
  federated_aggregate(<
    arg,
    <0.0,0>,
    (a:<<float32,int32>,float32> -> <add(a[0][0],a[1]),add(a[0][1],1)>),
    (a:<<float32,int32>,<float32,int32>> -> <add(a[0][0],a[1][0]),add(a[0][1],a[1][1])>),
    section(a:<float32,int32> -> divide(a[0],cast(a[1],dtype=float32)))
  >))"""


def test_a_typed_program_runs_and_prints_as_typed():
    assert rw.interpret(rw.parse(MEAN), [1.0, 2.0, 6.0]) == 3.0
    assert str(rw.parse(MEAN)) == MEAN


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + MEAN.replace("\n", "\r\n"),
        MEAN.replace("\n", ' # a comment, with <brackets> and "quotes\r'),
        MEAN.replace(",", " ,\t").replace(" ", "\xa0") + "\n\n# the end",
        MEAN.replace("\n  >", ",\n  >"),
        MEAN.replace("(<\n", "(").replace("\n  >", ""),
        re.sub(r"\(a:\S+", "(a", MEAN),
    ],
    ids=["windows", "comments", "spaces", "last comma", "no brackets", "no parameter types"],
)
def test_other_ways_to_type_it(text):
    assert rw.parse(text) is rw.parse(MEAN)


@pytest.mark.parametrize(
    ("typed", "printed"),
    [
        ("<a=1,b=2>[1]", "<a=1,b=2>.b"),
        ("<True,+1,.5,1e3,float64(1)>", "<true,1,0.5,1000.0,float64(1.0)>"),
        ("(x -> add(x,x))(1)", "(x:int32 -> add(x,x))(1)"),
        ("sum(int32[2](1,2),keepdims=False,axes=(0,))", "sum(int32[2](1,2),axes=[0],keepdims=false)"),
        ("section(x -> <x>)(1)[0]", "section(x:int32 -> <x>)(1)[0]"),
        ("(max:int8[2] -> max(max,axes=[0],keepdims=true))", '("max":int8[2] -> max("max",axes=[0],keepdims=true))'),
        ("<float16(65519),3.4028235e38>", "<float16(65500.0),3.4028235e+38>"),
        ("(let sum=(größe:int32 -> größe) in sum(1))", None),
        (
            "while_loop(0,(i -> less(i,3)),(i -> add(i,1)))",
            "while_loop(<0,(i:int32 -> less(i,3)),(i:int32 -> add(i,1))>)",
        ),
        ("(s:int32* -> sequence_map(<(x -> <x>),s>))", "(s:int32* -> sequence_map(<(x:int32 -> <x>),s>))"),
        ("scan(int32[2](1),0,(p -> p))", "scan(<int32[2](1),0,(p:<int32,int32> -> p)>)"),
    ],
)
def test_shorthands(typed, printed):
    term = rw.parse(typed)
    assert str(term) == printed if printed else rw.interpret(term) == 1


@pytest.mark.parametrize(
    "text", ["float32[?,3]", "<a=int32*,bool>@SERVER", "(<> -> {str}@CLIENTS)", "( -> int8@CLIENTS)", '<"a b"=bool>']
)
def test_types(text):
    assert isinstance(rw.parse(text), rw.Type)
    assert str(rw.parse(text)) == text


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("", ValueError, "line 1, column 1: expected a term, but found the end"),
        ("<1,\r\n  2 3>", ValueError, "line 2, column 5: expected `,` or `>`, but found `3`"),
        ("<1,2\n\n", ValueError, "line 1, column 5: expected `,` or `>`, but found the end"),
        ("1 2", ValueError, "column 3: expected the end"),
        ("(x:float -> x)", ValueError, "column 4: expected a type, but found `float`"),
        ("<int32,\n flot32>", ValueError, "line 2, column 2: expected a type"),
        ("(x:int32 -> y)", ValueError, "column 13: y is not bound"),
        ("<(let a=1 in a),a>", ValueError, "column 17: a is not bound"),
        ("<(let %1=1 in %1),%1>", ValueError, "column 19: %1 is not defined"),
        ("ad(1,2)", ValueError, "no operation, intrinsic or bound name ad"),
        ("(x -> x)", ValueError, "nothing here gives the type of x"),
        ('str("abc)', ValueError, "column 5: expected a value of type str, but found a quote that is not closed"),
        (r'str("C:\data")', ValueError, "write a backslash as"),
        ("<1,\n add(1,2.0)>", TypeError, "line 2, column 2: add(int32, float32)"),
        ("(x:int32 ->\n federated_sum(x))", TypeError, "line 2, column 2: federated_sum: `value` must be"),
        ("<a=1>.b", TypeError, "column 7: <a=int32> has no field named 'b'"),
        ("<a=1,a=2>", TypeError, "two fields named 'a'"),
        ("(x:int32 -> section( -> x))", TypeError, "column 13: a section has no unbound reference"),
        ("3000000000", TypeError, "does not fit int32"),
        ("1e50", TypeError, "does not fit float32"),
        ("float16(65520)", TypeError, "does not fit float16"),
        ("int32(1.5)", ValueError, "expected a value of type int32"),
        ("int32[3](1,2)", TypeError, "takes 3 values"),
        ("int32[?](1)", TypeError, "no unknown dimension"),
        ("float32[1000000,1000000](0.0)", LimitError, "the constants take more than"),
        ("(x:" + "<" * 100_000, LimitError, "nested more than 64 deep"),
        ("<" * 100 + "1" + ">" * 100, LimitError, "nested more than 64 deep"),
        ("sum(1,axes=" + "[" * 100_000, LimitError, "nested more than 64 deep"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_errors(text, error, message):
    with pytest.raises(error, match=re.escape(message)):
        rw.parse(text)


def test_garbled_text_parses_or_fails_with_a_position():
    generator = random.Random(0)
    tokens = re.findall(r"\w+|->|\S", re.sub(r"\(a:\S+", "(a", MEAN, count=1) + '(let %1="b" in (f -> f)(?*))')
    messages = []
    for _ in range(1500):
        garbled = tokens[: -generator.choice([20, 21, generator.randrange(1, 100)])]
        for _ in range(generator.randrange(1, 3)):
            at = generator.randrange(len(garbled))
            garbled[at : at + generator.randrange(2)] = generator.sample(tokens, generator.randrange(2))
        try:
            rw.parse("".join(garbled))
        except (TypeError, ValueError) as error:
            messages.append(str(error))
    assert len(messages) > 1000
    assert all(re.match(r"line 1, column \d+: ", message) for message in messages)


def test_habits_from_python_are_read_or_answered():
    assert rw.parse("float32[None,3]") == rw.parse("float32[?,3]")
    with pytest.raises(ValueError, match=r"no operators, so write add\(a,b\)"):
        rw.parse("(x:int32 -> x + 1)")
    with pytest.raises(ValueError, match="try federated_sum"):
        rw.parse("(x:{int32}@CLIENTS -> federated_summ(x))")
