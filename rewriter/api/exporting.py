"""Exporting: the sections of a form as ONNX models."""

import os
from typing import Any

from rewriter.api import forms
from rewriter.api.compiling import consolidate_and_extract_local_processing
from rewriter.api.computation import Computation, to_computation
from rewriter.compiler.plan import homes
from rewriter.extras import require
from rewriter.language.program import Program
from rewriter.language.terms import Lambda, Section, Term
from rewriter.language.types import CLIENTS, SERVER

# Each kind of secure sum: the value that a client gives, the bound on it, and the total that the server gets.
_SECURE_SUMS = {
    kind: {"summand": f"{kind}_summand", "bound": kind, "total": f"{kind}_total"}
    for kind in ("bitwidth", "max_input", "modulus")
}
_SUMMANDS, _TOTALS = (tuple(names[role] for names in _SECURE_SUMS.values()) for role in ("summand", "total"))

# Where each section runs, and the values that it takes and gives.
_MAP_REDUCE: dict[str, tuple[Any, ...]] = {
    "prepare": ("server", "state", "broadcast"),
    "work": ("clients", ("data", "broadcast", "position"), ("upload", *_SUMMANDS)),
    "zero": ("aggregators", (), "accumulator"),
    "accumulate": ("aggregators", ("accumulator", "upload"), "accumulator"),
    "merge": ("aggregators", ("accumulator", "other_accumulator"), "accumulator"),
    "report": ("server", "accumulator", "aggregate"),
    "secure_sum_bitwidth": ("server", (), "bitwidth"),
    "secure_sum_max_input": ("server", (), "max_input"),
    "secure_modular_sum_modulus": ("server", (), "modulus"),
    "update": ("server", ("state", ("aggregate", *_TOTALS)), ("state", "output")),
}
_BROADCAST: dict[str, tuple[Any, ...]] = {
    "compute_server_context": ("server", "state", "broadcast"),
    "client_processing": ("clients", ("broadcast", "data", "position"), "output"),
}


def export_onnx(
    program_or_form: Program | Term | forms.MapReduceForm | forms.DistributeAggregateForm | forms.BroadcastForm,
    directory: str | os.PathLike[str],
) -> None:
    """Writes one ONNX model for each section of a form, and `manifest.json`, into a folder that is new or empty.

    A round is split into its MapReduceForm first, and local work is one section. A section that is foreign, or that
    ONNX cannot express, raises a ValueError that names it, and nothing is written.
    """
    require("onnx", "export_onnx")
    from rewriter.formats.onnx.folder import Part, write_folder

    form = _form_of(program_or_form)
    if isinstance(form, Computation):
        places = homes(form.type_signature.result)
        runs_at = "clients" if CLIENTS in places else "server" if SERVER in places else "anywhere"
        write_folder(directory, [Part("section", _compiled(form), runs_at, "input", "output")], form="section")
        return
    wiring = _MAP_REDUCE if isinstance(form, forms.MapReduceForm) else _BROADCAST
    parts = [Part(name, _compiled(getattr(form, name)), *wired) for name, wired in wiring.items()]
    facts = {"secure_sums": _SECURE_SUMS} if wiring is _MAP_REDUCE else {}
    write_folder(directory, parts, form=type(form).__name__, **facts)


def _form_of(given: Any) -> forms.MapReduceForm | forms.BroadcastForm | Computation:
    if isinstance(given, forms.MapReduceForm | forms.BroadcastForm):
        return given
    if isinstance(given, forms.DistributeAggregateForm):
        given = forms.get_computation_for_distribute_aggregate_form(given)
    program = to_computation(given)
    signature = program.type_signature
    if not {SERVER, CLIENTS} <= set().union(*map(homes, signature.parts)):
        return program
    if homes(signature.result) == {CLIENTS}:
        return forms.get_broadcast_form_for_computation(program)
    return forms.get_map_reduce_form_for_computation(program)


def _compiled(program: Program) -> Lambda:
    """A section that was built by hand may hold any local term, so its inside is compiled like any other."""
    term = program.term.function if isinstance(program.term, Section) else program.term
    section = consolidate_and_extract_local_processing(term).term
    assert isinstance(section, Section)
    return section.function
