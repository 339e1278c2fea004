"""The CPU engine: from a convolution, by way of the planner, to a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from tfconv.engines.cpu import correlation, native
from tfconv.engines.cpu.correlation import Correlation, Phase
from tfconv.engines.cpu.fourier import kernels as fourier
from tfconv.engines.cpu.job import Team
from tfconv.engines.cpu.machine import Machine, host
from tfconv.engines.cpu.memory import Allocator, allocator
from tfconv.engines.cpu.planner import Planner
from tfconv.engines.cpu.pool import MOST_THREADS
from tfconv.engines.cpu.threads import default_threads
from tfconv.engines.host import HostEngine
from tfconv.engines.protocol import Kernel
from tfconv.ops.geometry import Convolution, Primitive


class CpuEngine(HostEngine):
    def __init__(
        self, threads: int | None = None, algorithm: str = "auto", machine: Machine | None = None
    ) -> None:
        self.team = Team(machine or host(), min(threads or default_threads(), MOST_THREADS))
        self.planner = Planner(self.team, direct_only=algorithm == "direct")
        self._direct = Planner(self.team, direct_only=True)

    def convolution(self, convolution: Convolution) -> Kernel:
        geometry, shape, dtype = convolution.geometry, convolution.result_shape, convolution.dtype
        phases: Sequence[Phase] = []
        complete = False
        if 0 in (*geometry.input_shape, *geometry.output_shape):
            pass
        elif convolution.primitive is Primitive.FILTER_GRADIENT:
            return self._filter_gradient(
                correlation.forward(geometry, dtype), allocator(shape, dtype)
            )
        elif convolution.primitive is Primitive.FORWARD:
            phases, complete = [Phase(correlation.forward(geometry, dtype))], True
        else:
            phases, complete = correlation.input_gradient(geometry, dtype)
        result = allocator(shape, dtype, zeroed=not complete)
        if not phases:
            return Kernel(lambda *_: (result(),), "zeros")
        return self._correlate(phases, result, constant_filter=convolution.constant_filter)

    def _correlate(
        self, phases: Sequence[Phase], result: Allocator, *, constant_filter: bool
    ) -> Kernel:
        correlations = [phase.correlation for phase in phases]
        if fft := self.planner.forward_fft(correlations, constant_filter=constant_filter):
            parts = list(zip(phases, fft.blocks, strict=True))
            return fourier.correlation_kernel(
                parts, self.team.threads, result, fft.gain, self._directly
            )
        plans = [
            (p, self.planner.forward(p.correlation, constant_filter=constant_filter))
            for p in phases
        ]
        return native.correlation_kernel(plans, self.team, result, constant_filter=constant_filter)

    def _directly(self, phase: Phase, result: Allocator) -> Kernel:
        plan = self._direct.forward(phase.correlation, constant_filter=False)
        return native.correlation_kernel([(phase, plan)], self.team, result, constant_filter=False)

    def _filter_gradient(self, exact: Correlation, result: Allocator) -> Kernel:
        def generated() -> Kernel:
            return native.gradient_kernel(exact, self.planner.gradient(exact), self.team, result)

        if blocks := self.planner.gradient_fft(exact):
            return fourier.gradient_kernel(blocks, self.team.threads, result, generated)
        return generated()
