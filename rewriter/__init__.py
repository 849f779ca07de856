"""A compiler and runtime for federated computations."""
