"""One ONNX node, as its converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs
import numpy as np
import onnx

from tfconv.graph.arrays import as_axis
from tfconv.graph.tensor import Tensor
from tfconv.interop.errors import InvalidModelError


class Context(Protocol):
    """What converters ask of the model around their node."""

    opset: int

    def constant(self, tensor: onnx.TensorProto) -> Tensor: ...

    def value(self, tensor: Tensor, what: str) -> np.ndarray:
        """The value of a small tensor, which must not depend on the model's inputs."""

    def branch(self, graph: onnx.GraphProto) -> list[Tensor]:
        """Builds a nested graph, and returns its outputs."""


@attrs.frozen
class Call:
    context: Context
    operands: Sequence[Tensor | None]
    attributes: Mapping[str, Any]
    # How many outputs the node lists.
    outputs: int

    def __getitem__(self, index: int) -> Tensor:
        if (operand := self.optional(index)) is None:
            raise InvalidModelError(f"its operand {index} is missing")
        return operand

    @property
    def tensors(self) -> list[Tensor]:
        return [self[index] for index in range(len(self.operands))]

    def optional(self, index: int) -> Tensor | None:
        return self.operands[index] if index < len(self.operands) else None

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def axis(self, default: int | None = None) -> int:
        """The attribute of that name, counted from the front of the first operand."""
        return as_axis(self.get("axis", default), self[0].ndim, "axis")

    def setting(self, name: str, index: int) -> Any:
        """Numbers that older opsets give as an attribute and newer ones as an operand, or None."""
        operand = self.optional(index)
        return self.get(name) if operand is None else self.context.value(operand, name).tolist()


Converter = Callable[[Call], Tensor | list[Tensor]]
