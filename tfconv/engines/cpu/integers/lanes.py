"""Sums in 32-bit lanes, which wrap as the result does.

Where a sum of 8-bit operands runs over an even count of channels or samples, one from each half
of them share a lane, and one instruction multiplies both and adds the products.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from tfconv.engines.cpu.codegen.values import PAIRS
from tfconv.graph.spec import Spec
from tfconv.lowering.bound import Convolve, Reinterpret, Repacking
from tfconv.lowering.flow import Flow
from tfconv.lowering.program import Instruction
from tfconv.ops.geometry import Geometry, Primitive

INT32 = np.dtype(np.int32)


@attrs.frozen
class Pair(Repacking):
    """From integers [rows, 2, columns], the `PAIRS` [rows, columns]."""

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (Spec(PAIRS, operands[0].shape[::2]),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (np.array(operands[0].mT, np.int16, order="C").view(PAIRS)[..., 0],)


def in_pairs(flow: Flow, instruction: Instruction) -> int | None:
    """The convolution on paired operands, unless they do not pair up."""
    op, operands, _ = instruction
    assert type(op) is Convolve
    convolution, geometry = op.convolution, op.convolution.geometry
    summed, rows = _summed_axis(convolution.primitive, geometry)
    count = getattr(geometry, summed)
    if flow.specs[operands[0]].dtype == INT32 or count % 2 or not all(map(flow.cells, operands)):
        return None
    pairs = [
        flow.emit(Pair(), flow.view(slot, (before, 2, flow.cells(slot) // (2 * before))))
        for slot, before in zip(operands, rows, strict=True)
    ]
    halved = attrs.evolve(geometry, **{summed: count // 2})
    sums = flow.emit(op.changed(geometry=halved, dtype=PAIRS), *pairs)
    return flow.emit(Reinterpret(convolution.result_shape, INT32), sums)


def _summed_axis(primitive: Primitive, geometry: Geometry) -> tuple[str, tuple[int, int]]:
    """Its name in the geometry, and for each operand the product of the extents before it."""
    if primitive is Primitive.FILTER_GRADIENT:
        return "batch", (1, 1)
    is_forward = primitive is Primitive.FORWARD
    image = geometry.input_shape if is_forward else geometry.output_shape
    pixels = math.prod(image[:1] if geometry.channels_first else image[:-1])
    taps = math.prod(axis.taps for axis in geometry.axes)
    if is_forward:
        return "in_channels", (pixels * geometry.groups, taps)
    return "out_channels", (pixels * geometry.groups, taps * geometry.in_channels * geometry.groups)
