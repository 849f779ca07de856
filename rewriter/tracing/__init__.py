"""From Python and NumPy to terms."""

from rewriter.tracing import numpy_api
from rewriter.tracing.functions import call, is_traced_call
from rewriter.tracing.intrinsics import (
    federated_aggregate,
    federated_broadcast,
    federated_eval,
    federated_map,
    federated_max,
    federated_mean,
    federated_min,
    federated_secure_modular_sum,
    federated_secure_select,
    federated_secure_sum,
    federated_secure_sum_bitwidth,
    federated_select,
    federated_sum,
    federated_value,
    federated_zip,
    sequence_map,
    sequence_reduce,
    sequence_sum,
)

__all__ = [
    "call",
    "federated_aggregate",
    "federated_broadcast",
    "federated_eval",
    "federated_map",
    "federated_max",
    "federated_mean",
    "federated_min",
    "federated_secure_modular_sum",
    "federated_secure_select",
    "federated_secure_sum",
    "federated_secure_sum_bitwidth",
    "federated_select",
    "federated_sum",
    "federated_value",
    "federated_zip",
    "is_traced_call",
    "numpy_api",
    "sequence_map",
    "sequence_reduce",
    "sequence_sum",
]
