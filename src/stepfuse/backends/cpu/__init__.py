"""Numba kernels on torch's threads."""
