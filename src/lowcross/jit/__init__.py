"""Numba kernels on NumPy arrays. Each is compiled at its first call, and cached on disk."""
