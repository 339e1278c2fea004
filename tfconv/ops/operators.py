"""Python's operators on tensors."""

from __future__ import annotations

from collections.abc import Callable

from tfconv.graph.tensor import OPERATORS, Tensor
from tfconv.ops import arithmetic
from tfconv.ops.array import of_one_dtype
from tfconv.ops.elementwise import elementwise
from tfconv.ops.matmul import matmul
from tfconv.ops.slicing import index
from tfconv.ops.sources import TensorLike


def _logical_or_bitwise(logical: str, bitwise: str) -> Callable[..., Tensor]:
    def builder(*operands: TensorLike) -> Tensor:
        inputs = of_one_dtype(logical, dict(zip("xy", operands, strict=False)))
        return elementwise(logical if inputs[0].dtype.kind == "b" else bitwise, *inputs)

    return builder


def install_operators() -> None:
    OPERATORS.update(
        {
            "add": arithmetic.add,
            "sub": arithmetic.subtract,
            "mul": arithmetic.multiply,
            "truediv": arithmetic.divide,
            "floordiv": arithmetic.floor_divide,
            "mod": arithmetic.mod,
            "pow": arithmetic.pow,
            "matmul": matmul,
            "lt": arithmetic.less,
            "le": arithmetic.less_equal,
            "gt": arithmetic.greater,
            "ge": arithmetic.greater_equal,
            "neg": arithmetic.negative,
            "abs": arithmetic.abs,
            "and": _logical_or_bitwise("logical_and", "bitwise_and"),
            "or": _logical_or_bitwise("logical_or", "bitwise_or"),
            "invert": _logical_or_bitwise("logical_not", "invert"),
            "getitem": index,
        }
    )
