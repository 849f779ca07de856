"""What `save` writes, `load` gives back; anything else is refused with its name and the cause."""

import dataclasses
import hashlib
import json
import os
import random
import re
import struct
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given

import rewriter as rw
from rewriter import strategies
from rewriter.formats.archive import MAGIC
from rewriter.language.limits import LimitError
from rewriter.language.terms import Foreign

HEADER = struct.Struct("<12sIQQ")
FIXTURE = Path(__file__).with_name("version_1.rw")
# Every kind of row that the format has.
EVERYTHING = """(arg:<scale=float32@SERVER,data={int32[?]*}@CLIENTS> -> (let
  weights=float64[2](0.5,-0.0),
  total=federated_sum(federated_map(
    section(s -> sequence_reduce(s,0,(p -> add(p[0],sum(p[1],axes=[0],keepdims=false))))),
    arg.data
  ))
in <total=total,scale=arg.scale,rest=( -> <weights,str[2]("é","b"),bool[2](true,false)>)()>))"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.rw"


def sealed(tables, tensors=b""):
    tables = tables if isinstance(tables, bytes) else json.dumps(tables).encode()
    body = HEADER.pack(MAGIC, 1, len(tables), len(tensors)) + tables + tensors
    return body + hashlib.sha256(body).digest()


def unsealed(content):
    size = HEADER.unpack_from(content)[2]
    return json.loads(content[HEADER.size : HEADER.size + size]), content[HEADER.size + size : -32]


@given(term=strategies.programs())
def test_drawn_terms_come_back(tmp_path_factory, term):
    path = tmp_path_factory.getbasetemp() / "drawn.rw"
    rw.save(term, path)
    assert rw.load(path) is term


def test_a_deep_shared_term_comes_back(path):
    term = rw.parse("(x:float32)")
    for _ in range(5000):
        term = rw.Operation("add", term, term)
    rw.save(term, path)
    assert rw.load(path) is term


def test_version_1_still_loads_and_is_still_written(path):
    comp = rw.load(FIXTURE)
    assert comp.term is rw.parse(EVERYTHING)
    result = rw.interpret(comp, 2.0, [[[1, 2], [3]], [[4]]])
    assert (comp.name, result.total, result.scale, list(result.rest[1])) == ("everything", 10, 2.0, ["é", "b"])
    rw.save(comp, path)
    assert path.read_bytes() == FIXTURE.read_bytes()


def traced():
    @dataclasses.dataclass
    class Box:
        value: float

    @rw.federated_computation(rw.FederatedType(np.float32, rw.CLIENTS))
    def total(values):
        result = rw.federated_sum(rw.federated_map(lambda x: x * 2, values))
        return {"list": [result], "tuple": (result,), "named": namedtuple("Pair", "a")(result), "box": Box(result)}

    return total


def test_containers_and_names_survive(path):
    rw.save(traced(), path)
    loaded = rw.load(path)
    result = loaded(values=[1.0, 2.0])
    assert loaded.name == "total"
    assert result == {"list": [6], "tuple": (6,), "named": (6,), "box": (6,)}
    assert result["named"].a == result["box"].value == 6


def test_the_same_program_gives_the_same_bytes(path, tmp_path):
    rw.save(traced(), path)
    rw.save(traced(), tmp_path / "again")
    rw.save(rw.load(path), tmp_path / "loaded")
    assert path.read_bytes() == (tmp_path / "again").read_bytes() == (tmp_path / "loaded").read_bytes()


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    foreign = Foreign(abs, rw.FunctionType(np.float32, np.float32), "model")
    with pytest.raises(
        ValueError, match=r"cannot save .*program\.rw: the foreign section 'model' is a Python function"
    ):
        rw.save(foreign, path)
    with pytest.raises(TypeError, match="a computation, a term or a form, and then a path"):
        rw.save(path, traced())
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space left on device: .*program\.rw"):
        rw.save(traced(), path)
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, b"old")]


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links and permission bits")
def test_saving_follows_a_link_and_keeps_permissions(path, tmp_path):
    path.touch(0o600)
    (tmp_path / "link").symlink_to(path)
    rw.save(traced(), tmp_path / "link")
    assert (rw.load(path).name, path.stat().st_mode & 0o777) == ("total", 0o600)


def test_every_cut_and_every_changed_byte_is_refused(path):
    rw.save(rw.parse("(x:int32 -> <x,1>)"), path)
    content = path.read_bytes()
    for at in range(len(content)):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"cannot load .*program\.rw: it "):
                rw.load(path)


def tables(types, terms):
    return sealed({"kind": "term", "fields": {"term": ["term", 0]}, "types": types, "terms": terms})


INT = ["tensor", "int32", [], []]
REFUSED = {
    "it is not a file that rw.save wrote": b"(x:int32 -> x)",
    "format version 2, and this release reads version 1; upgrade": HEADER.pack(MAGIC, 2, 0, 0),
    "checksum does not match": tables([], []) + b"more",
    "term 1 is not valid: only a function can be called": tables([INT], [["reference", "x", 0, []], ["call", [0]]]),
    "it refers to row 0, which is not above it": tables([], [["struct", [None], [0]]]),
    "it refers to row -1": tables([INT], [["reference", "x", -1, []]]),
    'the format has no ["foreign", "os.system"]': tables([], [["foreign", "os.system", []]]),
    "it needs 4,000,000,000,000 bytes": tables([["tensor", "int32", [10**12], []]], [["literal", 0, []]]),
    "it holds a 'Pickle'": sealed({"kind": "Pickle", "fields": {}, "types": [], "terms": []}),
}
TOO_LARGE = {
    "bytes of tables, and the limit is": HEADER.pack(MAGIC, 1, 2**60, 0),
    "bytes of tensors, and the limit is": HEADER.pack(MAGIC, 1, 0, 2**60),
    "nested too deeply": sealed(b"[" * 200_000),
    "nested more than 64 deep": tables([INT, *(["sequence", [i]] for i in range(100))], []),
    "more than 1,000,000 parts": tables([INT, *(["struct", [None, None], None, [i, i]] for i in range(50))], []),
}


@pytest.mark.parametrize("message", REFUSED | TOO_LARGE)
def test_refusals(path, message):
    path.write_bytes((REFUSED | TOO_LARGE)[message])
    with pytest.raises(LimitError if message in TOO_LARGE else ValueError, match=r"\.rw: .*" + re.escape(message)):
        rw.load(path)


def test_altered_tables_with_a_right_checksum_load_or_are_refused(path):
    generator, refused = random.Random(0), 0
    replacements = [None, True, -1, 0, 1, 7, 2**70, 1.5, "", "x", "sum", [], [0], [None], [[0]], {}, {"axes": "z"}]
    for _ in range(750):
        content, tensors = unsealed(FIXTURE.read_bytes())
        holder, key = content, generator.choice(["types", "terms", "terms", "terms", "fields"])
        while isinstance(holder[key], list | dict) and holder[key] and generator.random() < 0.9:
            holder = holder[key]
            key = generator.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = generator.choice(replacements)
        path.write_bytes(sealed(content, tensors))
        try:
            loaded = rw.load(path)
        except ValueError:
            refused += 1
        else:
            assert rw.parse(str(loaded)) is loaded.term
    assert 500 < refused < 750


ROUND = """(arg:<state=int32@SERVER,data={int32}@CLIENTS> -> (let
  sent=federated_map((p -> add(p[0],p[1])),federated_zip_at_clients(<federated_broadcast(arg.state),arg.data>))
in RESULT))"""
SUMS = "<federated_sum(sent),federated_secure_sum(sent,100)>"


@pytest.mark.parametrize(
    ("kind", "result", "expected"),
    [("map_reduce", SUMS, (23, 23)), ("distribute_aggregate", SUMS, (23, 23)), ("broadcast", "sent", [11, 12])],
)
def test_forms_come_back(path, tmp_path, kind, result, expected):
    form = getattr(rw.mapreduce, f"get_{kind}_form_for_computation")(rw.parse(ROUND.replace("RESULT", result)))
    rw.save(form, path)
    loaded = rw.load(path)
    assert type(loaded) is type(form)
    assert getattr(rw.mapreduce, f"get_computation_for_{kind}_form")(loaded)(state=10, data=[1, 2]) == expected
    rw.save(loaded, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()

    content, tensors = unsealed(path.read_bytes())
    first, second = [name for name, value in content["fields"].items() if value[0] == "computation"][:2]
    for wrong in (content["fields"][first], "text", None):
        path.write_bytes(sealed(content | {"fields": content["fields"] | {second: wrong}}, tensors))
        with pytest.raises(ValueError, match=r"cannot load .*program\.rw"):
            rw.load(path)


def test_the_sections_of_a_loaded_form_run_without_compiling(tmp_path, monkeypatch):
    one_round = rw.parse("(x:<int32@SERVER,{int32}@CLIENTS> -> <federated_sum(x[1]),x[0]>)")
    rw.save(rw.mapreduce.get_map_reduce_form_for_computation(one_round), tmp_path / "form.rw")
    monkeypatch.setattr("rewriter.api.computation.canonical_form", None)
    form = rw.load(tmp_path / "form.rw")
    upload, *_ = form.work(5, form.prepare(1))
    total = form.report(form.merge(form.zero(), form.accumulate(form.zero(), upload)))
    assert tuple(form.update(1, (total, (), (), ()))) == (5, 1)
