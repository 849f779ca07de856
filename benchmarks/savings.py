"""The operations that rules/optimize/ saves on the examples, against Config(optimize=False).

python -m benchmarks.savings

Both sides have their calls inlined, their equal work shared and their unused work dropped. An operation counts once
in each section that holds it, however often a loop runs it.
"""

import runpy
from collections import Counter
from pathlib import Path

import numpy as np

import rewriter as rw
from rewriter.language.terms import subterms

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"

COMPUTATIONS = {
    "analytics": lambda names: names["build_analysis"](np.array(["EWR", "JFK", "LGA"])),
    "fedavg": lambda names: names["build_process"]().next._source(),
    "flights": lambda names: names["delays"],
    "kmeans": lambda names: names["cluster"],
    "private_fedavg": lambda names: names["one_round"]._source(),
}


def operations(comp, optimize):
    term = rw.compile(comp, rw.Config(optimize=optimize)).term
    sections = [each for each in subterms(term) if isinstance(each, rw.Section)]
    return Counter(each.op.name for section in sections for each in subterms(section) if isinstance(each, rw.Operation))


def show(name, plain, optimised):
    before, after = plain.total(), optimised.total()
    print(f"{name:16}{before:8}{after:11}{1 - after / before:8.1%}")


def main():
    print(f"{'example':16}{'plain':>8}{'optimised':>11}{'saved':>8}")
    all_plain, all_optimised = Counter(), Counter()
    for name, find in COMPUTATIONS.items():
        comp = find(runpy.run_path(str(EXAMPLES / f"{name}.py")))
        plain, optimised = operations(comp, False), operations(comp, True)
        show(name, plain, optimised)
        all_plain += plain
        all_optimised += optimised
    show("all", all_plain, all_optimised)
    all_optimised.subtract(all_plain)
    print("\nby operation:", ", ".join(f"{name} {n:+}" for name, n in reversed(all_optimised.most_common()) if n))


if __name__ == "__main__":
    main()
