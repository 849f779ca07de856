"""The compiler's speed and memory, as ratios: against TFF, against a smaller program, and against `import numpy`.

python -m benchmarks.compiling [--tff PYTHON]

The flag, or REWRITER_TFF_PYTHON, names the interpreter of an environment that has TFF. Times are CPU seconds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.measuring import ISOLATED, PEERS, ROOT, last_record, resident_mb, show

# Our program, TFF's name for it, its size, and how many times TFF's speed it should compile at.
AGAINST_TFF = [
    ("chain", "chain", 100, 20),
    ("fedavg", "fedavg", 1, 20),
    ("chain", "chain", 1000, 100),
    ("rungs", "diamond", 300, 100),
    ("aggregations", "aggregations", 128, 100),
]
# A program, two sizes, and the most that the larger may take over the smaller.
SCALING = [
    ("chain", 1000, 10_000, 12),
    ("chain", 10_000, 100_000, 12),
    ("rungs", 100, 1000, 12),
    ("rungs", 1000, 10_000, 12),
    ("operations", 10_000, 100_000, 12),
    ("aggregations", 32, 256, 12),
    ("aggregations", 256, 2560, 12),
]
FIRST_COMPILE = "import rewriter as rw; rw.compile(rw.federated_computation(lambda x: rw.federated_sum(x), {}))"


def measure(name, size):
    """The best of a few compilations, as TFF is timed: after a first small one, and without the tracing."""
    import rewriter as rw
    from benchmarks import programs

    rw.compile(programs.chain(1))
    before, program, times = resident_mb(), getattr(programs, name)(size), []
    is_round = name in ("fedavg", "aggregations")
    compiler = rw.mapreduce.get_map_reduce_form_for_computation if is_round else rw.compile
    while len(times) < 2 or (sum(times) < 3 and len(times) < 15):
        start = time.process_time()
        compiler(program)
        times.append(time.process_time() - start)
    return {"cpu_s": min(times), "mb": before and resident_mb() - before}


def ours(name, size):
    return last_record([sys.executable, "-m", "benchmarks.compiling", "--case", name, str(size)], ROOT)


def against_tff(python):
    print("Compiling, against TFF")
    for name, theirs, size, target in AGAINST_TFF:
        seconds = ours(name, size)["cpu_s"]
        if not (python and PEERS.is_dir()):
            print(
                f"  {name} {size:,}: {1000 * seconds:,.1f} ms; TFF not measured, for want of it or of ../shared/peers"
            )
            continue
        other = last_record([*ISOLATED, os.path.abspath(python), "tff_compile.py", f"{theirs}:{size}:on"], PEERS)[
            "cpu_s"
        ]
        what = f"{name} {size:,}: {1000 * seconds:,.1f} ms against {1000 * other:,.0f} ms"
        show(what, {"times as fast": other / seconds}, at_least=target)


def scaling():
    print("Compiling a larger program, over a smaller one")
    for name, small, large, target in SCALING:
        first, second = ours(name, small), ours(name, large)
        ratios = {"time": second["cpu_s"] / first["cpu_s"]}
        if (first["mb"] or 0) > 5:
            ratios["added memory"] = second["mb"] / first["mb"]
        show(f"{name} {large:,} ({second['cpu_s']:.2f} s) over {small:,}", ratios, at_most=target)


def start_up(cache):
    """With bytecode cached in that folder, as it is once a package is installed."""
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}

    def seconds(code):
        timed = f"import time; start = time.perf_counter(); {code}; print(time.perf_counter() - start)"
        return min(
            float(subprocess.check_output([sys.executable, "-c", timed], cwd=ROOT, env=environment)) for _ in range(9)
        )

    numpy = seconds("import numpy")
    print(f"Start-up in wall time, over the {1000 * numpy:.0f} ms of `import numpy`")
    show("`import rewriter`", {"time": seconds("import rewriter") / numpy}, at_most=3)
    first = FIRST_COMPILE.format("rw.FederatedType('float32', rw.CLIENTS)")
    show("that and a first small compilation", {"time": seconds(first) / numpy}, at_most=6)


def main(tff=None):
    against_tff(tff or os.environ.get("REWRITER_TFF_PYTHON"))
    scaling()
    with tempfile.TemporaryDirectory() as cache:
        start_up(cache)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tff", metavar="PYTHON")
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    print(json.dumps(measure(options.case[0], int(options.case[1])))) if options.case else main(options.tff)
