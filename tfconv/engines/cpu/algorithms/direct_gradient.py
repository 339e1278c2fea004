"""The direct filter gradient: the same product with its roles exchanged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import Correlation
from tfconv.engines.cpu.algorithms import partials
from tfconv.engines.cpu.algorithms.base import BOXES, PARAMETERS, FilterGradient, Stages, X, Y
from tfconv.engines.cpu.algorithms.direct import compact_spreads, is_matrix, is_planar
from tfconv.engines.cpu.blocking import Cost
from tfconv.engines.cpu.boxes import list_offsets, outer_sum, round_up, volume
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.machine import CACHE_LINE, Machine
from tfconv.engines.cpu.packing import Filter, Panels
from tfconv.engines.cpu.patch import Layout, Patch, Spread, Transfer, skewed
from tfconv.engines.cpu.pool import Operand
from tfconv.engines.cpu.routines.copy import Copy
from tfconv.engines.cpu.routines.product import Factors, Product, prefetch_streams, product_for
from tfconv.engines.cpu.summation import BLOCK, BUDGET, DEFAULT_BUDGET, default_block, totals_for
from tfconv.engines.forking import cached_property

_TOTALS = Y + 1
_CROWDING_PITCH = 2048  # pixels a multiple of this many bytes apart share two sets of the cache


class _Parameters(NamedTuple, Generic[N]):
    inputs: N
    outputs: N
    taps: N
    chunk: N
    block: N
    dy_pitch: N
    patch_at: N
    dy_at: N
    terms_at: N


class _Totals(NamedTuple, Generic[N]):
    """How a task's sums are laid out."""

    rows: N  # for a whole chunk of the inputs
    last_rows: N
    panel_size: N
    group_size: N


class _Finish(NamedTuple, Generic[N]):
    """For a task that keeps its sums in its scratch, as rows, and then copies them into dw."""

    totals_at: N
    pitch: N
    taps: N  # the offset of each in dw
    input_step: N


class DirectGradient(FilterGradient):
    """Taps and inputs are its rows, and pixels are its terms."""

    name = "direct"
    spill = 0.04

    def __init__(self, correlation: Correlation, machine: Machine, *, strict: bool) -> None:
        super().__init__(correlation, machine)
        c = correlation
        self.product = product_for(machine, c.compute, c.compute, c.outputs)
        self.block = BLOCK if strict else default_block(machine, self.product.width * self.itemsize)
        self.budget = BUDGET if strict else DEFAULT_BUDGET
        self.extents = (*c.positions, c.groups, c.inputs, c.outputs)
        self.granules = (*[1] * self.rank, 1, 16, self.product.width)
        self.reads_x = is_matrix(c) and c.groups * c.inputs * self.itemsize % _CROWDING_PITCH > 0
        # Every panel reads all of x along its pixels, so with many panels transposing it pays.
        has_many_panels = c.outputs >= 8 * self.product.width and c.taps == 1
        self.planar = not self.reads_x and (is_planar(c) or has_many_panels)

    def cost(self, box: Sequence[int]) -> Cost:
        c, (*counts, groups, inputs, outputs) = self.correlation, box
        pixels = math.prod(counts)
        gather, x_bytes = self.x_cycles(compact_spreads(c, box), box, inputs, planar=self.planar)
        gather *= 0.3 if self.reads_x else 1
        gather_dy, dy_bytes = self.y_cycles(box, outputs, planar=False)
        w_bytes = c.taps * inputs * outputs * self.itemsize
        product = self.product.cycles(c.taps * inputs, pixels, outputs, self.block)
        product += math.ceil(pixels / self.block) * w_bytes / 30
        cycles = groups * (gather + gather_dy + product) + pixels
        return Cost.of(self.machine, cycles, x_bytes + dy_bytes + w_bytes / 2 + 8 * pixels)

    def lay_out(self) -> None:
        c, (*counts, _, inputs, outputs) = self.correlation, self.box
        lanes = self.product.whole.lanes
        spreads = compact_spreads(c, counts)
        self.patch = Patch(spreads, counts, inputs, c.compute, planar=self.planar)
        self.dy = Patch([Spread()] * self.rank, counts, outputs, c.compute, padded_to=lanes)
        self.packing = Panels(Filter.of(c), self.product.width, 1)

        self.scratch = scratch = Arena()
        self.parameters = Table.of(
            _Parameters(
                inputs=c.inputs,
                outputs=c.outputs,
                taps=c.taps,
                chunk=inputs,
                block=self.block,
                dy_pitch=self.dy.pixel_pitch,
                patch_at=scratch.take(self.patch.size, self.itemsize),
                dy_at=scratch.take(self.dy.size, self.itemsize),
                terms_at=scratch.take(math.prod(counts)),
            )
        )

    def _totals(self, tap_size: int, pitch: int, panel_size: int, group_size: int) -> _Totals[int]:
        def rows(count: int) -> Table:
            channel = np.arange(count)
            in_patch = outer_sum([self.patch.tap_offsets(), channel * self.patch.channel_pitch])
            in_totals = outer_sum([np.arange(self.correlation.taps) * tap_size, channel * pitch])
            return Table.of_array(np.stack([in_patch, in_totals], axis=1))

        chunk = self.box[-2]
        return _Totals(rows(chunk), rows(self.correlation.inputs % chunk), panel_size, group_size)

    @cached_property
    def _in_parts(self) -> Table:
        p = self.packing
        return Table.of(self._totals(p.tap_size, p.width, p.panel_size, p.panels * p.panel_size))

    @cached_property
    def _in_scratch(self) -> tuple[Table, int]:
        """With the number of cells."""
        w, (*_, inputs, outputs) = self.packing.filter, self.box
        pitch = skewed(round_up(outputs, self.product.width), w.compute)
        taps = Table.of_array(w.tap_offsets())
        finish = _Finish(self.scratch.size, pitch, taps, w.input_step)
        totals = self._totals(inputs * pitch, pitch, self.product.width, 0)
        return Table.of(totals, finish), self.correlation.taps * inputs * pitch

    def stages(
        self, exact: Correlation, x: Operand, dy: Operand, dw: Operand, workspace: Operand
    ) -> Stages:
        c = self.correlation
        split = partials.Split.of(self, exact, self.packing.size, c.compute)
        blocks = split.boxes_per_part * math.ceil(math.prod(self.box[: self.rank]) / self.block)
        totals = totals_for(blocks, c.compute, self.block, self.budget)
        product = product_for(
            self.machine, c.compute, totals, round_up(c.outputs, self.product.whole.lanes)
        )
        # A task that has all the boxes of its channels writes dw itself, while its sums are warm.
        alone = split.parts == c.groups == 1
        layout, cells = self._in_scratch if alone else (self._in_parts, 0)
        tables = Table.of(
            [self.parameters, split.table, self.patch.of_x(exact), self.dy.of_y(exact), layout]
        )
        routine = _GradientTask(
            Transfer.gather(c), self.reads_x, product, Copy(totals, c.dtypes.w) if alone else None
        )
        scratch_bytes = self.scratch.size + round_up(cells * totals.itemsize, CACHE_LINE)
        operands = (x, dy, dw if alone else workspace)
        stage = Stage(routine, tables, operands, split.tasks, self.work, scratch_bytes)
        if alone:
            return Stages([stage], 0)
        return split.unpacked(stage, self.packing, totals, workspace, dw)


@attrs.frozen(cache_hash=True)
class _GradientTask(Routine):
    gather: Transfer
    reads_x: bool  # in place, so that only dy is gathered
    product: Product
    finish: Copy | None

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, dy: Pointer, result: Pointer,
    ) -> None:  # fmt: skip
        rank, panel = self.gather.rank, self.product.whole
        p = k.read(_Parameters, tables[PARAMETERS].pointer())
        share = partials.Share(k, tables[BOXES], task, channel_axes=3)
        (first_group, first_input, first_output), (groups, inputs, outputs) = share.channels
        x_layout = Layout(k, tables[X], rank)
        dy_layout = Layout(k, tables[Y], rank)
        patch = scratch.at_byte(p.patch_at)
        terms = scratch.at_byte(p.terms_at)
        dy_patch = scratch.at_byte(p.dy_at, panel.dtype)
        width, storage = self.product.width, self.gather.copy.source
        t = k.read(_Totals, tables[_TOTALS].pointer())
        rows = inputs.equals(p.chunk).select(t.rows, t.last_rows).pointer()
        if self.finish:
            f = k.read(_Finish, tables[_TOTALS].pointer() + len(t))
            totals = scratch.at_byte(f.totals_at, panel.totals)
        else:
            totals = share.part_of(result.of(panel.totals))
            totals += first_output // width * t.panel_size + first_input * width

        x_steps = x_layout.array_paces if self.reads_x else x_layout.paces
        with share.boxes(rank) as (box, earlier):
            list_offsets(k, terms, box.counts, (0, x_steps))
            tight, following = dy_layout.tight(k, box), share.box(rank, earlier + 1)
            streams = prefetch_streams(
                k,
                x_layout.region(x.of(storage), following),
                dy_layout.region(dy.of(storage), following),
            )
            with k.loop(first_group + groups, start=first_group) as group:
                channel = group * p.inputs + first_input
                if self.reads_x:
                    patch = x.of(storage) + (dot(box.origins, x_steps) + channel)
                else:
                    self.gather.call(k, x_layout, box, x, patch, channel, inputs)
                self.gather.call(
                    k, tight, box, dy, dy_patch, group * p.outputs + first_output, outputs
                )
                factors = Factors(
                    patch, rows, inputs * p.taps, terms, volume(box.counts), dy_patch, p.dy_pitch,
                    totals + group * t.group_size, accumulate=earlier, block=p.block,
                    streams=streams,
                )  # fmt: skip
                self.product.call(
                    k, factors, outputs.ceil_div(panel.lanes) * panel.lanes, width, t.panel_size
                )
        if self.finish:
            dw = result.of(self.finish.target) + (first_input * f.input_step + first_output)
            with k.loop(p.taps) as tap:
                ends = totals + tap * p.chunk * f.pitch, dw + f.taps.pointer()[tap]
                k.call(self.finish, *ends, inputs, f.pitch, f.input_step, outputs, 1, 1)
