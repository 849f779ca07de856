"""A folder of models, with the manifest that says how they connect."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from rewriter.backends.onnx.graphs import OPSET
from rewriter.backends.onnx.sections import Port, ports, to_model
from rewriter.language.terms import Lambda
from rewriter.language.types import Type

MANIFEST, VERSION = "manifest.json", 1
# Earlier ones load the models, and silently give wrong minima, maxima and signs of large integers.
OLDEST_RUNTIMES = {"onnxruntime": "1.32"}

# The name of a value, or a pattern for each field of a struct of values.
Pattern: TypeAlias = str | tuple["Pattern", ...]


class Part(NamedTuple):
    """A compiled section, where it runs, and the values that it takes and gives."""

    name: str
    function: Lambda
    runs_at: str
    takes: Pattern
    gives: Pattern


def write_folder(directory: str | os.PathLike[str], parts: Sequence[Part], **facts: Any) -> None:
    """Writes every file or none. The folder must be new or empty; the manifest, with `facts` in it, comes last."""
    folder = Path(directory).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(errno.EEXIST, "Exporting needs a folder that is new or empty", os.fspath(directory))
    files, sections = {}, {}
    for part in parts:
        try:
            model = to_model(part.name, part.function)
        except ValueError as error:
            raise type(error)(f"the section `{part.name}` cannot be exported: {error}") from None
        if model is not None:
            files[f"{part.name}.onnx"] = model
        signature = part.function.type_signature
        sections[part.name] = {
            "file": model and f"{part.name}.onnx",
            "runs_at": part.runs_at,
            "type": str(signature),
            "inputs": dict(_grouped(part.takes, signature.parameter, ports(signature.parameter, "input"))),
            "outputs": dict(_grouped(part.gives, signature.result, ports(signature.result, "output"))),
        }
    manifest = {"version": VERSION, "opset": OPSET, "oldest_runtimes": OLDEST_RUNTIMES, **facts, "sections": sections}
    _write_all(folder, files | {MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode()})


def _grouped(pattern: Pattern, type_: Type | None, remaining: Iterator[Port]) -> Iterator[tuple[str, list[Any]]]:
    if type_ is None:
        return
    if isinstance(pattern, str):
        yield pattern, [_described(next(remaining)) for _ in ports(type_)]
    else:
        for part, field in zip(pattern, type_.parts):
            yield from _grouped(part, field, remaining)


def _described(port: Port) -> dict[str, Any]:
    return {"name": port.path, "dtype": port.type.dtype.name, "shape": port.type.shape, "sequence": port.is_sequence}


def _write_all(folder: Path, files: dict[str, bytes]) -> None:
    def remove_if_empty(path: Path) -> None:
        with contextlib.suppress(OSError):
            path.rmdir()

    with contextlib.ExitStack() as undo:
        for path in reversed([folder, *folder.parents]):
            if not path.exists():
                path.mkdir()
                undo.callback(remove_if_empty, path)
        for name, content in files.items():
            with (folder / name).open("xb") as file:
                undo.callback((folder / name).unlink)
                file.write(content)
        undo.pop_all()
