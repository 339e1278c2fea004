"""Kernels of generated code: all of a convolution's stages, linked into one native call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.algorithms.base import FilterGradient, Forward
from tfconv.engines.cpu.correlation import Correlation, Phase
from tfconv.engines.cpu.job import Arena, Job, Operand, Stage, Team, aligned, scratch
from tfconv.engines.cpu.packing import Packing
from tfconv.engines.protocol import Kernel

_BYTES = np.dtype(np.uint8)
_ALIGNED_BYTES = 8192  # aligning a smaller array takes longer than it saves
# The arrays that a job is called with.
_FIRST, _SECOND, _RESULT, _WORKSPACE = map(Operand, range(4))

Allocator = Callable[[], np.ndarray]
Run = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray]]


def allocator(shape: tuple[int, ...], dtype: np.dtype, *, zeroed: bool = False) -> Allocator:
    if math.prod(shape) * dtype.itemsize < _ALIGNED_BYTES:
        return functools.partial(np.zeros if zeroed else np.empty, shape, dtype)
    return functools.partial(aligned, shape, dtype, zeroed=zeroed)


def correlation_kernel(
    plans: Sequence[tuple[Phase, Forward]], team: Team, result: Allocator, *, constant_filter: bool
) -> Kernel:
    packed = _SECOND if constant_filter else _WORKSPACE
    arena, placements, stages = Arena(), [], []
    for (exact, y_offset, w_offset), plan in plans:
        packed_at = arena.take(plan.packing.size, exact.compute.itemsize)
        placements.append(_Placement(plan.packing, w_offset * exact.dtype.itemsize, packed_at))
        y = Operand(_RESULT.array, y_offset * exact.dtype.itemsize)
        stages.append(plan.stage(exact, _FIRST, Operand(packed.array, packed_at), y))

    name = ", ".join(dict.fromkeys(plan.name for _, plan in plans))
    if len(plans) > 1:
        name += f" in {len(plans)} phases"
    if constant_filter:
        packer = _packer(tuple(placements), arena.size, team)
        return Kernel(_runner(team.link(stages), result), name, {1: packer})
    job = team.link(_packing_stages(placements, _SECOND, packed) + stages)
    return Kernel(_runner(job, result, _packed(placements, arena.size)), name)


def gradient_kernel(
    exact: Correlation, plan: FilterGradient, team: Team, result: Allocator
) -> Kernel:
    stages, workspace_bytes = plan.stages(exact, _FIRST, _SECOND, _RESULT, _WORKSPACE)
    workspace = allocator((workspace_bytes,), _BYTES) if workspace_bytes else None
    return Kernel(_runner(team.link(stages), result, workspace), plan.name)


def _runner(job: Job, allocate: Allocator, workspace: Allocator | None = None) -> Run:
    native, scratch_bytes = job

    def run(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray]:
        result = allocate()
        native(first, second, result, workspace and workspace(), scratch(scratch_bytes))
        return (result,)

    return run


class _Placement(NamedTuple):
    """A packing, with its offsets in bytes."""

    packing: Packing
    in_filter: int
    in_packed: int


def _packed(placements: Sequence[_Placement], size: int) -> Allocator:
    return allocator((size,), _BYTES, zeroed=any(p.packing.has_padding for p in placements))


def _packing_stages(
    placements: Sequence[_Placement], source: Operand, packed: Operand
) -> list[Stage]:
    return [
        stage
        for packing, in_filter, in_packed in placements
        for stage in packing.pack(
            Operand(source.array, in_filter), Operand(packed.array, in_packed)
        )
    ]


@attrs.frozen(cache_hash=True)
class _Packer:
    """The preparation of a constant filter."""

    placements: tuple[_Placement, ...]
    run: Run = attrs.field(eq=False)

    def __call__(self, weights: np.ndarray, /) -> np.ndarray:
        return self.run(weights, weights)[0]


@functools.lru_cache(maxsize=256)
def _packer(placements: tuple[_Placement, ...], size: int, team: Team) -> _Packer:
    job = team.link(_packing_stages(placements, _FIRST, _RESULT))
    return _Packer(placements, _runner(job, _packed(placements, size)))
