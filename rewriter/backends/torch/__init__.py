"""Runs operations on PyTorch's kernels, on the CPU or on a device. Control flow stays the NumPy back end's."""
