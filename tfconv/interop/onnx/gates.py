"""ONNX orders an LSTM's gates as input, output, forget, cell."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import tfconv as tc
from tfconv.graph.tensor import Tensor

# For each of tfconv's gates, its place in ONNX's order.
GATE_ORDER, PEEPHOLE_ORDER = (0, 2, 3, 1), (0, 2, 1)


def reordered(gates: Tensor, order: Sequence[int], axis: int, *, back: bool = False) -> Tensor:
    return tc.gather(gates, np.argsort(order) if back else order, axis)
