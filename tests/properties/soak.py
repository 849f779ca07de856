"""Checks many distinct drawn programs, outside CI: python -m tests.properties.soak COUNT [FIRST_SEED]

It prints each failure, unshrunk, and goes on.
"""

import itertools
import random
import sys
import traceback

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import rewriter as rw
from rewriter import strategies
from tests.properties.harness import FAILURES, KINDS, assert_same, interpret
from tests.properties.variants import VARIANTS


@st.composite
def cases(draw):
    rounding = draw(st.booleans())
    kinds = [
        KINDS["local"],
        KINDS["one_placement"],
        strategies.rounds,
        KINDS["round"] if rounding else strategies.rounds,
    ]
    source = draw(draw(st.sampled_from(kinds))(rounding=rounding, size=draw(st.sampled_from([3, 5, 8]))))
    return source, draw(strategies.inputs(source, rounding=rounding)), draw(strategies.topologies()), rounding


def check(source, inputs, topology, rounding, shuffler):
    """Tells whether the source ran on its data, so that its results could be compared."""
    compiled = rw.compile(source)
    assert compiled.term.type_signature == rw.Computation(source).type_signature
    assert rw.parse(str(compiled)) is compiled.term
    # The canonical form is one more variant of the source.
    variant = compiled.term if shuffler.random() < 0.5 else shuffler.choice(VARIANTS)(source, shuffler)
    assert (other := rw.compile(variant).term) is compiled.term, (
        f"{compiled}\nbut the variant\n{variant}\ngives\n{other}"
    )
    try:
        expected = interpret(source, inputs, topology)
    except FAILURES:
        return False
    assert_same(source, expected, interpret(compiled, inputs, topology))
    if not rounding:
        assert_same(source, expected, compiled(*inputs.args, num_clients=inputs.num_clients))
    return True


def main(count, first_seed=0):
    seen, outcomes = set(), []
    for number in itertools.count(first_seed):

        @seed(number)
        @settings(
            max_examples=300,
            phases=[Phase.generate],
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(cases())
        def batch(case):
            if len(seen) < count and (text := str(case[0])) not in seen:
                seen.add(text)
                try:
                    outcomes.append(check(*case, random.Random(len(seen))))
                except Exception:
                    outcomes.append(None)
                    print(f"FAILED\n{text}\n{case[1:]}\n{traceback.format_exc()}", flush=True)

        batch()
        print(
            f"{len(seen):,} programs: {outcomes.count(True):,} ran, {outcomes.count(None)} failed a check", flush=True
        )
        if len(seen) >= count:
            return int(None in outcomes)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
