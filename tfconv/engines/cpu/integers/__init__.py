"""Exact integer convolutions, on the kernels that floats use."""
