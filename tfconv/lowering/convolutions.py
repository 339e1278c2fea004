"""Rewrites that hand more of the work to the convolution primitives."""

from __future__ import annotations

import math

import attrs

from tfconv.graph.dtypes import is_common_float
from tfconv.lowering.bound import Convolve
from tfconv.lowering.flow import Flow
from tfconv.lowering.program import Instruction
from tfconv.lowering.simplify import pads_of, transposed
from tfconv.ops.geometry import Axis, Convolution, Geometry, Primitive
from tfconv.ops.matmul import MatMul
from tfconv.ops.pad import Pad


def matmul_as_convolution(flow: Flow) -> None:
    """With one tap, the three primitives are a @ b, a @ b.T and a.T @ b."""
    flow.apply(_product, MatMul)


def fold_padding(flow: Flow) -> None:
    """conv(pad(x)) -> conv(x) with more padding, if zeros are added to spatial axes only."""
    if flow.has(Pad):
        flow.apply(_unpadded, Convolve)


def _product(flow: Flow, instruction: Instruction) -> int | None:
    op, (a, b), outputs = instruction
    assert type(op) is MatMul
    dtype, shape = flow.specs[a].dtype, flow.shape(outputs.start)
    if len(flow.shape(b)) != 2 or not is_common_float(dtype) or not flow.cells(a) * flow.cells(b):
        return None
    rows, columns = math.prod(shape[:-1]), shape[-1]
    depth = flow.cells(b) // columns
    if op.transpose_a and not op.transpose_b and len(shape) == 2:
        primitive = Primitive.FILTER_GRADIENT
        positions, inputs, features = (depth, rows, columns)
    elif op.transpose_b:
        primitive = Primitive.INPUT_GRADIENT
        positions, inputs, features = (rows, columns, depth)
    else:
        primitive = Primitive.FORWARD
        positions, inputs, features = (rows, depth, columns)
    if op.transpose_a and primitive is not Primitive.FILTER_GRADIENT:
        rank = len(shape)
        a = transposed(flow, a, (*range(rank - 2), rank - 1, rank - 2))
    geometry = Geometry(1, (Axis(positions, 1),), 1, inputs, features)
    convolution = Convolution(primitive, geometry, dtype, (1, rows, columns))
    operands = [flow.view(n, (1, math.prod(flow.shape(n)[:-1]), flow.shape(n)[-1])) for n in (a, b)]
    return flow.view(flow.emit(Convolve(convolution, op.kind), *operands), shape)


def _unpadded(flow: Flow, instruction: Instruction) -> int | None:
    op, (padded, second), _ = instruction
    assert type(op) is Convolve
    if op.convolution.primitive is Primitive.INPUT_GRADIENT or type(flow.op(padded)) is not Pad:
        return None
    pad, geometry = flow.producers[padded], op.convolution.geometry
    x, _, fill = pad.inputs
    pads = pads_of(flow, pad)
    spatial = pads[2:] if geometry.channels_first else pads[1:-1]
    if flow.specs[fill].values != (0,) or pads.min() < 0 or pads.sum() != spatial.sum():
        return None
    axes = tuple(
        attrs.evolve(
            axis,
            extent=axis.extent - before - after,
            before=axis.before + before,
            after=axis.after + after,
        )
        for axis, (before, after) in zip(geometry.axes, spatial, strict=True)
    )
    return flow.emit(op.changed(geometry=attrs.evolve(geometry, axes=axes)), x, second)
