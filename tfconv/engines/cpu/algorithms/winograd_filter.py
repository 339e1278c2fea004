"""Preparing a filter for Winograd's algorithm: its transform, and what the guard must know."""

from __future__ import annotations

import functools
import math
from typing import Generic, NamedTuple

import attrs

from tfconv.engines.correlation import dense_steps
from tfconv.engines.cpu.algorithms.guard import power_of_two, tolerated_gain
from tfconv.engines.cpu.algorithms.tiling import Tiling
from tfconv.engines.cpu.boxes import round_up
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine, Vec
from tfconv.engines.cpu.codegen.values import bits_dtype
from tfconv.engines.cpu.job import Stage, Table
from tfconv.engines.cpu.machine import CACHE_LINE
from tfconv.engines.cpu.packing import Panels
from tfconv.engines.cpu.patch import skewed
from tfconv.engines.cpu.pool import Operand
from tfconv.engines.cpu.routines.transform import Place, RareTransform, Transform

# As shares of the exponents. In float32 a column's weights may add up to between 2**-110 and 2**39,
# and their products with the data to no less than 2**-100. Training leaves some columns tiny.
_LEAST_TOTAL, _MOST_TOTAL, _LEAST_PRODUCT = -0.86, 0.31, -0.785
_INPUTS_AT_ONCE = 8  # so that their transform is still in the level-1 cache when it is measured


class Parts(NamedTuple, Generic[N]):
    """The parts of the packed buffer, with offsets in cells. Each part has all the groups."""

    panels: N
    panel_size: N
    inputs: N
    budget: N  # the bits of `tolerated_gain`
    floors_at: N  # per column: 0 if it has no negative weight, or else minus infinity
    verdicts_at: N  # per panel: a Verdict
    transformed_at: N  # [point][group][panel][input][column]
    point_step: N


class Verdict(NamedTuple):
    """In a kernel: what some panels' weights mean for the guard."""

    # How far a tile's largest norm may exceed its faintest window, as a difference of magnitudes.
    ratio: Int
    # The magnitude under which a tile's products would lose bits.
    faintest: Int
    has_floors: Int

    def merged(self, other: Verdict) -> Verdict:
        return Verdict(
            self.ratio.min(other.ratio),
            self.faintest.max(other.faintest),
            self.has_floors | other.has_floors,
        )

    @classmethod
    def of_group(cls, k: Function, packed: Pointer, parts: Parts[Int], group: Int) -> Verdict:
        """Over all its panels, so that how they are shared among tasks changes no bit."""
        verdicts = packed.of(bits_dtype(packed.dtype)) + parts.verdicts_at
        found = list(k.read(cls, verdicts, group * parts.panels))
        with k.loop(parts.panels, carry=found) as panel:
            found[:] = cls(*found).merged(k.read(cls, verdicts, group * parts.panels + panel))
        return cls(*found)


@attrs.frozen(cache_hash=True)
class Transformed(Panels):
    """The direct panels, for the tiles that the guard refuses, and then the other parts."""

    tiling: Tiling
    lanes: int

    @property
    def parts(self) -> Parts[int]:
        w, floors_at = self.filter, round_up(super().size, 16)
        columns = w.groups * self.panels * self.width
        verdicts_at = floors_at + round_up(columns, 16)
        gain = tolerated_gain(w.compute, w.inputs, self.tiling.schemes)
        budget = w.compute.type(gain).view(bits_dtype(w.compute))
        return Parts(
            panels=self.panels,
            panel_size=self.panel_size,
            inputs=w.inputs,
            budget=int(budget),
            floors_at=floors_at,
            verdicts_at=verdicts_at,
            transformed_at=verdicts_at
            + round_up(len(Verdict._fields) * w.groups * self.panels, 16),
            point_step=skewed(round_up(columns * w.inputs, 16), w.compute),
        )

    @property
    def size(self) -> int:
        return self.parts.transformed_at + self.tiling.points * self.parts.point_step

    def pack(self, source: Operand, packed: Operand) -> list[Stage]:
        transform = _transform_stage(self)._replace(operands=(packed,))
        return [*Panels(self.filter, self.width, self.depth).pack(source, packed), transform]


@functools.lru_cache(maxsize=256)
def _transform_stage(packing: Transformed) -> Stage:
    w, tiling, lanes = packing.filter, packing.tiling, packing.lanes
    to_errors = RareTransform(w.compute, lanes, tiling.transform("E", w.compute, lanes).matrices)
    routine = _TransformPanel(tiling.transform("G", w.compute, lanes), to_errors, packing.width)
    cycles = w.groups * w.inputs * w.outputs / lanes * tiling.cycles["G"]
    return Stage(routine, Table.of(packing.parts), (), w.groups * packing.panels, cycles)


@attrs.frozen(cache_hash=True)
class _TransformPanel(Routine):
    transform: Transform
    to_errors: Transform
    width: int

    @property
    def _starts(self) -> range:
        """Of a row's registers. LLVM would carry three in one value through a loop cell by cell."""
        return range(0, self.width, self.transform.lanes)

    def emit(
        self, k: Function, parameters: Pointer, panel: Int, _: Pointer, packed: Pointer
    ) -> None:
        parts, dtype, width = k.read(Parts, parameters), self.transform.dtype, self.width
        packed, bits, lanes = packed.of(dtype), bits_dtype(dtype), self.transform.lanes
        weights = packed + panel * parts.panel_size

        floors = packed + (parts.floors_at + panel * width)
        ratios, totals, scales = k.local(width, dtype), k.local(width, bits), []
        for start in self._starts:
            found = [zeros := k.zeros(lanes, dtype)] * 2
            with k.loop(parts.panel_size, step=width, carry=found) as row:
                cells = (weights + row + start).load(lanes)
                found[:] = found[0].min(cells), found[1] + abs(cells)
            lowest, total = found
            (floors + start).store((lowest < 0).select(zeros.filled(-math.inf), zeros))
            (totals + start).store(total.magnitude())
            # Weights are measured as shares of their total, so that tiny ones still have squares.
            scales.append(total.filled(1) / total)

        gains = self._transform(k, parts, weights, scales, packed + parts.transformed_at, panel)
        for start, gain in zip(self._starts, gains, strict=True):
            (ratios + start).store(parts.budget.splat(lanes, bits).view(dtype) / gain)
        one, least, most, least_product = (
            power_of_two(share, dtype) for share in (0, _LEAST_TOTAL, _MOST_TOTAL, _LEAST_PRODUCT)
        )
        verdict = [k.int(one), k.int(0), k.int(0)]
        with k.loop(width, carry=verdict) as column, k.when(totals[column] > 0, carry=verdict):
            size = totals[column]
            in_range = (size > least) & (size < most)
            of_column = Verdict(
                ratio=in_range.select(ratios.of(bits)[column] - one, k.int(-one)),
                faintest=k.int(least_product + one) - size,
                has_floors=floors.of(bits)[column].equals(0).to_int(),
            )
            verdict[:] = Verdict(*verdict).merged(of_column)
        for field, value in enumerate(verdict):
            packed.of(bits)[parts.verdicts_at + len(verdict) * panel + field] = value

    def _transform(
        self, k: Function, parts: Parts[Int], weights: Pointer, scales: list[Vec],
        transformed: Pointer, panel: Int,
    ) -> list[Vec]:  # fmt: skip
        """Transform a panel. Returns each column's error, in roundings of a tile's largest norm."""
        dtype, width, shape = self.transform.dtype, self.width, self.transform.target_shape
        points, tap_size, whole = math.prod(shape), parts.inputs * width, k.table([0, 0])
        squares = k.local(points * width, dtype)

        def registers(row: Pointer) -> list[Vec]:
            return [(row + start).load(self.transform.lanes) for start in self._starts]

        with k.loop(points) as point:
            (squares + point * width).store(k.zeros(width, dtype))

        with k.loop(tap_size, step=_INPUTS_AT_ONCE * width) as first:
            size = (tap_size - first).min(_INPUTS_AT_ONCE * width)
            source = Place(weights + first, dense_steps(self.transform.source_shape, tap_size))
            target = Place(
                transformed + (panel * tap_size + first), dense_steps(shape, parts.point_step)
            )
            self.transform.call(k, source, target, whole, 1, size)
            with k.loop(points) as point:
                sums = registers(squares + point * width)
                cells = target.start + point * parts.point_step
                with k.loop(size, step=width, carry=sums) as row:
                    # The next inputs go to as many places as there are points: too many streams
                    # for the processor to foresee.
                    for line in range(0, width, CACHE_LINE // dtype.itemsize):
                        (cells + (row + size + line)).prefetch()
                    shares = map(Vec.__mul__, registers(cells + row), scales)
                    sums[:] = [s.fma(s, total) for s, total in zip(shares, sums, strict=True)]
                for start, total in zip(self._starts, sums, strict=True):
                    (squares + (point * width + start)).store(total)

        outputs = self.to_errors.target_shape
        errors = k.local(math.prod(outputs) * width, dtype)
        places = (
            Place(squares, dense_steps(shape, width)),
            Place(errors, dense_steps(outputs, width)),
        )
        self.to_errors.call(k, *places, whole, 1, k.int(width))
        largest = [scale.filled(0) for scale in scales]
        with k.loop(math.prod(outputs), carry=largest) as output:
            largest[:] = map(Vec.max, largest, registers(errors + output * width))
        return [each.sqrt() for each in largest]
