"""Programs that TFF built give the results that TFF gave."""

import json
from functools import cache, partial, reduce
from pathlib import Path

import numpy as np
import pytest

import rewriter as rw
from rewriter.importers.tff.files import looks_like_tff

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "tff_cases"
CASES = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
ROUNDS = [name for name, case in CASES.items() if case["tff_accepts_as_map_reduce"]]

pytestmark = pytest.mark.usefixtures("shared")


@cache
def loaded(name):
    return rw.load_tff(FOLDER / f"{name}.pb.gz")


def assert_agrees(actual, wanted, type_):
    if isinstance(type_, rw.TensorType):
        assert actual.dtype == type_.dtype
        assert actual.shape == np.shape(wanted)
        if type_.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-7)
        else:
            np.testing.assert_array_equal(actual, wanted)
    elif isinstance(type_, rw.FederatedType) and type_.all_equal:
        assert_agrees(actual, wanted, type_.member)
    else:
        parts = type_.parts if isinstance(type_, rw.StructType) else type_.parts * len(wanted)
        for each in zip(actual, wanted, parts, strict=True):
            assert_agrees(*each)


def assert_runs_agree(name, run):
    for each in CASES[name]["runs"]:
        assert_agrees(run(*each["argument"]), each["result"], loaded(name).type_signature.result)


@pytest.mark.parametrize("name", CASES)
def test_signature(name):
    assert str(loaded(name).type_signature) == CASES[name]["type"]
    assert looks_like_tff((FOLDER / f"{name}.pb.gz").read_bytes()[:1024])


@pytest.mark.parametrize("name", CASES)
def test_interpreted(name):
    assert_runs_agree(name, partial(rw.interpret, loaded(name)))


@pytest.mark.parametrize("name", CASES)
def test_compiled(name):
    assert_runs_agree(name, loaded(name))


@pytest.mark.parametrize("name", ROUNDS)
def test_as_map_reduce_form(name):
    form = rw.mapreduce.get_map_reduce_form_for_computation(loaded(name))

    def run(state, data):
        sent = form.prepare(state)
        updates, *secure = zip(*(form.work(own, sent) for own in data))
        assert not any(len(part) for parts in secure for part in parts)
        halves = updates[: len(updates) // 2], updates[len(updates) // 2 :]
        merged = form.merge(*(reduce(form.accumulate, half, form.zero()) for half in halves))
        return form.update(state, (form.report(merged), *[()] * len(secure)))

    assert_runs_agree(name, run)
