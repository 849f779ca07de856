"""A run's folder: `run.npz`, and in `clients/ROUND.npy` a record of each client's state that changed up to then.

Replacing `run.npz` commits a checkpoint. The files that it lists are written before, and older ones removed after.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote

import numpy as np

from rewriter.learning.rounds import Process, State
from rewriter.learning.trees import leaves, paths, tree_map

VERSION = 1
_OPEN_FILES = 64
# A header names every array of a model.
_LONGEST_HEADER = 1 << 20


class _Place(NamedTuple):
    round: int
    row: int


class Checkpoints(Mapping[int, Any]):
    """Saves and restores a run, and holds each client's state: in memory until it is saved, and then in its file."""

    def __init__(self, folder: str | os.PathLike[str] | None, process: Process, settings: dict[str, Any]) -> None:
        self._folder = None if folder is None else Path(folder).expanduser().absolute()
        self._process, self._settings = process, settings
        self._program = None if folder is None else _fingerprint(process.next.term)
        self.unsaved: dict[int, Any] = {}
        self._places: dict[int, _Place] = {}
        self._records = functools.lru_cache(_OPEN_FILES)(self._open)
        own = {} if process.client_state is None else _named(process.client_state)
        self._record = np.dtype([(name, x.dtype, x.shape) for name, x in own.items()])

    def __getitem__(self, position: int) -> Any:
        if position in self.unsaved:
            return self.unsaved[position]
        place = self._places[position]
        record, names = self._records(place.round)[place.row], iter(self._record.names or ())
        return tree_map(lambda _: record[next(names)].copy(), self._process.client_state)

    def __iter__(self) -> Iterator[int]:
        return iter(sorted({*self._places, *self.unsaved}))

    def __len__(self) -> int:
        return len({*self._places, *self.unsaved})

    def restore(self) -> tuple[State, list[dict[str, Any]]] | None:
        """The state and each round's metrics, if any were saved."""
        if self._folder is None:
            return None
        self._folder.mkdir(parents=True, exist_ok=True)
        if not (path := self._folder / "run.npz").exists():
            return None
        arrays = _read(path)
        try:
            if (version := arrays["version"].item()) != VERSION:
                raise ValueError(f"it has version {version}, and this release reads version {VERSION}")
            about = json.loads(arrays["about"].tobytes())
            settings, program, history = dict(about["settings"]), about["program"], list(about["metrics"])
            self._places = {position: _Place(round, row) for position, round, row in arrays["clients"].tolist()}
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} cannot be read as a checkpoint: {error}") from None
        for name, value in self._settings.items():
            if settings.get(name) != value:
                raise ValueError(
                    f"{path} is of a run whose {name} is {settings.get(name)}, not {value}; use another folder"
                )
        state = _restored(self._process.start, arrays, path)
        if program != self._program:
            warnings.warn(f"{path} was saved by another program; the run goes on from it with this one", stacklevel=3)
        return state, history

    def save(self, state: State, history: list[dict[str, Any]]) -> None:
        assert self._folder is not None
        places = self._places | self._write_clients(int(state.round))
        about = json.dumps({"settings": self._settings, "program": self._program, "metrics": history})
        rows = [(position, *place) for position, place in places.items()]
        with _replacing(self._folder / "run.npz") as file:
            arrays: dict[str, Any] = {
                "about": np.frombuffer(about.encode(), np.uint8),
                "clients": np.array(rows, np.int64).reshape(-1, 3),
            }
            np.savez(file, version=VERSION, **arrays | _named(state))
        self._places, self.unsaved = places, {}
        self._records.cache_clear()
        listed = {place.round for place in places.values()}
        for path in self._folder.glob("clients/*"):
            if (name := re.fullmatch(r"(\d+)\.(npy|partial)", path.name)) and int(name[1]) not in listed:
                path.unlink()

    def _write_clients(self, round: int) -> dict[int, _Place]:
        """Writes the states that changed, and the rest of any file that is mostly out of date, so that it can go."""
        if not self.unsaved:
            return {}
        unchanged = {position: place for position, place in self._places.items() if position not in self.unsaved}
        counts = Counter(place.round for place in unchanged.values())
        sparse = {earlier for earlier, count in counts.items() if 2 * count < len(self._records(earlier))}
        moving = [*self.unsaved, *(position for position, place in unchanged.items() if place.round in sparse)]
        self._file_of(round).parent.mkdir(exist_ok=True)
        with _replacing(self._file_of(round)) as file:
            np.save(file, np.array([tuple(leaves(self[position])) for position in moving], self._record))
        return {position: _Place(round, row) for row, position in enumerate(moving)}

    def _open(self, round: int) -> Any:
        try:
            records = np.load(self._file_of(round), mmap_mode="r", max_header_size=_LONGEST_HEADER)
            if records.dtype != self._record:
                raise ValueError("its clients' states are of another type")
        except (ValueError, EOFError) as error:
            raise ValueError(f"{self._file_of(round)} cannot be read as part of a checkpoint: {error}") from None
        return np.asarray(records)

    def _file_of(self, round: int) -> Path:
        assert self._folder is not None
        return self._folder / "clients" / f"{round}.npy"


def _named(tree: Any) -> dict[str, Any]:
    return {"/".join(["state", *(quote(str(key), safe="") for key in path)]): x for path, x in paths(tree).items()}


def _restored(like: Any, arrays: dict[str, Any], path: Path) -> Any:
    wanted, found = (
        {name: f"{x.dtype}{list(x.shape)}" for name, x in each.items() if name.startswith("state/")}
        for each in (_named(like), arrays)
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


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        yield file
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
