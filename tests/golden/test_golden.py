"""Cases for each rule file, under the same name. `pytest tests/golden --refresh-golden` rewrites what is below `----`.

    ; Any comment.
    fires drop-times-one            rules that must match, or after `spares`, ones that must not
    (x:float32 -> multiply(x,1.0))
    ----
    section(x:float32 -> x)

A refresh cannot bless a wrong answer: the canonical form must still compute what its input does.
"""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rewriter as rw
from rewriter import strategies
from rewriter.compiler.rulebook import shipped_rules
from rewriter.verify.comparison import difference

FOLDER = Path(__file__).parent
FILES = sorted(path.relative_to(FOLDER).as_posix() for path in FOLDER.rglob("*.txt"))


class Case(NamedTuple):
    above: str
    fires: set[str]
    spares: set[str]
    source: str


def cases(file):
    for block in re.split(r"\n{2,}", (FOLDER / file).read_text(encoding="utf-8").strip()):
        above = block.partition("\n----")[0]
        named, source = {"fires": set(), "spares": set(), ";": set()}, []
        for line in above.splitlines():
            word, *names = line.split()
            named[word].update(names) if word in named else source.append(line)
        yield Case(above, named["fires"], named["spares"], "\n".join(source))


@pytest.mark.parametrize("file", FILES)
def test_the_canonical_forms_are_those_on_file(file, request):
    text = "\n".join(f"{case.above}\n----\n{rw.compile(rw.parse(case.source))}\n" for case in cases(file))
    if request.config.getoption("--refresh-golden"):
        (FOLDER / file).write_text(text, encoding="utf-8", newline="\n")
    assert text == (FOLDER / file).read_text(encoding="utf-8")


@pytest.mark.parametrize("file", FILES)
def test_rules_fire_where_the_cases_say_and_compiling_again_changes_nothing(file):
    for case in cases(file):
        compiled = rw.compile(rw.parse(case.source))
        fired = set(compiled.statistics.rule_counts)
        assert case.fires | case.spares <= {rule.name for rule in shipped_rules()}, case.above
        assert case.fires <= fired, case.above
        assert not case.spares & fired, case.above
        assert rw.compile(compiled.term).term is compiled.term, case.above


@pytest.mark.parametrize("file", FILES)
def test_the_canonical_forms_keep_their_meaning(file):
    pairs = [(source := rw.parse(case.source), rw.compile(source)) for case in cases(file)]
    compared = set()

    @settings(max_examples=12)
    @given(st.tuples(*(strategies.inputs(source) for source, _ in pairs)))
    def compare(drawn):
        for (source, compiled), (args, num_clients) in zip(pairs, drawn):
            try:
                expected = rw.interpret(source, *args, num_clients=num_clients)
            except (ValueError, IndexError, OverflowError):
                continue
            actual = rw.interpret(compiled, *args, num_clients=num_clients)
            assert difference(source.type_signature.result, expected, actual) is None, source
            compared.add(source)

    compare()
    assert len(compared) > 0.8 * len(pairs)
