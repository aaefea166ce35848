"""Numba kernels. Importing this package loads Numba, so callers import it at first use."""
