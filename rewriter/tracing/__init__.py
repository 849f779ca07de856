"""From Python and NumPy to terms."""

from rewriter.tracing import numpy_api
from rewriter.tracing.control_flow import cond, scan, while_loop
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
from rewriter.tracing.numerics import logsumexp, scatter_add, stop_gradient

__all__ = [
    "call",
    "cond",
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
    "logsumexp",
    "numpy_api",
    "scan",
    "scatter_add",
    "sequence_map",
    "sequence_reduce",
    "sequence_sum",
    "stop_gradient",
    "while_loop",
]
