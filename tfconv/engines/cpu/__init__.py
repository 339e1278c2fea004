"""The default engine: vector kernels generated with llvmlite, run on a pool of native threads."""

from tfconv.engines.cpu.engine import CpuEngine

__all__ = ["CpuEngine"]
