"""Programs from other systems."""

import os

from rewriter import extras
from rewriter.api.computation import Computation, to_computation


def load_tff(path: str | os.PathLike[str]) -> Computation:
    """Reads a `Computation` message that TensorFlow Federated serialised, gzipped or not. No code in the file is run.

    A file that is damaged, past a limit, or uses what cannot be translated exactly raises a ValueError with the cause.
    """
    extras.require("google.protobuf", "Reading a TFF file")
    from rewriter.importers.tff.computations import read

    return to_computation(read(path))
