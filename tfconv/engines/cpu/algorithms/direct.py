"""The direct algorithm with vectors along the channels: a matrix product over a patch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.correlation import Correlation
from tfconv.engines.cpu.algorithms.base import BOXES, PARAMETERS, PanelForward, X, Y
from tfconv.engines.cpu.blocking import Cost
from tfconv.engines.cpu.boxes import Box, list_offsets, outer_sum, volume
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine
from tfconv.engines.cpu.codegen.function import dot
from tfconv.engines.cpu.job import Arena, Stage, Table
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.cpu.packing import Filter, Panels
from tfconv.engines.cpu.patch import Layout, Patch, Spread, Transfer
from tfconv.engines.cpu.routines.expression import Afterwards
from tfconv.engines.cpu.routines.product import (
    Factors,
    Product,
    dots_for,
    prefetch_streams,
    product_for,
)
from tfconv.engines.cpu.summation import DEFAULT_BUDGET, default_block, summation, totals_for


def compact_spreads(correlation: Correlation, box: Sequence[int]) -> list[Spread]:
    return [Spread.compact(axis, count) for axis, count in zip(correlation.axes, box, strict=False)]


def is_planar(correlation: Correlation) -> bool:
    """The product broadcasts single cells of x, so the patch may as well keep x's own order."""
    return correlation.x_channel_step != 1 or correlation.inputs == 1


def is_matrix(correlation: Correlation) -> bool:
    """Whether a product can take x as it is, without a patch."""
    c = correlation
    unpadded = all(a.before == 0 and a.extent > (a.positions - 1) * a.stride for a in c.axes)
    return unpadded and c.taps == c.x_channel_step == 1 and c.dtypes.x == c.compute


class _Parameters(NamedTuple, Generic[N]):
    inputs: N
    outputs: N
    terms: N
    term_count: N
    block: N
    panel_size: N
    group_size: N
    patch_at: N
    results_at: N
    rows_at: N
    streams_x: N  # whether the filter stays in cache, which frees the prefetcher for the next box


class Direct(PanelForward):
    name = "direct"

    def __init__(
        self, correlation: Correlation, machine: Machine, *, strict: bool, dots: bool = False
    ) -> None:
        """`strict` asks for the bound of `algorithm="direct"`.

        With `dots`, vectors run along the inputs, which suits few outputs.
        """
        super().__init__(correlation, machine)
        c = correlation
        self.depth = machine.lanes(c.compute, c.inputs) if dots else 1  # the inputs in one term
        self.terms = c.taps * -(-c.inputs // self.depth)
        self.block, totals = summation(self.terms + self.depth - 1, c.compute)
        if dots:
            self.name = "direct by dot products"
            self.product = dots_for(machine, c.compute, totals, c.outputs, self.depth)
        else:
            self.product = product_for(machine, c.compute, totals, c.outputs)
        if not (strict or dots):
            self.block = default_block(machine, self.product.width * self.itemsize)
            blocks = -(-self.terms // self.block)
            totals = totals_for(blocks, c.compute, self.block, DEFAULT_BUDGET)
            self.product = product_for(machine, c.compute, totals, c.outputs)
        self.planar = is_planar(c) and not dots
        self.in_place = (c.y_channel_step == 1 or c.outputs == 1) and totals == c.dtypes.y
        self.reads_x = is_matrix(c) and c.inputs % self.depth == 0
        self.extents = (*c.positions, c.groups, c.outputs)
        self.granules = (*[1] * self.rank, 1, self.product.whole.columns)

    def cost(self, box: Sequence[int]) -> Cost:
        c, (*counts, groups, outputs) = self.correlation, box
        pixels = math.prod(counts)
        gather, x_bytes = self.x_cycles(compact_spreads(c, box), box, c.inputs, planar=self.planar)
        gather *= 0.3 if self.reads_x else 1
        scatter, y_bytes = self.y_cycles(box, outputs, planar=False)
        w_bytes = c.terms * outputs * self.itemsize
        # The filter streams in from a far cache once per box.
        product = self.product.cycles(pixels, self.terms, outputs, self.block) + w_bytes / 100
        cycles = gather + max(product, w_bytes / 10) + scatter * (0.2 if self.in_place else 1)
        return Cost.of(self.machine, groups * cycles + 2 * pixels, x_bytes + y_bytes + 16 * pixels)

    def lay_out(self) -> None:
        c = self.correlation
        *counts, _, outputs = self.box
        totals = self.product.whole.totals
        packing = Panels(Filter.of(c), self.product.width // self.depth, self.depth)
        self.packing = packing
        spreads = compact_spreads(c, counts)
        patch = Patch(
            spreads, counts, c.inputs, c.compute, planar=self.planar, padded_to=self.depth
        )
        self.patch = patch
        self.results = Patch([Spread()] * self.rank, counts, outputs, totals)
        channels = np.arange(0, c.inputs, self.depth) * patch.channel_pitch
        self.scratch = scratch = Arena()
        self.parameters = Table.of(
            _Parameters(
                inputs=c.inputs,
                outputs=c.outputs,
                terms=Table.of_array(outer_sum([patch.tap_offsets(), channels])),
                term_count=self.terms,
                block=self.block,
                panel_size=packing.panel_size,
                group_size=packing.panels * packing.panel_size,
                patch_at=scratch.take(patch.size, self.itemsize),
                results_at=scratch.take(0 if self.in_place else self.results.size, totals.itemsize),
                rows_at=scratch.take(2 * math.prod(counts)),
                streams_x=self.box[-2] == c.groups
                and packing.size * self.itemsize < self.machine.l2_bytes / 1.9,
            )
        )
        scatter = None if self.in_place else Transfer.scatter(c, totals)
        self.routine: _DirectTask = _DirectTask(
            self.rank,
            c.dtypes.x,
            None if self.reads_x else Transfer.gather(c),
            self.product,
            scatter,
        )

    def absorb(self, stage: Stage, afterwards: Afterwards) -> Stage | None:
        if not self.in_place:
            return None
        product = self.product.followed_by(afterwards)
        return stage._replace(routine=attrs.evolve(self.routine, product=product))


@attrs.frozen(cache_hash=True)
class _DirectTask(Routine):
    rank: int
    storage: np.dtype
    gather: Transfer | None  # None where the product can read x itself
    product: Product
    scatter: Transfer | None  # None where it can write straight into y

    def emit(
        self, k: Function, tables: Pointer, task: Int, scratch: Pointer,
        x: Pointer, packed: Pointer, y: Pointer, arrays: Int,
    ) -> None:  # fmt: skip
        rank, panel, x = self.rank, self.product.whole, x.of(self.storage)
        p = k.read(_Parameters, tables[PARAMETERS].pointer())
        box, channels = Box.locate(tables[BOXES], rank + 2, task).split(rank)
        (first_group, first_output), (groups, outputs) = channels
        x_layout = Layout(k, tables[X], rank)
        y_layout = Layout(k, tables[Y], rank)
        patch = scratch.at_byte(p.patch_at)
        rows = scratch.at_byte(p.rows_at)
        results = scratch.at_byte(p.results_at, panel.totals)

        result_steps = y_layout.pitches if self.scatter else y_layout.array_steps
        x_steps = x_layout.paces if self.gather else x_layout.array_paces
        list_offsets(k, rows, box.counts, (0, x_steps), (0, result_steps))
        streams = [k.int(0)]
        with k.when(p.streams_x > 0, carry=streams):
            following, _ = Box.locate(tables[BOXES], rank + 2, task + 1).split(rank)
            streams[0] = prefetch_streams(k, x_layout.region(x, following))
        with k.loop(first_group + groups, start=first_group) as group:
            if self.gather:
                self.gather.call(k, x_layout, box, x, patch, group * p.inputs, p.inputs)
            else:
                patch = x + (dot(box.origins, x_steps) + group * p.inputs)
            channel = group * p.outputs + first_output
            if not self.scatter:
                results = y.of(panel.totals) + (
                    dot(box.origins, result_steps) + channel * y_layout.channels.array_step
                )
            first_panel = first_output // panel.columns
            weights = packed.of(panel.dtype) + (group * p.group_size + first_panel * p.panel_size)
            factors = Factors(
                patch, rows, volume(box.counts), p.terms.pointer(), p.term_count,
                weights, self.product.width, results, accumulate=0, block=p.block,
                streams=streams[0], arrays=arrays, channel=channel,
            )  # fmt: skip
            self.product.call(k, factors, outputs, p.panel_size)
            if self.scatter:
                self.scatter.call(k, y_layout, box, y, results, channel, outputs)
