"""Winograd's algorithm, fused: a task takes a box of tiles through all three stages in its cache.

Tiles that the guard refuses are computed directly, from the same patch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import Correlation, dense_steps
from tfconv.engines.cpu.algorithms import guard
from tfconv.engines.cpu.algorithms.base import (
    BOXES,
    OWN_FILTER_BYTES,
    PARAMETERS,
    PanelForward,
    X,
    Y,
)
from tfconv.engines.cpu.algorithms.guard import PixelMagnitudes
from tfconv.engines.cpu.algorithms.signs import Signs
from tfconv.engines.cpu.algorithms.sorting import ForwardSorter, Sorted, Tiles, make_room
from tfconv.engines.cpu.algorithms.tiling import Tiled, Tiling
from tfconv.engines.cpu.algorithms.winograd_filter import Parts, Transformed, Verdict
from tfconv.engines.cpu.blocking import Cost
from tfconv.engines.cpu.boxes import Box, outer_sum, round_up
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.job import Arena, Table
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.packing import Filter
from tfconv.engines.cpu.patch import Layout, Transfer, skewed
from tfconv.engines.cpu.routines.product import Factors, Product, Repeats
from tfconv.engines.cpu.routines.transform import Place, Transform
from tfconv.engines.cpu.summation import BLOCK
from tfconv.engines.forking import cached_property

_SECTION_SHARE = 0.3  # of the level-3 cache
_NEAR, _FAR = 12, 4  # bytes of the filter in each cycle


class _Parameters(NamedTuple, Generic[N]):
    filter: N
    last_filter: N  # that of a last, narrower section
    room: N
    outputs: N
    section: N
    in_place: N
    careful_bonus: N
    terms: N  # for direct sums
    term_count: N
    channel_terms: N
    tile_rows: N
    slot_step: N
    slots_at: N


class Winograd(Tiled, PanelForward):
    """With `in_sections`, a thread transforms the filter for a few outputs, and then uses that.

    Each section transforms x anew, but a large fed filter does not go out to memory and back.
    """

    spill = 0.02

    def __init__(
        self, correlation: Correlation, machine: Machine, tiling: Tiling, *,
        constant_filter: bool, cold_filter: bool, in_sections: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(correlation, machine, tiling)
        c, width = correlation, self.product.width
        assert not in_sections or (c.groups == 1 and not constant_filter)
        self._constant_filter = constant_filter
        output_bytes = tiling.points * c.groups * c.inputs * self.itemsize
        self._filter_bytes = output_bytes * c.outputs
        self.section = c.outputs
        if in_sections:
            fitting = max(int(_SECTION_SHARE * machine.l3_share_bytes) // output_bytes // width, 1)
            count = round_up(-(-c.outputs // (fitting * width)), machine.nominal_threads)
            self.section = min(round_up(-(-c.outputs // count), width), c.outputs)
        self.section_count = -(-c.outputs // self.section)
        self.extents = (*c.positions, c.groups, self.section)
        self.granules = (*self.tile_spans, 1, self.section if self.section_count > 1 else width)
        is_far = cold_filter or output_bytes * self.section > machine.l3_share_bytes
        self._bytes_per_cycle = _FAR if is_far else _NEAR

    @property
    def cycles(self) -> float:
        if self._constant_filter:
            return super().cycles
        vectors = self._filter_bytes / self.tiling.points / self.machine.vector_bytes
        transform = vectors * self.tiling.cycles["G"]
        # The larger what is written, the more of it is no longer in any cache.
        crowding = self._filter_bytes / self.section_count / self.machine.l3_share_bytes
        writing = self._filter_bytes * min(0.05 + 0.4 * crowding, 0.4)
        if self.section_count == 1 and self._filter_bytes > OWN_FILTER_BYTES:
            writing += 0.2 * self._filter_bytes  # each core reads what the others have written
        return super().cycles * self.correlation.outputs / self.section + transform + writing

    def _choose_box(self, threads: int) -> tuple[tuple[int, ...], float]:
        if self._filter_bytes < _SECTION_SHARE * self.machine.l3_share_bytes:
            self._bytes_per_cycle = _NEAR  # however cold it is for the first box
        box, work = self._search(self.extents, -(-threads // self.section_count))
        return box, work * self.section_count

    def extents_for(self, exact: Correlation) -> tuple[int, ...]:
        return (*exact.positions, exact.groups, exact.outputs)

    @cached_property
    def sections(self) -> list[tuple[int, Transformed]]:
        whole, found = Filter.of(self.correlation), []
        for first in range(0, whole.outputs, self.section):
            part = whole._replace(outputs=min(whole.outputs - first, self.section))
            packing = Transformed(part, self.product.width, 1, self.tiling, self.y_lanes)
            found.append((first * whole.output_step * whole.dtype.itemsize, packing))
        return found

    def cost(self, box: Sequence[int]) -> Cost:
        c, (*counts, groups, outputs) = self.correlation, box
        tiles, points, itemsize = self.count_tiles(counts), self.tiling.points, self.itemsize
        inward, x_bytes = self.x_cost(counts, c.inputs)
        scatter, y_bytes = self.y_cycles(counts, outputs, planar=False)
        outward = tiles * -(-outputs // self.y_lanes) * self.tiling.cycles["A"]
        products = points * self.product.cycles(tiles, c.inputs, outputs, guard.CHANNEL_BLOCK)
        stream = points * c.inputs * outputs * itemsize / self._bytes_per_cycle
        cycles = inward + max(products, stream) + 0.5 * min(products, stream) + outward + scatter
        slot_bytes = points * tiles * max(c.inputs, outputs) * itemsize
        return Cost.of(self.machine, groups * cycles, x_bytes + y_bytes + slot_bytes)

    def lay_out(self) -> None:
        c, (*counts, _, outputs), tiling = self.correlation, self.box, self.tiling
        itemsize, tiles = self.itemsize, self.count_tiles(counts)
        # A box has a whole section, and the slowest axis of the grid runs through the sections.
        assert self.section_count == 1 or outputs == self.section
        self.packing = packing = self.sections[0][1]
        self.patch, self.results = patch, results = self.patches(counts, c.inputs, outputs)
        tile_pitch = max(patch.pixel_pitch, results.pixel_pitch)
        slot_step = skewed(round_up(tiles * tile_pitch, 16), c.compute)
        in_place = (
            c.y_channel_step == 1 and c.dtypes.y == c.compute and c.outputs % self.y_lanes == 0
        )
        self.scratch = scratch = Arena()
        self.parameters = Table.of(
            _Parameters(
                filter=Table.of(packing.parts),
                last_filter=Table.of(self.sections[-1][1].parts),
                room=make_room(
                    scratch, itemsize, tiling.schemes, patch, results, tiles, (tile_pitch,) * 2
                ),
                outputs=c.outputs,
                section=self.section,
                in_place=in_place,
                careful_bonus=guard.careful_bonus(c.compute, c.inputs),
                terms=Table.of_array(outer_sum([patch.tap_offsets(), np.arange(c.inputs)])),
                term_count=c.terms,
                channel_terms=Table.of_array(np.arange(c.inputs)),
                tile_rows=Table.of_array(np.arange(tiles).repeat(2) * tile_pitch),
                slot_step=slot_step,
                slots_at=scratch.take((tiling.points + 1) * slot_step, itemsize),
            )
        )
        self.routine = _WinogradTask(
            tiling,
            Transfer.gather(c),
            ForwardSorter(self.rank, PixelMagnitudes(c.compute, self.x_lanes, with_norms=True)),
            tiling.transform("B", c.compute, self.x_lanes),
            self.product,
            tiling.transform("A", c.compute, self.y_lanes),
            *self.signs,
            Transfer.scatter(c, c.compute),
        )


@attrs.frozen(cache_hash=True)
class _WinogradTask(Routine):
    tiling: Tiling
    gather: Transfer
    sorter: ForwardSorter
    inward: Transform
    product: Product
    outward: Transform
    x_signs: Signs
    y_signs: Signs
    scatter: Transfer

    hot = False

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, packed: Pointer, y: Pointer,
    ) -> None:  # fmt: skip
        rank, dtype, width = self.gather.rank, self.inward.dtype, self.product.width
        p = k.read(_Parameters, tables[PARAMETERS].pointer())
        box, channels = Box.locate(tables[BOXES], rank + 2, task).split(rank)
        (first_group, first_output), (groups, outputs) = channels
        section, in_section = divmod(first_output, p.section)
        is_last = (section + 1) * p.section > p.outputs
        parts = k.read(Parts, is_last.select(p.last_filter, p.filter).pointer())
        packed = packed.of(dtype)
        x_layout = Layout(k, tables[X], rank)
        y_layout = Layout(k, tables[Y], rank)
        tiles, inputs = Tiles(k, p.room, scratch, rank, dtype), parts.inputs

        along = self.tiling.along

        # Whole tiles can be written straight into y.
        in_place = p.in_place > 0
        for count, axis in zip(box.counts, tiles.axes, strict=True):
            in_place &= (count % (axis.dilation * axis.tile)).equals(0)
        y_steps = list(map(in_place.select, y_layout.array_steps, y_layout.pitches))

        with k.loop(first_group + groups, start=first_group) as group:
            channel = group * p.outputs + first_output
            panel = group * parts.panels + in_section // width
            in_y = y.of(dtype) + (dot(box.origins, y_layout.array_steps) + channel)
            results = Place(in_place.select(in_y, tiles.y), along(tiles.dilated(y_steps)))
            verdict = Verdict.of_group(k, packed, parts, group)
            self.gather.call(k, x_layout, box, x, tiles.x, group * inputs, inputs)
            settings = verdict.ratio, verdict.faintest, p.careful_bonus
            safe, _, refused = found = self.sorter.call(
                k, tiles, x_layout, box, y_steps, inputs, settings
            )

            patch = Place(tiles.x, along(tiles.dilated(x_layout.pitches)))
            with k.when(safe > 0):
                weights = packed + (parts.transformed_at + panel * inputs * width)
                self._three_stages(k, p, parts, tiles, found, patch, weights, results, outputs)
            with k.when(verdict.has_floors > 0), k.loop(2 * safe, step=2) as entry:
                cells, sums = self.inward.source_shape, self.outward.target_shape
                floors = packed + (parts.floors_at + panel * width)
                with k.when(
                    ~self.x_signs.any_negative(k, patch, cells, tiles.x_tiles + entry, 1, inputs)
                ):
                    self.y_signs.raise_to(
                        k, results, sums, tiles.y_tiles + entry + 1, outputs, floors
                    )
            with k.when(refused > 0):
                factors = Factors(
                    tiles.x, tiles.refused, refused, p.terms.pointer(), p.term_count,
                    packed + panel * parts.panel_size, width, results.start,
                    accumulate=0, block=BLOCK,
                )  # fmt: skip
                self.product.call(k, factors, outputs, parts.panel_size)
            with k.when(~in_place):
                self.scatter.call(k, y_layout, box, y, tiles.y, channel, outputs)

    def _three_stages(
        self, k: Function, p: _Parameters[Int], parts: Parts[Int], tiles: Tiles, found: Sorted,
        patch: Place, weights: Pointer, results: Place, outputs: Int,
    ) -> None:  # fmt: skip
        # Each point has a slot of tiles by channels. Its product overwrites the slot before, which
        # has just been read: half the memory, and all of it warm.
        width, count = self.product.width, found.safe
        products = tiles.scratch.at_byte(p.slots_at, weights.dtype)
        factors = products + p.slot_step
        steps = dense_steps(self.inward.target_shape, p.slot_step)
        self.inward.call(k, patch, Place(factors, steps), tiles.x_tiles, count, parts.inputs)
        first = Factors(
            factors, p.tile_rows.pointer(), count, p.channel_terms.pointer(), parts.inputs,
            weights, width, products, accumulate=0, block=guard.CHANNEL_BLOCK, finite=1,
        )  # fmt: skip
        # Careful tiles take their turn at each point, while its weights are still in the cache.
        at_once = (found.careful > 0).select(k.int(1), k.int(self.tiling.points))
        points = Repeats(at_once, p.slot_step, parts.point_step, p.slot_step)
        usual = count - found.careful
        with k.loop(self.tiling.points, step=at_once) as point:
            here = first._replace(
                a=factors + point * p.slot_step,
                b=weights + point * parts.point_step,
                c=products + point * p.slot_step,
            )
            self.product.call(
                k, here._replace(row_count=usual), outputs, parts.inputs * width, repeats=points
            )
            with k.when(found.careful > 0):
                careful = here._replace(
                    rows=here.rows + 2 * usual, row_count=found.careful, block=guard.CAREFUL_BLOCK
                )
                self.product.call(k, careful, outputs, parts.inputs * width)
        self.outward.call(k, Place(products, steps), results, tiles.y_tiles, count, outputs)
