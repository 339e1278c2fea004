"""Kernels of generated code: all of a convolution's stages, linked into one native call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.algorithms.base import FilterGradient, Forward
from tfconv.engines.cpu.correlation import Correlation, Phase
from tfconv.engines.cpu.job import STACK_SCRATCH_BYTES, Arena, Job, Operand, Stage, Team
from tfconv.engines.cpu.memory import Allocator, allocator, borrow, give_back
from tfconv.engines.cpu.packing import Packing
from tfconv.engines.protocol import Kernel

# The arrays that a job is called with. The workspace, which stages share, starts the scratch.
_FIRST, _SECOND, _RESULT, _WORKSPACE = map(Operand, range(4))

Run = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray]]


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
    job = team.link(_packing_stages(placements, _SECOND, packed) + stages, arena.size)
    return Kernel(_runner(job, result), name)


def gradient_kernel(
    exact: Correlation, plan: FilterGradient, team: Team, result: Allocator
) -> Kernel:
    stages, workspace_bytes = plan.stages(exact, _FIRST, _SECOND, _RESULT, _WORKSPACE)
    return Kernel(_runner(team.link(stages, workspace_bytes), result), plan.name)


def _runner(job: Job, allocate: Allocator) -> Run:
    native, scratch_bytes = job

    def run(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray]:
        result, scratch = allocate(), borrow(scratch_bytes)
        native(first, second, result, scratch)
        give_back(scratch)
        return (result,)

    def run_on_stack(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray]:
        result = allocate()
        native(first, second, result)
        return (result,)

    return run_on_stack if scratch_bytes <= STACK_SCRATCH_BYTES else run


class _Placement(NamedTuple):
    """A packing, with its offsets in bytes."""

    packing: Packing
    in_filter: int
    in_packed: int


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
    return _Packer(placements, _runner(job, allocator((size,), np.dtype(np.uint8))))
