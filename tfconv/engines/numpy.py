"""The reference engine: every op runs as its plain NumPy evaluation."""

from __future__ import annotations

from tfconv.engines.host import HostEngine
from tfconv.engines.protocol import Kernel
from tfconv.lowering.bound import Convolve
from tfconv.ops.geometry import Convolution


class NumpyEngine(HostEngine):
    def convolution(self, convolution: Convolution) -> Kernel:
        return Kernel(Convolve(convolution).evaluate, "numpy, one matrix product per tap")
