"""The obligations of a rule on tensors: in each case the dtype, the shape and every element stay, and nothing fails."""

import re
from collections.abc import Iterator
from typing import Any

import z3

from rewriter.compiler.spelling import read_shape, spell_shape
from rewriter.language.types import DTYPES
from rewriter.ops import OPS
from rewriter.proofs.indices import Permutation, Shape
from rewriter.proofs.logic import FALSE, TRUE, Expr, all_of
from rewriter.proofs.scalars import MACHINE, Inexpressible
from rewriter.proofs.tensors import MEANINGS, SPECIALS, IllTyped, Tensor, Tensors, Word, elementwise_names
from rewriter.verify.rules.cases import Case, cases, describe, in_table, is_table, roles_of
from rewriter.verify.rules.clauses import ARITHMETIC, COMPARISONS, Clause, Form, Pattern, Variable, read_schema
from rewriter.verify.rules.solving import Verdict, countermodel, is_plainly_true, model_of

# Up to here it is as quick to take the cases one by one.
_FEW_CASES = 13


def is_about_tensors(clause: Clause) -> bool:
    operands = [form.arguments[2] for form in clause.forms() if form.head == "Other"]
    roles = roles_of(clause, MEANINGS)
    for form in clause.forms():
        if form.head == "Pair" and form in operands:
            operands += form.arguments
        elif form.head == "Pair" or not (form.head in MEANINGS or is_table(form) or not form.head[0].isalpha()):
            return False
    derives_known = any(conclusion.head == "Known" for conclusion in clause.conclusions)
    return not derives_known and not any("operation" in each for each in roles.values())


def choices_for(clause: Clause) -> dict[Variable, list[str]]:
    words = {"dtype": list(DTYPES), "unary": elementwise_names(1), "binary": elementwise_names(2)}
    words["special"] = list(SPECIALS)
    return {variable: words[roles[0]] for variable, roles in roles_of(clause, MEANINGS).items() if roles[0] in words}


def prove_tensor_rule(clause: Clause) -> Verdict:
    prover = _Prover(clause)
    typed = [case for case in cases(clause, choices_for(clause)) if prover.admits(case)]
    witness = next(filter(prover.satisfiable, typed), None)
    if witness is None:
        return Verdict("vacuous", "no well-typed term matches its left side and meets its premises")
    # One proof that knows nothing of the operations serves each case in which they cannot fail.
    safe = [case for case in typed if not any(word in OPS and OPS[str(word)].can_fail for word in case.values())]
    uniform = len(safe) > _FEW_CASES and prover.is_uniform(safe[0]) and prover.refute(safe[0], opaque=True) is None
    # The narrowest dtypes come first, as the solver is quickest there.
    for case in sorted(typed, key=lambda case: sum(DTYPES[str(x)].itemsize for x in case.values() if x in DTYPES)):
        if (failure := prover.refute(case, elements=not (uniform and case in safe))) is not None:
            return failure
    if not prover.satisfiable(witness):
        return Verdict("vacuous", "the lemmas that its right side brings in have no model")
    return Verdict("proved", f"in {len(typed)} case{'s' * (len(typed) > 1)}, at any rank and size")


class _Prover:
    def __init__(self, clause: Clause) -> None:
        self.clause, self.t, self.roles = clause, Tensors(), roles_of(clause, MEANINGS)
        # Sizes are best integers to the solver, and a Number's value is best a bit-vector.
        sized = any({"axis", "size"} & set(MEANINGS[f.head].roles) for f in clause.forms() if f.head in MEANINGS)
        self.integer = z3.IntSort() if sized else z3.BitVecSort(64)
        self.proved: dict[tuple[int, ...], Any] = {}
        self.permutations: dict[str, Permutation] = {}

    def admits(self, case: Case) -> bool:
        try:
            return self._left(case, False) is not FALSE
        except IllTyped:
            return False

    def is_uniform(self, case: Case) -> bool:
        """Whether cases differ only in which operations they apply: not in what a number may be, or in what fails."""
        forms = list(self.clause.forms())
        can_fail = any(x in OPS and OPS[str(x)].can_fail for form in forms for x in form.arguments)
        any_number = any(form.head == "Number" and not isinstance(form.arguments[1], int) for form in forms)
        return not can_fail and not any_number and set(case) <= set(choices_for(self.clause))

    def satisfiable(self, case: Case) -> bool:
        hypotheses = [self._left(case, False), *(self.values[x].works for x in self._rewritten())]
        hypotheses += [*self.t.hazard_facts(), *self.t.case_facts]
        return countermodel(self.t, hypotheses, FALSE) is not None

    def refute(self, case: Case, opaque: bool = False, elements: bool = True) -> Verdict | None:
        premises = self._left(case, opaque)
        self.t.on_left, self.matched = False, set(self.values)
        for conclusion in self.clause.conclusions:
            for complaint, given, goal in self._goals(conclusion, elements):
                model = self._countermodel(all_of(premises, given), goal, about_elements="element" in complaint)
                if model is not None:
                    return Verdict(
                        "refuted", f"{complaint}{' where ' * bool(case)}{describe(case)}", self._hints(model)
                    )
        return None

    def _rewritten(self) -> Iterator[Pattern]:
        for conclusion in self.clause.conclusions:
            sides = [side for side in conclusion.arguments if isinstance(self.values.get(side), Tensor)]
            yield from sides[: conclusion.head == "="]

    def _left(self, case: Case, opaque: bool) -> Expr:
        self.case, self.values = case, dict[Pattern, Any]()
        self.t.begin_case(opaque)
        for term in self.clause.matched:
            self._value(term)
        equations = [premise for premise in self.clause.premises if premise.head == "="]
        facts = [self._premise(premise) for premise in self.clause.premises if premise.head != "="]
        # Elements can be read only once every dtype is known.
        claims = [self._equation(*premise.arguments) for premise in equations]
        premises = all_of(*facts, *(claim() for claim in claims), *self.t.invariants)
        self.t.invariants = []
        return premises

    def _premise(self, fact: Form) -> Expr:
        if fact.head != "!=":
            return TRUE if is_table(fact) else self._value(fact)
        a, b = self._sides(*fact.arguments)
        if isinstance(a, Shape):
            return z3.Not(self.t.same_shape(a, b))
        # Two classes that the e-graph has not merged may be equal all the same.
        return TRUE if isinstance(a, Tensor | Permutation) else a != b

    def _sides(self, first: Pattern, second: Pattern) -> list[Any]:
        role = next((self.roles[side][0] for side in (first, second) if side in self.roles), "")
        return [self._value(side, role) for side in (first, second)]

    def _equation(self, first: Pattern, second: Pattern) -> Any:
        t, (a, b) = self.t, self._sides(first, second)
        if isinstance(a, Tensor):
            t.unify(a.dtype, b.dtype)
            index = t.index_named("goal")
            alike = t.same_shape(a.shape, b.shape), t.inside(a.shape, t.own(a.shape, index))
            return lambda: z3.And(
                a.works == b.works,
                z3.Implies(a.works, z3.And(alike[0], z3.Implies(alike[1], a.element(index) == b.element(index)))),
            )
        same = t.same_shape if isinstance(a, Shape) else t.same_permutation if isinstance(a, Permutation) else None
        return lambda: same(a, b) if same else a == b

    def _goals(self, conclusion: Form, elements: bool) -> Iterator[tuple[str, Expr, Expr]]:
        """For each: what is wrong if it fails, what may be assumed for it, and the goal."""
        t, left, right = self.t, None, None
        try:
            if is_table(conclusion):
                right = z3.BoolVal(in_table(conclusion, self.case))
            elif conclusion.head != "=":
                right = self._value(conclusion)
            else:
                # The left side is the one that was matched, whichever way round the union is written.
                first, second = sorted(conclusion.arguments, key=lambda side: side not in self.matched)
                left = self._value(first)
                if isinstance(left, Tensor) and first not in self.matched:
                    yield "a side can fail, and neither was matched", TRUE, left.works
                right = self._value(second)
                if isinstance(left, tuple) or isinstance(right, tuple):
                    raise Inexpressible("it equates a struct with something else")
                if isinstance(left, Tensor):
                    t.unify(left.dtype, right.dtype)
        except IllTyped:
            yield "the right side is ill-typed, or has another dtype", getattr(left, "works", TRUE), FALSE
            return
        yield "a number on the right side is out of range", getattr(left, "works", TRUE), all_of(*t.invariants)
        if isinstance(left, Permutation):
            one_rank = left.length is None or right.length is None or left.length == right.length
            yield "the axes differ", TRUE, all_of(one_rank, t.same_permutation(left, right))
        elif isinstance(left, Tensor):
            yield "the right side can fail where the left does not", left.works, right.works
            yield "the shapes differ", left.works, t.same_shape(left.shape, right.shape)
            if elements:
                index = t.index_named("goal")
                given = all_of(left.works, t.inside(left.shape, index))
                yield "an element differs", given, left.element(index) == right.element(index)
        elif z3.is_bool(right):
            yield f"{conclusion} need not hold", TRUE, right

    def _countermodel(self, given: Expr, goal: Expr, about_elements: bool) -> Any:
        key = given.get_id(), goal.get_id()
        if goal is TRUE or (key in self.proved and not self.t.hazards) or is_plainly_true(goal):
            return None
        hypotheses = [given, *self.t.hazard_facts()]
        hypotheses += self.t.case_facts if about_elements or self.t.hazards else []
        if about_elements and not self.t.case_facts and not self.t.opaque:
            # Each tensor is read once, so this is a question about scalars.
            scalar = [each for each in _conjuncts(given) if not _mentions_sizes(each)]
            if model_of([*scalar, z3.Not(goal)], bits=True) is None:
                return None
        model = countermodel(self.t, hypotheses, goal)
        if model is None and not about_elements:
            self.proved[key] = given, goal
        return model

    def _hints(self, model: Any) -> dict[str, Any]:
        hints: dict[str, Any] = {variable.name: word for variable, word in self.case.items()}
        for variable in self.roles:
            value = self.values.get(variable)
            if isinstance(value, Tensor) and self.t.reads[variable.name][1] and not self.t.opaque:
                dtype, read = value.dtype.root.name, next(iter(self.t.reads[variable.name][1].values()))
                if dtype not in (None, "str"):
                    hints[variable.name] = MACHINE.to_numpy(model.eval(read, True), DTYPES[str(dtype)])
            elif z3.is_bv(value):
                hints[variable.name] = model.eval(value, True).as_signed_long()
        return hints

    def _value(self, pattern: Pattern, role: str = "") -> Any:
        if isinstance(pattern, int | str):
            return self._literal(pattern, role)
        if pattern in self.case:
            word = self._literal(self.case[pattern], role)
            if isinstance(word, str):
                word = Word(word)
                word.origin = str(pattern)
            return word
        if pattern not in self.values:
            self.values[pattern] = self._form(pattern) if isinstance(pattern, Form) else self._variable(pattern)
        if isinstance(pattern, Variable) and role and _kind(role) != _kind(self.roles[pattern][0]):
            raise Inexpressible(f"{pattern} is used both as {self.roles[pattern][0]} and as {role}")
        return self.values[pattern]

    def _literal(self, value: int | str, role: str) -> Any:
        if role in ("shape", "order"):
            text = str(value)
            self.t.require(bool(re.fullmatch(r"\[(\d+(,\d+)*)?\]", text)) and spell_shape(read_shape(text)) == text)
            sizes = read_shape(text)
            self.t.require(role == "shape" or sorted(sizes) == list(range(len(sizes))))
            return self.t.literal_shape(sizes) if role == "shape" else self.t.literal_permutation(sizes)
        if role == "key":
            raise Inexpressible(f"the number {value} stands for something else in each program")
        return z3.IntVal(value) if role in ("axis", "size") else value

    def _variable(self, variable: Variable) -> Any:
        name, role = variable.name, self.roles.get(variable, [""])[0]
        if role in ("tensor", "operands"):
            return self.t.variable(name)
        if role in ("axes", "order"):
            return self.permutations.get(name) or self.permutations.setdefault(name, self.t.any_permutation(name))
        if role in ("shape", "key"):
            return self.t.shape_named(name) if role == "shape" else name
        number = z3.Const(name, self.integer)
        self.t.require(z3.is_bv(number) or z3.And(number >= -(2**63), number < 2**63))
        return number

    def _form(self, form: Form) -> Any:
        if form.head in MEANINGS:
            roles, meaning = MEANINGS[form.head]
            arguments = [self._value(argument, role) for argument, role in zip(form.arguments, roles)]
            self.t.require(not any(isinstance(x, tuple) and role == "tensor" for x, role in zip(arguments, roles)))
            sizes = [role in ("axis", "size") and isinstance(x, int) for x, role in zip(arguments, roles)]
            return meaning(self.t, *(z3.IntVal(x) if size else x for x, size in zip(arguments, sizes)))
        numbers = [self._value(argument) for argument in form.arguments]
        if (
            len(numbers) != 2
            or form.head not in (*ARITHMETIC, *COMPARISONS)
            or any(isinstance(n, str) for n in numbers)
        ):
            known = "has no meaning in proofs/" if form.head in read_schema().columns else "is not known to the prover"
            raise Inexpressible(f"{form.head} {known}")
        if form.head in COMPARISONS:
            return COMPARISONS[form.head](*numbers)
        # An i64 that overflows stops the engine on the right side, and fails to match on the left.
        result = ARITHMETIC[form.head](*numbers)
        if z3.is_bv(result):
            wide = [n if isinstance(n, int) else z3.SignExt(64, n) for n in numbers]
            self.t.require(ARITHMETIC[form.head](*wide) == z3.SignExt(64, result))
        else:
            self.t.require(all_of(result >= -(2**63), result < 2**63))
        return result


def _kind(role: str) -> str:
    return {"operands": "tensor", "axis": "whole", "size": "whole"}.get(role, role)


def _conjuncts(formula: Expr) -> list[Expr]:
    return [x for part in formula.children() for x in _conjuncts(part)] if z3.is_and(formula) else [formula]


def _mentions_sizes(formula: Expr) -> bool:
    return bool(re.search(r"every!|rank of| works", formula.sexpr()))
