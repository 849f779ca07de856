"""Optional dependencies: a missing one says what to install."""

import importlib.util

_EXTRA_OF = {
    "distributed": "dask",
    "google.protobuf": "tff",
    "hypothesis": "verify",
    "numba": "native",
    "onnx": "onnx",
    "z3": "verify",
}


def installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def require(module: str, purpose: str) -> None:
    """Call this before importing a module of ours that imports `module`."""
    if not installed(module):
        raise ModuleNotFoundError(
            f"{purpose} needs {module}, which is not installed: "
            f'in a checkout of rewriter, run pip install ".[{_EXTRA_OF[module]}]"',
            name=module,
        )
