"""Asking Z3, within a limit that counts its steps and not the clock, and what comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import z3

from rewriter.proofs.logic import Expr, Logic

# Some twenty seconds of bit-blasting.
MAX_STEPS = 30_000_000
MAX_MEGABYTES = 2_000
GENERATIONS = 2

# The solver alone never refutes a rule, as its model may be one that no program has. It leaves the rule undecided.
Status = Literal["proved", "refuted", "refused", "undecided", "vacuous", "unknown", "inexpressible", "ill-sorted"]


@dataclass(frozen=True)
class Verdict:
    """`hints` holds what a countermodel gives the rule's variables, for a search on real values to start from."""

    status: Status
    detail: str = ""
    hints: dict[str, Any] = field(default_factory=dict)
    counterexample: str | None = None

    def __bool__(self) -> bool:
        return self.status == "proved"


class Undecided(Exception):
    """The solver reached its limit."""


def model_of(formulas: Sequence[Expr], bits: bool = False) -> Any:
    """A model of the formulas, or None if there is none. With `bits`, floats and bit-vectors become circuits first."""
    solver = _circuits().solver() if bits else z3.SimpleSolver()
    # Z3 would report Ctrl-C as one more unknown, and the run would go on.
    solver.set(rlimit=MAX_STEPS, max_memory=MAX_MEGABYTES, ctrl_c=False)
    for formula in formulas:
        z3.Z3_solver_assert(solver.ctx.ref(), solver.solver, formula.as_ast())
    answer = solver.check()
    if answer == z3.unknown:
        raise Undecided(f"the solver reached its limit ({solver.reason_unknown()})")
    return solver.model() if answer == z3.sat else None


def is_plainly_true(claim: Expr) -> bool:
    return bool(z3.is_true(z3.simplify(claim, max_memory=MAX_MEGABYTES)))


def is_algebra(equations: Sequence[Expr], claim: Expr) -> bool:
    """Whether the claim follows by substituting and multiplying out, which circuits are very slow to do."""
    goal = z3.Goal()
    goal.add(*equations, z3.Not(claim))
    expand = z3.With("simplify", som=True, bv_sort_ac=True, max_memory=MAX_MEGABYTES)
    return all(each.inconsistent() for each in z3.Then("simplify", "solve-eqs", expand)(goal))


def countermodel(logic: Logic, hypotheses: Sequence[Expr], goal: Expr) -> Any:
    """None if the goal follows. Laws are instantiated a generation at a time, as most proofs need only one."""
    model = None
    for generations in range(1, GENERATIONS + 1):
        if logic.instantiate(generations) or generations == 1:
            model = model_of([*logic.facts, *hypotheses, z3.Not(goal)])
            if model is None:
                break
    return model


@cache
def _circuits() -> Any:
    # Splitting a few choices first lets the simplifier see that (-x) * (-x) is x * x, which no circuit shows.
    split = z3.When(z3.Probe("num-exprs") < 30, z3.Tactic("blast-term-ite"))
    blast = z3.Then(
        "simplify", split, "simplify", "propagate-values", "fpa2bv", "propagate-values", "simplify", "bit-blast"
    )
    return z3.Then(blast, z3.Cond(z3.Probe("is-propositional"), z3.Then("aig", "sat"), z3.Tactic("smt")))
