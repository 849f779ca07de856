"""TensorFlow's operations in terms of ours, by family. Importing a family enters it in `execution.TRANSLATIONS`."""

from rewriter.importers.tff.operations import (  # noqa: F401
    activations,
    arithmetic,
    control,
    convolution,
    datasets,
    gathering,
    layout,
    linear_algebra,
    lists,
    optimizers,
    random,
    reductions,
    searching,
    slicing,
    variables,
)
