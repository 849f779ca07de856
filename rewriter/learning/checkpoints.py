"""A run's folder: `run.npz`, and `clients/POSITION-ROUND.npz` for each client that has a state.

Replacing `run.npz` commits a checkpoint. The files that it lists are written before, and older ones removed after.
"""

import hashlib
import json
import os
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from rewriter.learning.rounds import Process, State
from rewriter.learning.trees import paths, tree_map

VERSION = 1


class Checkpoints(Mapping[int, Any]):
    """Saves and restores a run, and holds each client's state: in memory until it is saved, and then in its file."""

    def __init__(self, folder: str | os.PathLike[str] | None, process: Process, settings: dict[str, Any]) -> None:
        self._folder = None if folder is None else Path(folder).expanduser().absolute()
        self._process, self._settings = process, settings
        self._program = None if folder is None else _fingerprint(process.next.term)
        self.unsaved: dict[int, Any] = {}
        self._saved_in: dict[int, int] = {}

    def __getitem__(self, position: int) -> Any:
        if position in self.unsaved:
            return self.unsaved[position]
        path = self._file_of(position, self._saved_in[position])
        return _restored(self._process.client_state, "state", _read(path), path)

    def __iter__(self) -> Iterator[int]:
        return iter(sorted({*self._saved_in, *self.unsaved}))

    def __len__(self) -> int:
        return len({*self._saved_in, *self.unsaved})

    def restore(self) -> tuple[State, list[dict[str, Any]]] | None:
        """The state and each round's metrics, if any were saved."""
        if self._folder is None:
            return None
        (self._folder / "clients" if self._process.client_state is not None else self._folder).mkdir(
            parents=True, exist_ok=True
        )
        if not (path := self._folder / "run.npz").exists():
            return None
        arrays = _read(path)
        try:
            if (version := arrays["version"].item()) != VERSION:
                raise ValueError(f"it has version {version}, and this release reads version {VERSION}")
            about = json.loads(arrays["about"].tobytes())
            settings, program, history = dict(about["settings"]), about["program"], list(about["metrics"])
            self._saved_in = dict(arrays["clients"].tolist())
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} cannot be read as a checkpoint: {error}") from None
        for name, value in self._settings.items():
            if settings.get(name) != value:
                raise ValueError(
                    f"{path} is of a run whose {name} is {settings.get(name)}, not {value}; use another folder"
                )
        state = _restored(self._process.start, "state", arrays, path)
        if program != self._program:
            warnings.warn(f"{path} was saved by another program; the run goes on from it with this one", stacklevel=3)
        return state, history

    def save(self, state: State, history: list[dict[str, Any]]) -> None:
        assert self._folder is not None
        for position, own in self.unsaved.items():
            _write(self._file_of(position, int(state.round)), _named(own, "state"))
        saved_in = self._saved_in | dict.fromkeys(self.unsaved, int(state.round))
        about = json.dumps({"settings": self._settings, "program": self._program, "metrics": history})
        arrays = {
            "version": np.array(VERSION),
            "about": np.frombuffer(about.encode(), np.uint8),
            "clients": np.array(list(saved_in.items()), np.int64).reshape(-1, 2),
        }
        _write(self._folder / "run.npz", arrays | _named(state, "state"))
        self._saved_in, self.unsaved = saved_in, {}
        for path in self._folder.glob("clients/*"):
            if (name := re.fullmatch(r"(\d+)-(\d+)\.(npz|partial)", path.name)) and saved_in.get(int(name[1])) != int(
                name[2]
            ):
                path.unlink()

    def _file_of(self, position: int, round: int) -> Path:
        assert self._folder is not None
        return self._folder / "clients" / f"{position}-{round}.npz"


def _named(tree: Any, root: str) -> dict[str, Any]:
    return {"/".join([root, *(quote(str(key), safe="") for key in path)]): x for path, x in paths(tree).items()}


def _restored(like: Any, root: str, arrays: dict[str, Any], path: Path) -> Any:
    wanted, found = (
        {name: f"{x.dtype}{list(x.shape)}" for name, x in each.items() if name.partition("/")[0] == root}
        for each in (_named(like, root), arrays)
    )
    for name in wanted | found:
        if (own := found.get(name, "absent")) != (ours := wanted.get(name, "absent")):
            raise ValueError(f"{path} is of another process: its {name} is {own}, not {ours}")
    names = iter(wanted)
    return tree_map(lambda _: arrays[next(names)][()], like)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return dict(arrays)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} cannot be read as a checkpoint: {error}") from None


def _write(path: Path, arrays: dict[str, Any]) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        np.savez(file, **arrays)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _fingerprint(program: Any) -> str:
    """Changes with the program's operations or constants, such as a rate. Its text could be far too long to hash."""
    seen, waiting = {program}, [program]
    while waiting:
        waiting.extend(fresh := set(waiting.pop().children) - seen)
        seen |= fresh
    marks = sorted(
        f"{getattr(term, 'op', '')}{getattr(term, 'attributes', '')}{getattr(term, 'digest', '')}" for term in seen
    )
    return hashlib.sha256("".join(marks).encode()).hexdigest()
