"""Drives an exported folder with onnxruntime and its manifest alone."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest


def load_model(model, optimize=True):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


class Folder:
    """A value is the list of its tensors, or of its sequences of tensors."""

    def __init__(self, path, optimize=True):
        self.manifest = json.loads((path / "manifest.json").read_text())
        files = {name: section["file"] for name, section in self.manifest["sections"].items()}
        self.sessions = {name: load_model((path / file).read_bytes(), optimize) for name, file in files.items() if file}

    def run(self, name, **values):
        section = self.manifest["sections"][name]
        feeds = {
            port["name"]: [np.asarray(x, port["dtype"]) for x in given]
            if port["sequence"]
            else np.asarray(given, port["dtype"])
            for value, ports in section["inputs"].items()
            for port, given in zip(ports, values[value], strict=True)
        }
        results = iter(self.sessions[name].run(None, feeds) if section["file"] else ())
        return {value: [next(results) for _ in ports] for value, ports in section["outputs"].items()}

    def round(self, state, clients):
        """Aggregates in two groups, as `Topology(group_size=...)` does."""
        sent = self.run("prepare", state=state)
        work = [self.run("work", data=data, position=[[0, i]], **sent) for i, data in enumerate(clients)]
        root = self.run("zero")
        for group in filter(None, (work[:2], work[2:])):
            part = self.run("zero")
            for client in group:
                part = self.run("accumulate", **part, **client)
            root = self.run("merge", **root, other_accumulator=part["accumulator"])
        totals = {
            names["total"]: [sum(column) for column in zip(*(client[names["summand"]] for client in work))]
            for names in self.manifest["secure_sums"].values()
        }
        return self.run("update", state=state, **self.run("report", **root), **totals)


@pytest.fixture(scope="session")
def open_folder():
    return Folder


@pytest.fixture(scope="session")
def open_model():
    return load_model
