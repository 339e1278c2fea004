"""A small typed language over llvmlite, and the compiler that turns it into cached code."""

from tfconv.engines.cpu.codegen.function import Function, Routine
from tfconv.engines.cpu.codegen.values import INDEX, Bool, Index, Int, N, Pointer, Vec

__all__ = ["INDEX", "Bool", "Function", "Index", "Int", "N", "Pointer", "Routine", "Vec"]
