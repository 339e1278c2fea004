"""Putting a convolution's stages together: packing its filter, its phases, and its epilogue."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import Correlation, Phase, halves
from tfconv.engines.cpu.algorithms.base import OWN_FILTER_BYTES, FilterGradient, Forward
from tfconv.engines.cpu.boxes import round_up
from tfconv.engines.cpu.job import Arena, Stage, Team
from tfconv.engines.cpu.machine import CACHE_LINE
from tfconv.engines.cpu.memory import allocator
from tfconv.engines.cpu.operations.epilogue import Epilogue
from tfconv.engines.cpu.packing import Packing
from tfconv.engines.cpu.pool import OWN, WORKSPACE, array
from tfconv.engines.cpu.work import Work
from tfconv.engines.protocol import Preparation

_MOST_TASK_CYCLES = 2e9


def correlate(
    plans: Sequence[tuple[Phase, Forward]], team: Team, *, constant_filter: bool,
    epilogue: Epilogue | None = None, setup: Sequence[Stage] = (),
) -> Work:  # fmt: skip
    """`setup` fills the cells of the result that no phase writes."""
    operands = epilogue.operands if epilogue else 2
    arena, placements, main = Arena(), [], []
    for (exact, y_offset, w_offset), plan in plans:
        packed_at = arena.take(_packed_bytes(plan.packing), 1) if constant_filter else 0
        placements.append(_Placement(plan.packing, w_offset * exact.dtypes.w.itemsize, packed_at))
        y = array(operands, y_offset * exact.dtypes.y.itemsize)
        main.append(plan.stage(exact, array(0), array(1, packed_at), y))

    last = []
    if epilogue:
        fused = [epilogue.into(stage, *pair) for stage, pair in zip(main, plans, strict=True)]
        if all(fused) and not setup:
            main = list(filter(None, fused))
        else:
            last.append(epilogue.for_whole())

    name = ", ".join(dict.fromkeys(plan.name for _, plan in plans)) or "zeros"
    if len(plans) > 1:
        name += f" in {len(plans)} parts"
    if constant_filter and plans:
        prepare = _packer(tuple(placements), arena.size, team)
        return Work(name, [*setup, *main, *last], operands, 0, {1: prepare})
    stages = list(setup)
    for stage, (_, plan), placement in zip(main, plans, placements, strict=True):
        stages += _with_packing(stage, plan, placement.in_filter, team, arena)
    return Work(name, [*stages, *last], operands, arena.size)


def filter_gradient(
    phase: Phase, plan_for: Callable[[Correlation], FilterGradient], setup: Sequence[Stage] = ()
) -> Work:
    """The parts of a huge filter's sum are too few for Ctrl-C, so that goes by boxes of taps."""
    c = phase.correlation
    dy = array(1, phase.y_offset * c.dtypes.y.itemsize)
    dw, plan = array(2, phase.w_offset * c.dtypes.w.itemsize), plan_for(c)
    stages, workspace_bytes = plan.stages(c, array(0), dy, dw, WORKSPACE)
    if c.taps > 1 and stages[0].cycles > _MOST_TASK_CYCLES * stages[0].tasks:
        boxes = halves([range(axis.taps) for axis in c.axes])
        works = [filter_gradient(phase.with_taps(box), plan_for) for box in boxes]
        stages = [stage for work in works for stage in work.stages]
        workspace_bytes = max(work.workspace_bytes for work in works)
    return Work(plan.name, [*setup, *stages], 2, workspace_bytes)


@functools.lru_cache(maxsize=256)
def _packed_bytes(packing: Packing) -> int:
    return packing.size * packing.filter.compute.itemsize


def _with_packing(
    stage: Stage, plan: Forward, w_at: int, team: Team, workspace: Arena
) -> list[Stage]:
    """A stage for a fed filter. Each thread packs a small one, or a large one's sections, itself.

    That spares a barrier, and lines that one core writes and another reads, which between distant
    cores can take longer than the whole convolution.
    """
    x, _, y = stage.operands
    size = round_up(_packed_bytes(plan.packing), CACHE_LINE)
    packed = OWN._replace(byte=stage.scratch_bytes)
    prologues = [each.pack(array(1, w_at + start), packed) for start, each in plan.sections]
    each_has = stage.cycles / min(team.threads, stage.tasks)
    is_light = size <= OWN_FILTER_BYTES and sum(s.cycles for s in prologues[0]) < 0.4 * each_has
    if is_light or len(prologues) > 1:
        stage = stage._replace(scratch_bytes=packed.byte + size, prologues=prologues)
        return [stage._replace(operands=(x, packed, y))]
    packed = WORKSPACE._replace(byte=workspace.take(size, 1))
    return [*plan.packing.pack(array(1, w_at), packed), stage._replace(operands=(x, packed, y))]


class _Placement(NamedTuple):
    """A packing, with its offsets in bytes."""

    packing: Packing
    in_filter: int
    in_packed: int


@attrs.frozen(cache_hash=True)
class _Packer:
    """The preparation of a constant filter."""

    placements: tuple[_Placement, ...]
    size: int
    run: Callable[[np.ndarray], tuple[np.ndarray, ...]] = attrs.field(eq=False)

    def __call__(self, weights: np.ndarray, /) -> np.ndarray:
        return self.run(weights)[0]


@functools.lru_cache(maxsize=256)
def _packer(placements: tuple[_Placement, ...], size: int, team: Team) -> _Packer:
    stages = [
        stage
        for packing, in_filter, in_packed in placements
        for stage in packing.pack(array(0, in_filter), array(1, in_packed))
    ]
    kernel = Work("packing", stages, 1).kernel(team, allocator((size,), np.dtype(np.uint8)))
    return _Packer(placements, size, kernel.run)


def packer(packing: Packing, team: Team) -> Preparation:
    return _packer((_Placement(packing, 0, 0),), _packed_bytes(packing), team)


class Packers:
    """The packings that several plans want of one filter, side by side in one buffer."""

    def __init__(self) -> None:
        self._arena = Arena()
        self._offsets: dict[_Packer, int] = {}

    def offset(self, each: Preparation) -> int:
        assert isinstance(each, _Packer)
        if each not in self._offsets:
            self._offsets[each] = self._arena.take(each.size, 1)
        return self._offsets[each]

    def joined(self, team: Team) -> Preparation:
        placements = tuple(
            placement._replace(in_packed=placement.in_packed + offset)
            for each, offset in self._offsets.items()
            for placement in each.placements
        )
        return _packer(placements, self._arena.size, team)
