"""The GPU engine: Triton kernels on CuPy's memory, replayed as CUDA graphs."""

from tfconv.engines.cuda.engine import CudaEngine

__all__ = ["CudaEngine"]
