"""The CPU engine: from an op, by way of the planner, to a kernel."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from tfconv.engines import correlation
from tfconv.engines.correlation import Phase
from tfconv.engines.cpu import chains, convolutions
from tfconv.engines.cpu.algorithms.base import Forward
from tfconv.engines.cpu.fourier import kernels as fourier
from tfconv.engines.cpu.integers import doubles, lanes
from tfconv.engines.cpu.job import Team
from tfconv.engines.cpu.machine import Machine, host
from tfconv.engines.cpu.memory import allocator
from tfconv.engines.cpu.operations import dispatch
from tfconv.engines.cpu.operations.epilogue import Epilogue
from tfconv.engines.cpu.operations.moves import zeros
from tfconv.engines.cpu.planner import Fft, Planner
from tfconv.engines.cpu.pool import MOST_THREADS
from tfconv.engines.cpu.recurrent import plan as recurrent
from tfconv.engines.cpu.threads import default_threads
from tfconv.engines.cpu.work import Work, Writer, runner
from tfconv.engines.host import HostEngine
from tfconv.engines.protocol import Kernel
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec, known
from tfconv.lowering.bound import Chain, Convolve
from tfconv.lowering.complex import as_real
from tfconv.lowering.flow import Flow
from tfconv.lowering.program import Instruction
from tfconv.ops.array import Cast
from tfconv.ops.geometry import Convolution, Primitive
from tfconv.ops.recurrence import LstmBackprop, Recurrence


class CpuEngine(HostEngine):
    updates_in_place = True

    def __init__(
        self, threads: int | None = None, algorithm: str = "auto", machine: Machine | None = None
    ) -> None:
        self.team = Team(machine or host(), min(threads or default_threads(), MOST_THREADS))
        self.planner = Planner(self.team, direct_only=algorithm == "direct")
        self._direct = Planner(self.team, direct_only=True)
        self.cache_bytes = self.team.machine.cores * self.team.machine.l2_bytes

    def legalise(self, flow: Flow, instruction: Instruction) -> int | None:
        op = instruction.op
        assert type(op) is Convolve
        dtype = op.convolution.dtype
        if dtype.kind != "i":
            return as_real(flow, instruction) if dtype.kind == "c" else None
        inputs = instruction.inputs
        dtypes = [flow.specs[n].dtype for n in instruction.inputs]
        if op.convolution.primitive is Primitive.FILTER_GRADIENT and len(set(dtypes)) > 1:
            dtypes = [np.result_type(*dtypes)] * 2
        in_doubles = op.changed(mixed=(*dtypes, correlation.DOUBLE)).convolution
        if dtype != lanes.INT32 or self._takes_fft(in_doubles):
            op = doubles.ThroughDoubles(in_doubles, op.origin)
        elif (paired := lanes.in_pairs(flow, instruction)) is not None:
            return paired
        else:
            op = op.changed(mixed=(*dtypes, lanes.INT32))
        casts = zip(inputs, dtypes, strict=True)
        return flow.emit(
            op, *(n if flow.specs[n].dtype == d else flow.emit(Cast(d), n) for n, d in casts)
        )

    def operation(self, op: Op, operands: Sequence[Spec]) -> Kernel:
        results = op.infer(operands)
        if type(op) is doubles.ThroughDoubles and correlation.phases(op.convolution)[0]:
            return self._through_doubles(op.convolution)
        if type(op) is Chain:
            work: Work | None = chains.chain(
                [link.convolution for link in op.links], self.team, self._band
            )
        elif isinstance(op, Recurrence | LstmBackprop):
            work = recurrent.plan(op, operands, self.team)
        else:
            work = dispatch.plan(op, operands, results, self.team.machine)
        if work is None:
            return super().operation(op, operands)
        return work.kernel(self.team, *(allocator(known(r.shape), r.dtype) for r in results))

    def _through_doubles(self, convolution: Convolution) -> Kernel:
        plain = copy.copy(self)
        plain.planner = self._direct
        limits = {doubles.ROUNDS_EXACTLY: self, doubles.SUMS_EXACTLY: plain}
        if self._takes_fft(convolution):  # even on several digits, it beats the plain sum
            del limits[doubles.SUMS_EXACTLY]
        elif convolution.primitive is Primitive.FILTER_GRADIENT:
            del limits[doubles.ROUNDS_EXACTLY]  # Winograd's has no bound on its error to round by
        makers = {n: functools.partial(each.convolution, convolution) for n, each in limits.items()}
        return doubles.kernel(convolution, makers)

    def _takes_fft(self, convolution: Convolution) -> bool:
        correlations = [phase.correlation for phase in correlation.phases(convolution)[0]]
        if convolution.primitive is Primitive.FILTER_GRADIENT:
            return any(map(self.planner.gradient_fft, correlations))
        return bool(self.planner.forward_fft(correlations, constant_filter=False))

    def _band(self, convolution: Convolution) -> Work:
        alone = self.team._replace(threads=1)
        (phase,), _ = correlation.phases(convolution)
        plan = Planner(alone, direct_only=True).forward(phase.correlation, constant_filter=True)
        epilogue = Epilogue(convolution, alone.machine) if convolution.epilogue else None
        return convolutions.correlate(
            [(phase, plan)], alone, constant_filter=True, epilogue=epilogue
        )

    def convolution(self, convolution: Convolution) -> Kernel:
        phases, complete = correlation.phases(convolution)
        if phases and convolution.primitive is Primitive.FILTER_GRADIENT:
            return self._filter_gradient(convolution, phases[0])
        return self._correlate(convolution, phases, complete=complete)

    def _correlate(
        self, convolution: Convolution, phases: Sequence[Phase], *, complete: bool
    ) -> Kernel:
        shape = convolution.result_shape
        dtype = convolution.dtype
        constant = convolution.constant_filter
        epilogue = Epilogue(convolution, self.team.machine) if convolution.epilogue else None
        correlations = [phase.correlation for phase in phases]
        if fft := self.planner.forward_fft(correlations, constant_filter=constant):
            return self._by_fft(convolution, phases, fft, epilogue, complete=complete)
        is_cold = constant and convolution.all_filter_bytes > self.team.machine.l3_share_bytes
        planner = attrs.evolve(self.planner, cold_filter=True) if is_cold else self.planner
        plans: list[tuple[Phase, Forward]] = []
        if phases and convolution.primitive is Primitive.INPUT_GRADIENT:
            whole = correlation.transposed(convolution.geometry, correlations[0].dtypes)
            if folded := planner.folded(whole, correlations, constant_filter=constant):
                plans, complete = [(Phase(whole), folded)], True
        if not plans:
            phases = [s for p in phases for s in planner.strips(p, constant_filter=constant)]
            plans = [(p, planner.forward(p.correlation, constant_filter=constant)) for p in phases]
        result = epilogue.operands if epilogue else 2
        setup = [] if complete else [zeros(result, math.prod(shape) * dtype.itemsize)]
        work = convolutions.correlate(
            plans, self.team, constant_filter=constant, epilogue=epilogue, setup=setup
        )
        return work.kernel(self.team, allocator(shape, dtype))

    def _by_fft(
        self, convolution: Convolution, phases: Sequence[Phase], fft: Fft,
        epilogue: Epilogue | None, *, complete: bool,
    ) -> Kernel:  # fmt: skip
        parts = list(zip(phases, fft.blocks, strict=True))
        correlate = fourier.correlator(parts, self.team, fft.gain, self._directly)
        operands = epilogue.operands if epilogue else 2
        finish = epilogue and Work("", [epilogue.for_whole()], operands).writer(self.team)

        def write(x: np.ndarray, prepared: object, *rest: np.ndarray) -> None:
            if not complete:
                rest[-1].fill(0)
            correlate(x, prepared, rest[-1])
            if finish:
                finish(x, x, *rest)

        run = runner(write, operands, allocator(convolution.result_shape, convolution.dtype))
        return Kernel(
            run, fft.blocks[0].name, {1: fourier.TransformFilter.of(parts, self.team)}, write
        )

    def _directly(self, phase: Phase) -> Writer:
        plan = self._direct.forward(phase.correlation, constant_filter=False)
        work = convolutions.correlate([(phase, plan)], self.team, constant_filter=False)
        return work.writer(self.team)

    def _filter_gradient(self, convolution: Convolution, phase: Phase) -> Kernel:
        exact, shape, dtype = phase.correlation, convolution.result_shape, convolution.dtype
        is_cropped = exact.groups * exact.terms * exact.outputs < math.prod(shape)
        setup = [zeros(2, math.prod(shape) * dtype.itemsize)] * is_cropped
        if not (blocks := self.planner.gradient_fft(exact)):
            work = convolutions.filter_gradient(phase, self.planner.gradient, setup)
            return work.kernel(self.team, allocator(shape, dtype))

        def directly(part: Phase) -> Writer:
            return convolutions.filter_gradient(part, self._direct.gradient).writer(self.team)

        write = fourier.differentiator(phase, blocks, self.team, directly)
        return Kernel(runner(write, 2, allocator(shape, dtype)), blocks.name, write=write)
