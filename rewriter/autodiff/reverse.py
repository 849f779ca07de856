"""Reverse mode on inlined terms. A cotangent that is zero is absent, so it costs nothing and meets no infinity."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, MutableMapping
from typing import TypeAlias

from rewriter.autodiff.inlining import Inliner, flatten, select, unflatten, uri_of
from rewriter.language.intrinsics import row_type
from rewriter.language.terms import (
    Call,
    Foreign,
    Lambda,
    Operation,
    Reference,
    Struct,
    Term,
    call_intrinsic,
    intrinsic_operands,
)
from rewriter.language.traversal import Recursion, postorder, trampoline
from rewriter.language.types import StructType, TensorType, leaves
from rewriter.ops.builders import Symbol

_Cotangents: TypeAlias = dict[Term, Symbol]
# The terms that surrounding code computes in any case, and whether each varies smoothly with the parameter.
_Outside: TypeAlias = ChainMap[Term, bool]


def gradient(function: Inliner, loss: Term) -> Term:
    """The gradient of `loss`, a float scalar in the function's body, with respect to the function's parameter."""
    sources = flatten(function.parameter)
    reverse, seed = _Reverse(function), function.b.constant(1, function.b.symbol(loss).dtype)
    found = trampoline(reverse.region([(loss, seed)], ChainMap(dict.fromkeys(sources, True))))
    return unflatten(function.parameter.type_signature, iter(reverse.or_zeros(found, sources)))


class _Reverse:
    def __init__(self, function: Inliner) -> None:
        self._function = function
        self._early: dict[Term, list[Term]] = {}

    def or_zeros(self, cotangents: _Cotangents, terms: Iterable[Term]) -> list[Term]:
        b = self._function.b
        return [(cotangents.get(term) or b.zeros_like(b.symbol(term))).handle for term in terms]

    def region(self, seeds: list[tuple[Term, Symbol]], outside: _Outside) -> Recursion[_Cotangents]:
        """Carries cotangents back through one body, as far as the terms that are computed outside it.

        What only a branch or a loop uses is differentiated inside that, so that it runs only if the original does.
        """
        b, roots = self._function.b, [term for term, _ in seeds]

        def known(term: Term) -> bool:
            return term in outside or term.free <= self._function.captured

        order = postorder(roots, lambda term: () if known(term) else term.children)
        varies: dict[Term, bool] = {}
        for term in order:
            smooth = _holds_floats(term) and not (isinstance(term, Operation) and term.op.derivative is None)
            varies[term] = outside.get(term, False) if known(term) else smooth and any(map(varies.get, term.children))
            if isinstance(term, Call) and not known(term) and term not in self._early:
                self._early[term] = self._inside_every_run(term)
        certain = postorder(roots, lambda term: () if known(term) else self._needs(term))
        here = outside.new_child({term: varies[term] for term in certain if term in varies})

        shares: MutableMapping[Term, list[Symbol]] = defaultdict(list)

        def give(cotangents: Iterable[tuple[Term, Symbol | None]]) -> None:
            for term, cotangent in cotangents:
                if cotangent is not None and (varies.get(term) or outside.get(term)):
                    shares[term].append(self._as_known(cotangent, term))

        give(seeds)
        for term in reversed(order):
            if term in outside or not varies[term]:
                continue
            if isinstance(term, Operation) and term in shares:
                assert term.op.derivative is not None
                operands = map(b.symbol, (term, *term.children))
                found = term.op.derivative(b, b.total(shares.pop(term)), *operands, **dict(term.attributes))
                give(zip(term.children, found))
            elif isinstance(term, Call):
                results = {leaf: b.total(shares.pop(leaf)) for leaf in flatten(term) if leaf in shares}
                if results:
                    give((yield self._call(term, results, here)))
        return {term: b.total(parts) for term, parts in shares.items()}

    def _needs(self, term: Term) -> Iterable[Term]:
        """What computing a term computes in any case."""
        if isinstance(term, Lambda) or term.free <= self._function.captured:
            return ()
        return (*term.children, *self._early.get(term, ()))

    def _inside_every_run(self, call: Call) -> list[Term]:
        """What both branches need, or all the steps of a scan that has some. That is reversed once, outside them."""
        if uri_of(call) == "cond":
            first, second = (postorder(branch.children, self._needs) for branch in intrinsic_operands(call)[1:])
            return list(filter(set(second).__contains__, first))
        if uri_of(call) == "scan":
            xs, _, step = intrinsic_operands(call)
            if any(isinstance(x, TensorType) and x.shape[0] for x in leaves(xs.type_signature)):
                reached = postorder(step.children, lambda term: () if term.free <= step.free else self._needs(term))
                return [term for term in reached if term.free <= step.free]
        return []

    def _call(self, call: Call, results: _Cotangents, outside: _Outside) -> Recursion[list[tuple[Term, Symbol]]]:
        match uri_of(call):
            case "cond":
                return self._cond(call, results, outside)
            case "scan":
                return self._scan(call, results, outside)
            case "while_loop":
                what, advice = "rw.while_loop, whose number of steps is not known before it runs", "use rw.scan"
            case "sequence_at":
                what, advice = "a sequence that a branch or a loop returns", "fold it there"
            case _ if isinstance(call.function, Foreign):
                what, advice = f"the foreign section {call.function.name}", "have it return its own gradient"
            case _:
                what, advice = "a function whose body is not known here", "take the gradient where it is"
        raise TypeError(
            f"rw.grad cannot differentiate through {what}; {advice}, or pass its result to rw.stop_gradient"
        )

    def _cond(self, call: Call, results: _Cotangents, outside: _Outside) -> Recursion[list[tuple[Term, Symbol]]]:
        predicate, *branches = intrinsic_operands(call)
        found = []
        for branch in branches:
            found.append((yield self.region(_seeds(call, branch.children[0], results), outside)))
        used = list({**found[0], **found[1]})
        backward = [Lambda(None, None, Struct(self.or_zeros(each, used))) for each in found]
        return list(zip(used, map(self._function.b.symbol, flatten(call_intrinsic("cond", predicate, *backward)))))

    def _scan(self, call: Call, results: _Cotangents, outside: _Outside) -> Recursion[list[tuple[Term, Symbol]]]:
        """Scans the recorded carries backwards, redoing each step and then reversing it.

        The new carry holds the cotangent of the old one, and running totals for what the step reads from outside.
        """
        b, (xs, init, step) = self._function.b, intrinsic_operands(call)
        assert isinstance(step, Lambda) and step.parameter_name is not None
        if not all(isinstance(leaf, TensorType) for leaf in leaves(init.type_signature)):
            raise TypeError(
                f"rw.grad cannot differentiate through a loop whose state, {init.type_signature}, holds a sequence"
            )
        pair = Reference(step.parameter_name, step.parameter_type)
        carries, rows = flatten(select(pair, 0)), dict(zip(flatten(select(pair, 1)), flatten(xs)))
        finals, starts, nexts = (
            dict(zip(carries, flatten(x))) for x in (select(call, 0), init, select(step.result, 0))
        )
        outputs = [
            each for each in zip(flatten(select(call, 1)), flatten(select(step.result, 1))) if each[0] in results
        ]
        output_rows = [row_type(stack.type_signature) for stack, _ in outputs]
        inside = outside.new_child({carry: _holds_floats(carry) for carry in carries})
        inside.update({row: outside.get(x, False) for row, x in rows.items()})

        # A carry needs a cotangent if the end result gives it one, or a later step does.
        live, needed = None, [carry for carry in carries if finals[carry] in results]
        while live != needed:
            live = needed
            produced = [*(nexts[carry] for carry in live), *(output for _, output in outputs)]
            given = self._function.fresh(StructType([*(carry.type_signature for carry in live), *output_rows]))
            found = yield self.region(list(zip(produced, map(b.symbol, flatten(given)))), inside)
            needed = [carry for carry in carries if carry in live or carry in found]
        assert live is not None
        scanned = [row for row in rows if row in found]
        captured = [term for term in found if pair not in term.free]

        history = select(select(self._function.recording(call), 1), 1)
        sequence = self._flipped(
            Struct([Struct([history, xs]), Struct([results[stack].handle for stack, _ in outputs])])
        )
        start = Struct([*self.or_zeros(results, [finals[carry] for carry in live]), *self.or_zeros({}, captured)])
        state = StructType([term.type_signature for term in (*live, *captured)])
        row = StructType([pair.type_signature, StructType(output_rows)])
        now = self._function.fresh(StructType([state, row]))
        before = flatten(select(now, 0))
        totals = [b.total([b.symbol(total), found[term]]).handle for total, term in zip(before[len(live) :], captured)]
        body: Term = Struct([Struct([*self.or_zeros(found, live), *totals]), Struct(self.or_zeros(found, scanned))])
        body = _let(given, Struct([*before[: len(live)], *flatten(select(select(now, 1), 1))]), body)
        body = _let(pair, select(select(now, 1), 0), body)
        backward = call_intrinsic("scan", sequence, start, Lambda(now.name, now.type_signature, body))

        ends = zip([*(starts[carry] for carry in live), *captured], map(b.symbol, flatten(select(backward, 0))))
        stacks = zip((rows[row] for row in scanned), map(b.symbol, flatten(self._flipped(select(backward, 1)))))
        # After no steps, a stack of rows does not know their sizes.
        return [*ends, *((x, b.reshape_like(g, b.symbol(x)) if None in g.shape[1:] else g) for x, g in stacks)]

    def _as_known(self, cotangent: Symbol, term: Term) -> Symbol:
        """The cotangent, with every size that is known of the term."""
        b = self._function.b
        shape = tuple(size if own is None else own for own, size in zip(cotangent.shape, b.symbol(term).shape))
        return cotangent if shape == cotangent.shape else b.ensure_shape(cotangent, shape=shape)

    def _flipped(self, stacks: Term) -> Term:
        b = self._function.b
        return unflatten(stacks.type_signature, (b.flip(b.symbol(x), 0).handle for x in flatten(stacks)))


def _holds_floats(term: Term) -> bool:
    return not isinstance(term.type_signature, TensorType) or term.type_signature.dtype.kind == "f"


def _seeds(call: Term, body: Term, results: _Cotangents) -> list[tuple[Term, Symbol]]:
    return [(inner, results[outer]) for outer, inner in zip(flatten(call), flatten(body)) if outer in results]


def _let(name: Reference, value: Term, body: Term) -> Term:
    return Call(Lambda(name.name, name.type_signature, body), value)
