"""egglog's native module, loaded without its Python package, which takes a second to import."""

import importlib.machinery
import importlib.util
import sys
import threading
from functools import cache
from typing import Any

_NAME = "egglog.bindings"
_loading = threading.Lock()
_threads = threading.local()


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
        # A later `import egglog` finds it here, as it must: a native module is initialised once.
        sys.modules[_NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_NAME])
    return sys.modules[_NAME]


def new_egraph() -> Any:
    egraph = bindings().EGraph
    return egraph(no_decomp=True) if hasattr(egraph, "no_decomp") else egraph()


def parse(text: str) -> list[Any]:
    """egglog's commands, as data. Its parser belongs to an e-graph, and an e-graph to one thread."""
    if not hasattr(_threads, "parser"):
        _threads.parser = new_egraph()
    return list(_threads.parser.parse_program(text))
