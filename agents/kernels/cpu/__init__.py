"""Kernels for a CPU, which Numba compiles on first use."""
