"""What the engines that compute in main memory share."""

from __future__ import annotations

import abc
from collections.abc import Sequence

import numpy as np

from tfconv.engines.protocol import Kernel
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec
from tfconv.ops.geometry import Convolution


class HostEngine(abc.ABC):
    """An engine whose buffers are the arrays themselves, so the interpreter may pass them as is."""

    def import_array(self, array: np.ndarray) -> np.ndarray:
        return array

    def export_array(self, buffer: np.ndarray) -> np.ndarray:
        return buffer

    def operation(self, op: Op, operands: Sequence[Spec]) -> Kernel:
        return Kernel(op.evaluate, "numpy")

    @abc.abstractmethod
    def convolution(self, convolution: Convolution) -> Kernel:
        """The kernel for one primitive, at any valid sizes, empty ones included."""
