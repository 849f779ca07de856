"""The aggregation theorem: given the laws of zero, accumulate and merge, every topology gives one result.

`total(xs)` accumulates a list of clients one by one from zero. A topology builds its root from zero, by accumulating a
client and by merging two states. The laws are used only of states that can be reached in that way.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import z3

from rewriter.proofs.logic import Expr


class Step(NamedTuple):
    name: str
    hypotheses: list[Expr]
    goal: Expr


def laws(
    zero: Expr, accumulate: Callable[..., Expr], merge: Callable[..., Expr], x: Expr, *states: Expr
) -> dict[str, Expr]:
    """Each law, of one item and three states."""
    a, b, c = states
    return {
        "zero is an identity": z3.And(merge(a, zero) == a, merge(zero, a) == a),
        "merge is associative": merge(merge(a, b), c) == merge(a, merge(b, c)),
        "merge is commutative": merge(a, b) == merge(b, a),
        "merging agrees with accumulating": accumulate(a, x) == merge(a, accumulate(zero, x)),
    }


def theorem() -> tuple[dict[str, Expr], list[Step]]:
    """The laws, and the steps of two inductions and a corollary that follow from them."""
    state, item, list_ = map(z3.DeclareSort, ("State", "Item", "List"))
    zero, x, empty = z3.Const("zero", state), z3.Const("x", item), z3.Const("empty", list_)
    accumulate, merge = z3.Function("accumulate", state, item, state), z3.Function("merge", state, state, state)
    total, append = z3.Function("total", list_, state), z3.Function("append", list_, item, list_)
    join = z3.Function("join", list_, list_, list_)
    xs, ys, before, after = z3.Consts("xs ys before after", list_)
    left, right = z3.Consts("left right", state)

    # `total` and `join`, by recursion on the last client.
    defined = [total(empty) == zero, join(xs, empty) == xs, join(xs, append(ys, x)) == append(join(xs, ys), x)]
    defined += [total(append(each, x)) == accumulate(total(each), x) for each in (xs, ys, join(xs, ys))]

    def splits(a: Expr, b: Expr) -> Expr:
        return total(join(a, b)) == merge(total(a), total(b))

    def around(middle: Expr) -> Expr:
        return total(join(join(before, middle), after))

    orders = join(xs, ys), join(ys, xs)
    lemma = [splits(xs, ys), splits(ys, xs)]
    lemma += [each for middle in orders for each in (splits(before, middle), splits(join(before, middle), after))]
    subtrees = [*defined, left == total(xs), right == total(ys)]
    steps = [
        Step("the total of two lists is the merge of their totals: base", defined, splits(xs, empty)),
        Step("the same: step", [*defined, splits(xs, ys)], splits(xs, append(ys, x))),
        Step("a topology's state is the total of its clients: base", defined, zero == total(empty)),
        Step("the same: accumulating", subtrees, accumulate(left, x) == total(append(xs, x))),
        Step("the same: merging", [*subtrees, splits(xs, ys)], merge(left, right) == total(join(xs, ys))),
        Step("neighbours can change places, so order is free", lemma, around(orders[0]) == around(orders[1])),
    ]
    reachable = [total(xs), total(ys), total(join(xs, ys)), merge(total(xs), total(ys)), accumulate(zero, x)]
    instances = [laws(zero, accumulate, merge, x, *states) for states in itertools.product(reachable, repeat=3)]
    return {name: z3.And([each[name] for each in instances]) for name in instances[0]}, steps
