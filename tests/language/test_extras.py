"""A missing or outdated optional dependency says what to install."""

import importlib
import sys

import llvmlite
import pytest

from rewriter import extras


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "z3", None)
    with pytest.raises(ModuleNotFoundError, match=r'proving needs z3.*pip install "\.\[verify\]"'):
        extras.require("z3", "proving")


def test_an_old_llvm_counts_as_missing(monkeypatch):
    assert extras.installed("llvmlite")
    monkeypatch.setattr(llvmlite, "__version__", "0.43.0rc1")
    assert not extras.installed("llvmlite")


@pytest.mark.parametrize("name", ["random", "mapreduce", "strategies"])
def test_the_documented_modules_import(name):
    module = importlib.import_module(f"rewriter.{name}")
    assert all(hasattr(module, each) for each in module.__all__)
