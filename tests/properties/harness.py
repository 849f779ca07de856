"""What the properties share. REWRITER_EXAMPLES sets how many programs each draws, and REWRITER_SEED which."""

import os

from hypothesis import assume, seed, settings

import rewriter as rw
from rewriter import strategies
from rewriter.language.terms import Call, Intrinsic, subterms
from rewriter.language.types import FunctionType
from rewriter.verify.comparison import difference

# How a well-typed program may fail on its data. Any other exception is a defect.
FAILURES = (ValueError, IndexError, OverflowError)

KINDS = {
    "local": strategies.local_programs,
    "one_placement": lambda **options: strategies.one_placement_programs(**options).filter(lambda term: not term.free),
    "round": strategies.rounds,
    "unlawful_round": lambda **options: strategies.rounds(lawful=False, **options),
}


def examples(default):
    def decorate(test):
        test = settings(max_examples=int(os.environ.get("REWRITER_EXAMPLES", default)), report_multiple_bugs=False)(
            test
        )
        return seed(int(os.environ["REWRITER_SEED"]))(test) if "REWRITER_SEED" in os.environ else test

    return decorate


def interpret(comp, inputs, topology=None):
    return rw.interpret(comp, *inputs.args, num_clients=inputs.num_clients, topology=topology)


def meaning(source, inputs, topology=None):
    """The source's result. Where it fails, the example is dropped: failure may vanish."""
    try:
        return interpret(source, inputs, topology)
    except FAILURES:
        assume(False)


def assert_same(source, expected, actual):
    signature = source.type_signature
    found = difference(signature.result if isinstance(signature, FunctionType) else signature, expected, actual)
    assert found is None, found


def calls(term, *uris):
    """The calls of these intrinsics, or of any."""
    found = [each for each in subterms(term) if isinstance(each, Call) and isinstance(each.function, Intrinsic)]
    return [call for call in found if not uris or call.function.uri in uris]
