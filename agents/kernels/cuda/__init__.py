"""Kernels for NVIDIA GPUs, in Triton, with CUDA graphs and compiled layers."""
