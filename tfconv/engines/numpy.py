"""The reference engine: every op runs as its plain NumPy evaluation."""

from __future__ import annotations

from tfconv.engines.host import HostEngine
from tfconv.engines.protocol import Kernel
from tfconv.ops.geometry import Convolution
from tfconv.ops.reference import convolve


class NumpyEngine(HostEngine):
    def convolution(self, convolution: Convolution) -> Kernel:
        return Kernel(
            lambda first, second: (convolve(convolution, first, second),),
            "numpy, one matrix product per tap",
        )
