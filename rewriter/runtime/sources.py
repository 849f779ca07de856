"""The ways to hand over many clients' data, other than an iterable."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

Loader: TypeAlias = Callable[[], Any] | str | os.PathLike[str]


class Stacked:
    """Clients along axis 0 of an array, or of each array in a struct. Nothing is copied, so a memory map stays one.

    A sequence's elements lie along the next axis.
    """

    def __init__(self, arrays: Any) -> None:
        self.arrays: Any = arrays.arrays if isinstance(arrays, Stacked) else arrays

    def __repr__(self) -> str:
        return f"Stacked({self.arrays!r})"


class Shards:
    """Clients in parts that are loaded one at a time, where the work runs.

    Each loader is a function of no argument that returns some clients, as an iterable or a `Stacked`, or the path of
    a `.npy` or `.npz` file with clients on axis 0. A loader may be called more than once, and must give the same.
    """

    def __init__(self, loaders: Iterable[Loader]) -> None:
        if isinstance(loaders, str | os.PathLike) or not isinstance(loaders, Iterable):
            raise TypeError(f"Shards takes a list of functions or of paths, not {loaders!r}")
        self.loaders = tuple(_checked(loader, shard) for shard, loader in enumerate(loaders))

    def __repr__(self) -> str:
        return f"<Shards: {len(self.loaders)}>"


def _checked(loader: Loader, shard: int) -> Loader:
    if callable(loader):
        return loader
    if not isinstance(loader, str | os.PathLike):
        raise TypeError(f"shard {shard} must be a function of no argument or a path, not {type(loader).__name__}")
    if Path(loader).suffix.lower() not in (".npy", ".npz"):
        raise ValueError(f"shard {shard}, {loader}, is not a .npy or .npz file; give a function that reads it")
    # A worker may have another working directory.
    return Path(loader).expanduser().absolute()


def load(loader: Loader) -> Any:
    """The clients of one shard."""
    if callable(loader):
        return loader()
    try:
        content = np.load(loader, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return Stacked(content)
        with content:
            arrays = dict(content)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{loader} cannot be read as NumPy arrays: {error}") from None
    # These are the names that `np.savez` gives to positional arrays.
    if list(arrays) == [f"arr_{i}" for i in range(len(arrays))]:
        return Stacked(arrays["arr_0"] if len(arrays) == 1 else tuple(arrays.values()))
    return Stacked(arrays)
