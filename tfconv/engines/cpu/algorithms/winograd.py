"""Winograd's algorithm, fused: a task takes a box of tiles through all three stages in its cache.

Tiles that the guard refuses are computed directly, from the same patch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.algorithms import guard
from tfconv.engines.cpu.algorithms.base import Forward
from tfconv.engines.cpu.algorithms.guard import Extremes, PixelMagnitudes
from tfconv.engines.cpu.algorithms.tiling import Pairs, Tiled, Tiling, each_tile, transform_cycles
from tfconv.engines.cpu.algorithms.winograd_filter import Parts, Transformed, Verdict
from tfconv.engines.cpu.blocking import Cost
from tfconv.engines.cpu.codegen import Function, Index, Int, N, Pointer, Routine
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.codegen.values import bits_dtype
from tfconv.engines.cpu.correlation import Correlation, dense_steps
from tfconv.engines.cpu.job import Arena, Operand, Stage, Table
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.packing import Filter
from tfconv.engines.cpu.patch import Box, Layout, Transfer, grid, outer_sum, round_up, skewed
from tfconv.engines.cpu.routines.product import Factors, Product
from tfconv.engines.cpu.routines.transform import Place, Transform
from tfconv.engines.cpu.summation import BLOCK

_RANGE = 0.47  # of the exponents: 2**±60 in float32


class _Parameters(NamedTuple, Generic[N]):
    filter: N
    outputs: N
    dilations: N
    in_place: N
    pixels: N
    terms: N  # for direct sums
    term_count: N
    channel_terms: N
    tile_rows: N
    tile_pitch: N
    slot_step: N
    patch_at: N
    results_at: N
    maxima_at: N
    norms_at: N
    slots_at: N
    loads_at: N
    stores_at: N
    refused_at: N


class Winograd(Tiled, Forward):
    spill = 0.006

    def __init__(
        self, correlation: Correlation, machine: Machine, tiling: Tiling, *, constant_filter: bool
    ) -> None:
        super().__init__(correlation, machine, tiling)
        c = correlation
        self.extents = (*c.positions, c.groups, c.outputs)
        self.granules = (*self.tile_spans, 1, self.product.width)
        self._constant_filter = constant_filter
        self._filter_bytes = tiling.points * c.groups * c.inputs * c.outputs * c.compute.itemsize
        far = self._filter_bytes > 12 << 20
        self._bytes_per_cycle = 4 if far else 12

    @property
    def cycles(self) -> float:
        if self._constant_filter:
            return super().cycles
        vectors = self._filter_bytes / self.tiling.points / self.machine.vector_bytes
        transform = vectors * transform_cycles(self.tiling, "G")
        return super().cycles + transform + self._filter_bytes / self._bytes_per_cycle

    def cost(self, box: Sequence[int]) -> Cost:
        c, (*counts, groups, outputs) = self.correlation, box
        tiles, points, itemsize = self.count_tiles(counts), self.tiling.points, c.compute.itemsize
        inward, x_bytes = self.x_cost(counts, c.inputs)
        scatter, y_bytes = self.y_cycles(counts, outputs, planar=False)
        outward = tiles * -(-outputs // self.y_lanes) * transform_cycles(self.tiling, "A")
        products = points * self.product.cycles(tiles, c.inputs, outputs, guard.CHANNEL_BLOCK)
        stream = points * c.inputs * outputs * itemsize / self._bytes_per_cycle
        cycles = inward + max(products, stream) + 0.25 * min(products, stream) + outward + scatter
        slot_bytes = points * tiles * max(c.inputs, outputs) * itemsize
        return Cost.of(self.machine, groups * cycles, x_bytes + y_bytes + slot_bytes)

    def lay_out(self) -> None:
        c, (*counts, _, outputs), tiling = self.correlation, self.box, self.tiling
        itemsize, tiles = c.compute.itemsize, self.count_tiles(counts)
        self.packing = packing = Transformed(
            Filter.of(c), self.product.width, 1, tiling, self.y_lanes
        )
        self.patch, self.results = patch, results = self.patches(counts, c.inputs, outputs)
        tile_pitch = max(patch.pixel_pitch, results.pixel_pitch)
        slot_step = skewed(round_up(tiles * tile_pitch, 16), c.compute)
        in_place = c.y_channel_step == 1 and c.dtype == c.compute and c.outputs % self.y_lanes == 0
        self.scratch = scratch = Arena()
        self.parameters = Table.of(
            _Parameters(
                filter=Table.of(packing.parts),
                outputs=c.outputs,
                dilations=Table.of(axis.dilation for axis in c.axes),
                in_place=in_place,
                pixels=patch.pixels,
                terms=Table.of_array(outer_sum([patch.tap_offsets(), np.arange(c.inputs)])),
                term_count=c.terms,
                channel_terms=Table.of_array(np.arange(c.inputs)),
                tile_rows=Table.of_array(np.arange(tiles).repeat(2) * tile_pitch),
                tile_pitch=tile_pitch,
                slot_step=slot_step,
                patch_at=scratch.take(patch.size, itemsize),
                results_at=scratch.take(results.size, itemsize),
                maxima_at=scratch.take(patch.pixels + guard.SLACK, itemsize),
                norms_at=scratch.take(patch.pixels + guard.SLACK, itemsize),
                slots_at=scratch.take((tiling.points + 1) * slot_step, itemsize),
                loads_at=scratch.take(2 * tiles),
                stores_at=scratch.take(2 * tiles),
                refused_at=scratch.take(2 * math.prod(counts)),
            )
        )
        self.routine = _WinogradTask(
            tiling,
            Transfer.gather(c),
            PixelMagnitudes(c.compute, self.x_lanes, with_norms=True),
            tiling.transform("B", c.compute, self.x_lanes),
            self.product,
            tiling.transform("A", c.compute, self.y_lanes),
            Transfer.scatter(c, c.compute),
        )

    def stage(self, exact: Correlation, x: Operand, packed: Operand, y: Operand) -> Stage:
        boxes, tasks = grid(self.extents_for(exact), self.box)
        tables = Table.of(
            [self.parameters, boxes, self.patch.of_x(exact), self.results.of_y(exact)]
        )
        return Stage(self.routine, tables, (x, packed, y), tasks, self.work, self.scratch.size)


@attrs.frozen(cache_hash=True)
class _WinogradTask(Routine):
    tiling: Tiling
    gather: Transfer
    magnitudes: PixelMagnitudes
    inward: Transform
    product: Product
    outward: Transform
    scatter: Transfer

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, packed: Pointer, y: Pointer,
    ) -> None:  # fmt: skip
        rank = self.gather.rank
        box, channels = Box.locate(tables[1], rank + 2, task).split(rank)
        (first_group, first_output), (groups, outputs) = channels
        with k.loop(first_group + groups, start=first_group) as group:
            work = _Work(k, self, tables, scratch, box, packed, group, first_output, outputs)
            work.run(x, y)


class _Work:
    """In a kernel: one group's share of a task."""

    def __init__(
        self, k: Function, task: _WinogradTask, tables: Pointer, scratch: Pointer, box: Box,
        packed: Pointer, group: Int, first_output: Int, outputs: Int,
    ) -> None:  # fmt: skip
        self.k, self.task, self.scratch, self.box = k, task, scratch, box
        self.group, self.outputs = group, outputs
        self.dtype, rank = task.inward.dtype, task.gather.rank
        self.p = p = k.read(_Parameters, tables[0].pointer())
        self.f = k.read(Parts, p.filter.pointer())
        self.x_layout, self.y_layout = Layout(k, tables[2], rank), Layout(k, tables[3], rank)
        self.dilations = [p.dilations.pointer()[axis] for axis in range(rank)]
        self.packed, self.patch = packed.of(self.dtype), scratch.at_byte(p.patch_at, self.dtype)
        self.first_panel = group * self.f.panels + first_output // task.product.width
        self.first_channel = group * p.outputs + first_output

    def run(self, x: Pointer, y: Pointer) -> None:
        k, task, p, box = self.k, self.task, self.p, self.box
        inputs = self.f.inputs
        task.gather.call(k, self.x_layout, box, x, self.patch, self.group * inputs, inputs)

        # Whole tiles can be written straight into y.
        in_place = p.in_place > 0
        for count, scheme, dilation in zip(
            box.counts, task.tiling.schemes, self.dilations, strict=True
        ):
            in_place &= (count % (dilation * scheme.tile)).equals(0)
        in_y = y.of(self.dtype) + (dot(box.origins, self.y_layout.array_steps) + self.first_channel)
        steps = zip(self.y_layout.array_steps, self.y_layout.pitches, strict=True)
        results = Place(
            in_place.select(in_y, self.scratch.at_byte(p.results_at, self.dtype)),
            [in_place.select(*pair) for pair in steps],
        )

        verdict = Verdict.of_group(k, self.packed, self.f, self.group)
        loads, stores, refused = self._sort_tiles(results, verdict.ratio)
        with k.when(loads.count > 0):
            self._transform_and_multiply(loads, stores, results)
        with k.when(verdict.has_floors > 0):
            self._clamp(loads, stores, results)
        with k.when(refused.count > 0):
            factors = Factors(
                self.patch, refused.table, refused.count, p.terms.pointer(), p.term_count,
                self.packed + self.first_panel * self.f.panel_size, task.product.width,
                results.start, accumulate=0, block=BLOCK,
            )  # fmt: skip
            task.product.call(k, factors, self.outputs, self.f.panel_size)
        with k.when(~in_place):
            task.scatter.call(
                k, self.y_layout, box, y, results.start, self.first_channel, self.outputs
            )

    def _dilated(self, steps: Sequence[Index]) -> list[Int]:
        return [dilation * step for dilation, step in zip(self.dilations, steps, strict=True)]

    def _sort_tiles(self, results: Place, ratio: Int) -> tuple[Pairs, Pairs, Pairs]:
        """Where each safe tile is loaded from and stored to, and the pixels of the others."""
        k, p, schemes = self.k, self.p, self.task.tiling.schemes
        pixel_pitch, paces = self.x_layout.pitches[-1], self.x_layout.paces
        bits = bits_dtype(self.dtype)
        maxima, norms = maps = [self.scratch.at_byte(at, bits) for at in (p.maxima_at, p.norms_at)]
        k.call(self.task.magnitudes, self.patch, p.pixels, pixel_pitch, self.f.inputs, *maps)
        tap_steps = self._dilated([pitch // pixel_pitch for pitch in self.x_layout.pitches])
        for magnitudes in maps:
            guard.widen_to_windows(k, magnitudes, p.pixels, [s.taps for s in schemes], tap_steps)
        window_steps = [pace // pixel_pitch for pace in paces]

        loads, stores, refused = (
            Pairs(k, self.scratch.at_byte(at)) for at in (p.loads_at, p.stores_at, p.refused_at)
        )
        with each_tile(k, self.box, [s.tile for s in schemes], self.dilations) as tile:
            first, steps = dot(tile.corner, window_steps), self._dilated(window_steps)
            extremes = Extremes.over(k, maxima + first, norms + first, tile.counts, steps)
            safe = extremes.are_safe(self.dtype, ratio, _RANGE)
            source, target = dot(tile.corner, paces), dot(tile.corner, results.steps)
            with k.when(safe):
                slot = loads.count * p.tile_pitch
                loads.append(source, slot)
                stores.append(slot, target)
            with k.when(~safe), k.loops(tile.counts) as index:
                refused.append(
                    source + dot(index, self._dilated(paces)),
                    target + dot(index, self._dilated(results.steps)),
                )
        return loads, stores, refused

    def _transform_and_multiply(self, loads: Pairs, stores: Pairs, results: Place) -> None:
        k, task, p, f = self.k, self.task, self.p, self.f
        # Each point has a slot of tiles by channels. Its product overwrites the slot before, which
        # has just been read: half the memory, and all of it warm.
        slots = self.scratch.at_byte(p.slots_at, self.dtype)
        steps = dense_steps(task.inward.target_shape, p.slot_step)
        patch = Place(self.patch, self._dilated(self.x_layout.pitches))
        task.inward.call(
            k, patch, Place(slots + p.slot_step, steps), loads.table, loads.count, f.inputs
        )

        panel_size = f.inputs * task.product.width
        transformed = self.packed + (f.transformed_at + self.first_panel * panel_size)
        with k.loop(task.tiling.points) as point:
            slot = slots + point * p.slot_step
            factors = Factors(
                slot + p.slot_step, p.tile_rows.pointer(), loads.count, p.channel_terms.pointer(),
                f.inputs, transformed + point * f.point_step, task.product.width, slot,
                accumulate=0, block=guard.CHANNEL_BLOCK,
            )  # fmt: skip
            task.product.call(k, factors, self.outputs, panel_size)

        target = results._replace(steps=self._dilated(results.steps))
        task.outward.call(k, Place(slots, steps), target, stores.table, stores.count, self.outputs)

    def _clamp(self, loads: Pairs, stores: Pairs, results: Place) -> None:
        """Keep rounding from turning a sum of non-negative products negative."""
        k, task, schemes = self.k, self.task, self.task.tiling.schemes
        x_lanes, y_lanes = task.inward.lanes, task.outward.lanes
        floors = self.packed + (self.f.floors_at + self.first_panel * task.product.width)
        with k.loop(loads.count) as tile:
            cells, lowest = self.patch + loads.table[2 * tile], [k.zeros(x_lanes, self.dtype)]
            with k.loops([scheme.cells for scheme in schemes], carry=lowest) as index:
                pixel = cells + dot(index, self._dilated(self.x_layout.pitches))
                with k.loop(self.f.inputs, step=x_lanes, carry=lowest) as channel:
                    lowest[0] = lowest[0].min((pixel + channel).load(x_lanes))
            with k.when(~(lowest[0] < 0).any()), k.loops([s.tile for s in schemes]) as index:
                offset = stores.table[2 * tile + 1] + dot(index, self._dilated(results.steps))
                with k.loop(self.outputs, step=y_lanes) as channel:
                    sums = results.start + offset + channel
                    sums.store(sums.load(y_lanes).max((floors + channel).load(y_lanes)))
