"""The CPU engine: plans each convolution and links its stages into one native call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from tfconv.engines.cpu import correlation, planner
from tfconv.engines.cpu.correlation import Phase
from tfconv.engines.cpu.job import Arena, Job, Operand, Stage, aligned, link, scratch
from tfconv.engines.cpu.machine import Machine, host
from tfconv.engines.cpu.packing import Packing
from tfconv.engines.cpu.pool import MOST_THREADS
from tfconv.engines.cpu.threads import default_threads
from tfconv.engines.host import HostEngine
from tfconv.engines.protocol import Kernel
from tfconv.ops.geometry import Convolution, Primitive

_BYTES = np.dtype(np.uint8)
_ALIGNED_BYTES = 8192  # aligning a smaller array takes longer than it saves
# The arrays that a job is called with.
_FIRST, _SECOND, _RESULT, _WORKSPACE = map(Operand, range(4))


class CpuEngine(HostEngine):
    def __init__(
        self, threads: int | None = None, algorithm: str = "auto", machine: Machine | None = None
    ) -> None:
        self.threads = min(threads or default_threads(), MOST_THREADS)
        self.direct_only = algorithm == "direct"
        self.machine = machine or host()

    def convolution(self, convolution: Convolution) -> Kernel:
        geometry, dtype = convolution.geometry, convolution.dtype
        if 0 in (*geometry.input_shape, *geometry.output_shape):
            return Kernel(lambda *_: (np.zeros(convolution.result_shape, dtype),), "empty")
        match convolution.primitive:
            case Primitive.FORWARD:
                phases, complete = [Phase(correlation.forward(geometry, dtype))], True
            case Primitive.INPUT_GRADIENT:
                phases, complete = correlation.input_gradient(geometry, dtype)
            case Primitive.FILTER_GRADIENT:
                return self._filter_gradient(convolution)
        return self._correlate(convolution, phases, complete=complete)

    def _correlate(
        self, convolution: Convolution, phases: Sequence[Phase], *, complete: bool
    ) -> Kernel:
        itemsize, constant = convolution.dtype.itemsize, convolution.constant_filter
        packed = _SECOND if constant else _WORKSPACE
        arena, placements, stages, names = Arena(), [], [], {}
        for exact, y_offset, w_offset in phases:
            plan = planner.plan_forward(
                planner.typical(exact), self.machine, self.threads,
                direct_only=self.direct_only, constant_filter=constant,
            )  # fmt: skip
            packed_at = arena.take(plan.packing.size, exact.compute.itemsize)
            placements.append((plan.packing, w_offset * itemsize, packed_at))
            y = _RESULT._replace(byte=y_offset * itemsize)
            stages.append(plan.stage(exact, _FIRST, packed._replace(byte=packed_at), y))
            names[plan.name] = None

        name = ", ".join(names) or "empty"
        if len(phases) > 1:
            name += f" in {len(phases)} phases"
        result = _allocator(convolution.result_shape, convolution.dtype, zeroed=not complete)
        if constant:
            packer = _packer(tuple(placements), arena.size, self.machine, self.threads)
            return Kernel(_runner(self._link(stages), result), name, {1: packer})
        stages = _packing_stages(placements, _SECOND, packed) + stages
        return Kernel(_runner(self._link(stages), result, _packed(placements, arena.size)), name)

    def _filter_gradient(self, convolution: Convolution) -> Kernel:
        exact = correlation.forward(convolution.geometry, convolution.dtype)
        plan = planner.plan_gradient(
            planner.typical(exact), self.machine, direct_only=self.direct_only
        )
        stages, workspace_bytes = plan.stages(exact, _FIRST, _SECOND, _RESULT, _WORKSPACE)
        result = _allocator(convolution.result_shape, convolution.dtype)
        workspace = _allocator((workspace_bytes,), _BYTES) if workspace_bytes else None
        return Kernel(_runner(self._link(stages), result, workspace), plan.name)

    def _link(self, stages: Sequence[Stage]) -> Job:
        return link(stages, self.machine, self.threads)


Allocator = Callable[[], np.ndarray]
# A packing, with its offsets in bytes into the filter and into the packed buffer.
Placement = tuple[Packing, int, int]


def _allocator(shape: tuple[int, ...], dtype: np.dtype, *, zeroed: bool = False) -> Allocator:
    if math.prod(shape) * dtype.itemsize < _ALIGNED_BYTES:
        return functools.partial(np.zeros if zeroed else np.empty, shape, dtype)
    return functools.partial(aligned, shape, dtype, zeroed=zeroed)


def _runner(
    job: Job, allocate: Allocator, workspace: Allocator | None = None
) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray]]:
    native, scratch_bytes = job

    def run(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray]:
        result = allocate()
        native(first, second, result, workspace and workspace(), scratch(scratch_bytes))
        return (result,)

    return run


def _packed(placements: Sequence[Placement], size: int) -> Allocator:
    return _allocator((size,), _BYTES, zeroed=any(p.has_padding for p, _, _ in placements))


def _packing_stages(
    placements: Sequence[Placement], source: Operand, packed: Operand
) -> list[Stage]:
    return [
        stage
        for packing, source_at, packed_at in placements
        for stage in packing.pack(source._replace(byte=source_at), packed._replace(byte=packed_at))
    ]


@attrs.frozen(cache_hash=True)
class _Packer:
    """The preparation of a constant filter."""

    placements: tuple[Placement, ...]
    run: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray]] = attrs.field(eq=False)

    def __call__(self, weights: np.ndarray, /) -> np.ndarray:
        return self.run(weights, weights)[0]


@functools.lru_cache(maxsize=256)
def _packer(
    placements: tuple[Placement, ...], size: int, machine: Machine, threads: int
) -> _Packer:
    job = link(_packing_stages(placements, _FIRST, _RESULT), machine, threads)
    return _Packer(placements, _runner(job, _packed(placements, size)))
