"""Class numbers as a mask, for the losses."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from tfconv.graph.errors import ArgumentError
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec
from tfconv.ops.folding import sizes_of


@attrs.frozen
class OneHot(Op):
    """From class numbers and the count of classes, a mask with a new axis of classes."""

    loss: str
    axis: int

    size_operands = (1,)
    differentiable = False

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        shape, classes = operands[0].shape, sizes_of(operands[1], self.loss)
        return (Spec(np.dtype(bool), (*shape[: self.axis], *classes, *shape[self.axis :])),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        labels, (classes,) = operands
        self.check(labels, classes)
        numbers = np.arange(classes).reshape(-1, *[1] * (labels.ndim - self.axis))
        return (np.expand_dims(labels, self.axis) == numbers,)

    def check(self, labels: np.ndarray, classes: int) -> None:
        if (outside := labels[(labels < 0) | (labels >= classes)]).size:
            raise ArgumentError(
                f"{self.loss}: labels hold {outside[0]}, but the classes are 0 to {classes - 1}; "
                "to leave a sample out, give it any class and a weight of 0"
            )
