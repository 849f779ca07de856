"""The layers of neural networks, as functions. They take traced values, and plain arrays too."""

from rewriter.api.networks import on_arrays_too
from rewriter.tracing import layers

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "group_norm",
    "gru",
    "layer_norm",
    "log_softmax",
    "lstm",
    "max_pool",
    "relu",
    "rnn",
    "sigmoid",
    "softmax",
]

attention = on_arrays_too(layers.attention)
avg_pool = on_arrays_too(layers.avg_pool)
batch_norm = on_arrays_too(layers.batch_norm)
conv = on_arrays_too(layers.conv)
conv_transpose = on_arrays_too(layers.conv_transpose)
cross_entropy = on_arrays_too(layers.cross_entropy)
dropout = on_arrays_too(layers.dropout)
embedding = on_arrays_too(layers.embedding)
gelu = on_arrays_too(layers.gelu)
group_norm = on_arrays_too(layers.group_norm)
gru = on_arrays_too(layers.gru)
layer_norm = on_arrays_too(layers.layer_norm)
log_softmax = on_arrays_too(layers.log_softmax)
lstm = on_arrays_too(layers.lstm)
max_pool = on_arrays_too(layers.max_pool)
relu = on_arrays_too(layers.relu)
rnn = on_arrays_too(layers.rnn)
sigmoid = on_arrays_too(layers.sigmoid)
softmax = on_arrays_too(layers.softmax)
