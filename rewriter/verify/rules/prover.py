"""From a rule's text to a verdict."""

from collections.abc import Callable

import z3

from rewriter.compiler.native import new_egraph, parse, put_aside, spare
from rewriter.compiler.rulebook import Rule, RuleError, schema
from rewriter.proofs.scalars import Inexpressible
from rewriter.verify.rules.clauses import clause_of
from rewriter.verify.rules.program_proofs import prove_program_rule
from rewriter.verify.rules.solving import Undecided, Verdict
from rewriter.verify.rules.tensor_proofs import is_about_tensors, prove_tensor_rule


def prove_rule(rule: Rule) -> Verdict:
    try:
        _check_sorts(rule)
    except RuleError as error:
        return Verdict("ill-sorted", str(error).removeprefix(f"{rule.location}: "))

    def proof() -> Verdict:
        clause = clause_of(rule)
        return prove_tensor_rule(clause) if is_about_tensors(clause) else prove_program_rule(clause)

    return guarded(proof)


def guarded(proof: Callable[[], Verdict]) -> Verdict:
    """What cannot be expressed or decided is a failure like any other."""
    try:
        return proof()
    except Inexpressible as error:
        return Verdict("inexpressible", str(error))
    except (Undecided, z3.Z3Exception) as error:
        return Verdict("unknown", str(error))


def _check_sorts(rule: Rule) -> None:
    """Has the engine itself accept the rule."""
    egraph = spare("schema")
    if egraph is None:
        egraph = new_egraph()
        egraph.run_program(*parse(schema()))
    put_aside("schema", egraph)
    egraph.run_program(*parse("(push)"))
    try:
        rule.install(egraph)
    finally:
        egraph.run_program(*parse("(pop)"))
