"""Rounds of real networks, imported from PyTorch, as ratios against loops written by hand.

python -m benchmarks.networks [PART ...]

A part is a round's name, `memory`, `minibatches` or `gpu`. The rounds and their peers are in ../shared/peers. JAX is a
peer where it is installed; `lora` needs transformers and peft, and `resnet` transformers.
"""

import importlib.util
import math
import os
import shutil
import sys
from functools import partial

from benchmarks.measuring import PEERS, ROOT, in_turns, last_record, show

ROUNDS = ("mlp", "clipped", "cnn", "lstm", "transformer")
LARGE = {"lora": ("transformers", "peft"), "resnet": ("transformers",)}


def has(*modules):
    return all(map(importlib.util.find_spec, modules))


def case(*arguments, prefix=()):
    return last_record([*prefix, sys.executable, "-m", "benchmarks.networks_cases", *arguments], ROOT)


def peers_of(name):
    runners = ["torch_loop"]
    if has("jax") and name in ROUNDS:
        # All clients at once would not fit in memory for the others.
        runners += ["jax_loop", *["jax_vmap"] * (name not in ("clipped", "cnn"))]
    peers = {runner: partial(case, name, runner) for runner in runners}
    # A loop of small steps can be quicker on one core than on all.
    if name in ("mlp", "clipped") and shutil.which("taskset"):
        one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
        peers |= {f"{runner} on one core": partial(case, name, runner, prefix=one_core) for runner in runners[:2]}
    return peers


def times_as_fast(ours, peers, target):
    for name, other in peers.items():
        if not math.isclose(ours["checksum"], other["checksum"], rel_tol=1e-3):
            raise AssertionError(f"the change's norm is {ours['checksum']}, but {name}'s is {other['checksum']}")
    print("  " + "; ".join(f"{name} {1000 * x['wall_s']:,.0f} ms" for name, x in {"rewriter": ours, **peers}.items()))
    best = min(peers, key=lambda name: peers[name]["wall_s"])
    show(f"times as fast as {best}", {"rewriter": peers[best]["wall_s"] / ours["wall_s"]}, at_least=target)


def memory(ours, loop):
    if loop["rss_mb"]:
        what = f"peak memory, over the PyTorch loop's {loop['rss_mb']:,.0f} MB"
        show(what, {"rewriter": ours["rss_mb"] / loop["rss_mb"]}, at_most=1.5)


def one_round(name):
    print(name)
    if not has(*LARGE.get(name, ())):
        print(f"  not measured, for want of {' or '.join(LARGE[name])}")
        return
    peers = in_turns({"rewriter": partial(case, name, "rewriter"), **peers_of(name)})
    ours = peers.pop("rewriter")
    times_as_fast(ours, peers, None if name == "resnet" else 1)
    memory(ours, peers["torch_loop"])
    show("seconds to import, trace and compile", {"rewriter": ours["build_s"]}, at_most=15 if name in LARGE else 5)


def many_clients():
    for name in ROUNDS:
        print(f"{name}, ten times the clients")
        memory(case(name, "rewriter", "10"), case(name, "torch_loop", "10"))


def gpu():
    import torch

    for name in ROUNDS if torch.cuda.is_available() else ():
        print(f"{name}, ten times the clients, on {torch.cuda.get_device_name()}")
        times_as_fast(case(name, "rewriter_cuda", "10"), {"torch_cuda": case(name, "torch_cuda", "10")}, 3)


def minibatches():
    record = last_record([sys.executable, "-m", "benchmarks.minibatches"], ROOT)
    for order, seconds in record.items():
        print(f"minibatches, {order}: the plain loop takes {1000 * seconds['plain']:.1f} ms")
        for style, target in ("default", 5), ("no native", 1):
            show("times as fast", {style: seconds["plain"] / seconds[style]}, at_least=target)


def main(*parts):
    if not (PEERS.is_dir() and has("torch")):
        print("  not measured, for want of PyTorch or ../shared/peers")
        return
    others = {"memory": many_clients, "minibatches": minibatches, "gpu": gpu}
    for part in parts or (*ROUNDS, *LARGE, *others):
        others[part]() if part in others else one_round(part)


if __name__ == "__main__":
    main(*sys.argv[1:])
