"""What import rules read: a node's attributes, and operands that decide the graph's structure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfconv.graph.spec import is_known
from tfconv.graph.tensor import Node, Tensor, ordered
from tfconv.interop.errors import InvalidModelError, UnsupportedError
from tfconv.interop.graphdef.messages import attribute_value
from tfconv.ops.sources import Constant, Placeholder
from tfconv.ops.state import Variable
from tfconv.session import Session

# From a node's attributes and its inputs, its outputs.
Rule = Callable[..., Tensor | Sequence[Tensor]]

# Loading runs no more than arithmetic on shapes.
_MOST_COMPUTED_BYTES = 2**15


class Attributes:
    """Files may leave out an attribute that has its default, so each rule states those."""

    def __init__(self, node: Any) -> None:
        self._messages = node.attr

    def __getitem__(self, name: str) -> Any:
        if name not in self._messages:
            raise InvalidModelError(f"it lacks the attribute {name!r}")
        return attribute_value(self._messages[name])

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._messages else default

    @property
    def data_format(self) -> str:
        """TensorFlow spells a layout by its 2-D name at any rank, and tfconv would check that."""
        spelling = self.get("data_format", "NHWC")
        if spelling not in ("NHWC", "NDHWC", "NCHW", "NCDHW"):
            raise UnsupportedError(f"the data_format {spelling!r} is not supported")
        return "CHANNEL_FIRST" if spelling.startswith("NC") else "CHANNEL_LAST"


def fixed(tensor: Tensor, what: str) -> Any:
    """The value, as Python numbers, of an operand that cannot wait until the graph is run."""
    if isinstance(tensor.op, Constant):
        return tensor.op.snapshot.array.tolist()
    if is_known(tensor.spec.values):
        return tensor.spec.entries().tolist()
    if not tensor.spec.may_hold_values or not all(map(_is_cheap, ordered([tensor.node]))):
        raise UnsupportedError(f"its {what} must be a small constant; give it one with inputs=")
    with Session("numpy") as session:
        return session.run(tensor).tolist()


def _is_cheap(node: Node) -> bool:
    return not isinstance(node.op, Placeholder | Variable) and all(
        is_known(spec.shape) and spec.nbytes <= _MOST_COMPUTED_BYTES for spec in node.specs
    )


def fixed_axes(tensor: Tensor) -> list[int]:
    return [int(axis) for axis in np.ravel(fixed(tensor, "axis"))]
