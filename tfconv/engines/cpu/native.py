"""Kernels of generated code: all of a convolution's stages, linked into one native call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.algorithms.base import FilterGradient, Forward
from tfconv.engines.cpu.correlation import Correlation, Phase
from tfconv.engines.cpu.job import STACK_SCRATCH_BYTES, Arena, Job, Stage, Team
from tfconv.engines.cpu.machine import CACHE_LINE
from tfconv.engines.cpu.memory import Allocator, allocator, borrow, give_back
from tfconv.engines.cpu.packing import Packing
from tfconv.engines.cpu.patch import round_up
from tfconv.engines.cpu.pool import FIRST, OWN, RESULT, SECOND, WORKSPACE, Operand
from tfconv.engines.protocol import Kernel

_OWN_FILTER_BYTES = 2 << 20

Run = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray]]


def correlation_kernel(
    plans: Sequence[tuple[Phase, Forward]], team: Team, result: Allocator, *, constant_filter: bool
) -> Kernel:
    arena, placements, stages = Arena(), [], []
    for (exact, y_offset, w_offset), plan in plans:
        size, w_at = plan.packing.size * exact.compute.itemsize, w_offset * exact.dtype.itemsize
        y = RESULT._replace(byte=y_offset * exact.dtype.itemsize)
        stage = plan.stage(exact, FIRST, SECOND, y)
        if constant_filter:
            placements.append(_Placement(plan.packing, w_at, arena.take(size, 1)))
            stages.append(
                stage._replace(operands=(FIRST, SECOND._replace(byte=placements[-1].in_packed), y))
            )
        else:
            stages += _with_packing(stage, plan.packing, SECOND._replace(byte=w_at), team, arena)

    name = ", ".join(dict.fromkeys(plan.name for _, plan in plans))
    if len(plans) > 1:
        name += f" in {len(plans)} phases"
    if constant_filter:
        packer = _packer(tuple(placements), arena.size, team)
        return Kernel(_runner(team.link(stages), result), name, {1: packer})
    return Kernel(_runner(team.link(stages, arena.size), result), name)


def _with_packing(
    stage: Stage, packing: Packing, w: Operand, team: Team, workspace: Arena
) -> list[Stage]:
    """A stage for a fed filter. Each thread packs a small one for itself.

    That spares a barrier, and lines that one core writes and another reads, which between distant
    cores can take longer than the whole convolution.
    """
    (x, _, y), size = (
        stage.operands,
        round_up(packing.size * packing.filter.compute.itemsize, CACHE_LINE),
    )
    packed = OWN._replace(byte=stage.scratch_bytes)
    prologue = packing.pack(w, packed)
    each_has = stage.cycles / min(team.threads, stage.tasks)
    if size <= _OWN_FILTER_BYTES and sum(step.cycles for step in prologue) < 0.4 * each_has:
        return [
            stage._replace(
                operands=(x, packed, y), scratch_bytes=packed.byte + size, prologue=prologue
            )
        ]
    packed = WORKSPACE._replace(byte=workspace.take(size, 1))
    return [*packing.pack(w, packed), stage._replace(operands=(x, packed, y))]


def gradient_kernel(
    exact: Correlation, plan: FilterGradient, team: Team, result: Allocator
) -> Kernel:
    stages, workspace_bytes = plan.stages(exact, FIRST, SECOND, RESULT, WORKSPACE)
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


@attrs.frozen(cache_hash=True)
class _Packer:
    """The preparation of a constant filter."""

    placements: tuple[_Placement, ...]
    run: Run = attrs.field(eq=False)

    def __call__(self, weights: np.ndarray, /) -> np.ndarray:
        return self.run(weights, weights)[0]


@functools.lru_cache(maxsize=256)
def _packer(placements: tuple[_Placement, ...], size: int, team: Team) -> _Packer:
    job = team.link(
        [
            stage
            for packing, in_filter, in_packed in placements
            for stage in packing.pack(
                FIRST._replace(byte=in_filter), RESULT._replace(byte=in_packed)
            )
        ]
    )
    return _Packer(placements, _runner(job, allocator((size,), np.dtype(np.uint8))))
