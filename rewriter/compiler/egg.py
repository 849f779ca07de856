"""egglog's extension module, loaded without its Python package, which takes a second to import."""

import ctypes
import importlib.machinery
import importlib.util
import os
import sys
import threading
from functools import cache
from typing import Any

_NAME = "egglog.bindings"
_loading = threading.Lock()
_threads = threading.local()
_forked = False


@cache
def bindings() -> Any:
    with _loading:
        return _load()


def _load() -> Any:
    if _NAME not in sys.modules:
        package = importlib.util.find_spec("egglog")
        spec = package and importlib.machinery.PathFinder.find_spec(_NAME, package.submodule_search_locations)
        if spec is None or spec.loader is None:
            return importlib.import_module(_NAME)
        # A later `import egglog` finds it here, as it must: an extension is initialised once.
        sys.modules[_NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_NAME])
    return sys.modules[_NAME]


def new_egraph() -> Any:
    kind = bindings().EGraph
    egraph = kind(no_decomp=True) if hasattr(kind, "no_decomp") else kind()
    return egraph if can_free() else _immortal(egraph)


def can_free() -> bool:
    """egglog 13 frees an e-graph through a pool of threads, so in a forked child, which has none, it would hang."""
    return not _forked or hasattr(bindings().EGraph, "no_decomp")


class _Spares(dict[str, Any]):
    """What one thread has put aside. It dies with that thread, or with all other threads when one of them forks."""

    def __init__(self) -> None:
        self._owner = threading.get_ident()

    def __del__(self) -> None:
        if threading.get_ident() != self._owner:
            _immortal(list(self.values()))


def _spares() -> _Spares:
    return vars(_threads).setdefault("spares", _Spares())  # type: ignore[no-any-return]


def spare(key: str) -> Any | None:
    """Takes the e-graph that this thread put aside under `key`. An e-graph belongs to the thread that made it."""
    return _spares().pop(key, None)


def put_aside(key: str, egraph: Any) -> None:
    _spares()[key] = egraph


def parse(text: str) -> list[Any]:
    """egglog's commands, as data."""
    parser = spare("parser") or new_egraph()
    put_aside("parser", parser)
    return list(parser.parse_program(text))


def _immortal(egraph: Any) -> Any:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(egraph))
    return egraph


def _in_child() -> None:
    """A child may free no e-graph of its parent's."""
    global _forked
    _forked = _NAME in sys.modules
    _immortal(list(_spares().values()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
