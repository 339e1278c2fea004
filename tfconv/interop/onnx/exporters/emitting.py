"""ONNX nodes as ops of tfconv's graph, so that export rules can mix the two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np
from onnx import defs

from tfconv.graph.errors import ArgumentError
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.interop.errors import UnsupportedError
from tfconv.interop.onnx.arrays import type_name
from tfconv.ops.array import SIZE_DTYPE, as_type
from tfconv.ops.shaping import Sizes, as_sizes

OPSET, IR_VERSION = 18, 8

# Takes a node's op and the node. It may give a list, for the node's first few results.
Rule = Callable[[Any, Node], Tensor | list[Tensor]]


@attrs.frozen(eq=False)
class OnnxOp(Op):
    op_type: str
    attributes: dict[str, Any]
    results: tuple[Spec, ...]

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        schema = defs.get_schema(self.op_type, OPSET)
        for formal, operand in zip(schema.inputs, operands, strict=False):
            if type_name(operand.dtype) not in formal.types:
                raise UnsupportedError(f"ONNX's {self.op_type} does not take {operand.dtype}")
        return tuple(Spec(result.dtype, result.shape) for result in self.results)

    def evaluate(self, *operands: np.ndarray) -> NoReturn:
        raise ArgumentError("an ONNX node exists only to be saved")


def emit(op_type: str, inputs: Sequence[Tensor], result: Spec, **attributes: Any) -> Tensor:
    return apply(OnnxOp(op_type, attributes, (result,)), inputs).output()


def of_rank(x: Tensor) -> Spec:
    """For a result with the dtype and rank of `x`, whose extents no rule needs."""
    return Spec(x.dtype, (None,) * x.ndim)


def int64(sizes: Sizes) -> Tensor:
    return as_type(as_sizes(sizes, "onnx.save: sizes"), SIZE_DTYPE)
