"""Convolutions whose padding repeats the input, as gathers around a VALID convolution."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from tfconv.graph.spec import is_known
from tfconv.graph.tensor import Tensor, apply
from tfconv.ops.array import as_type, shape, widened
from tfconv.ops.convolution import ConvolutionOp, result_dtype
from tfconv.ops.gather import gather, scatter_add
from tfconv.ops.geometry import Primitive
from tfconv.ops.options import Padding
from tfconv.ops.padding import per_axis
from tfconv.ops.shaping import Size, as_sizes, extent, extents
from tfconv.ops.tables import BoundaryIndices, WindowPads


def without_boundary(op: ConvolutionOp, inputs: Sequence[Tensor]) -> Tensor:
    """What `op` computes from `inputs`, built from ops whose boundary is "constant".

    With P the gather that pads, the forward pass is conv(P x, w). So the filter gradient reads
    P x too, and the input gradient ends in the transpose of P, a scatter-add.
    """
    if op.boundary == "constant":
        return apply(op, inputs).output()
    valid = attrs.evolve(op, padding=Padding.VALID, boundary="constant")
    if op.primitive is not Primitive.INPUT_GRADIENT:
        x, second, *rest = inputs
        filter_sizes = shape(second) if op.primitive is Primitive.FORWARD else second
        for axis, indices in _tables(op, extents(x), filter_sizes).items():
            x = gather(x, indices, axis)
        return apply(valid, [x, second, *rest]).output()

    dy, w = (inputs[index] for index in op.data_operands)
    # Only the shape of this twin is used, so it never runs. It checks and completes the sizes.
    sizes = extents(apply(attrs.evolve(op, boundary="constant"), inputs).output())
    tables = _tables(op, sizes, shape(w))
    padded = [extent(tables[axis], 0) if axis in tables else n for axis, n in enumerate(sizes)]
    operands = [as_sizes(padded, op.kind), widened(w), widened(dy)]
    dx = apply(valid.sibling(Primitive.INPUT_GRADIENT), operands).output()
    for axis, indices in tables.items():
        padded[axis] = sizes[axis]
        dx = scatter_add(dx, indices, padded, axis)
    return as_type(dx, result_dtype(dy.dtype))


def _tables(op: ConvolutionOp, sizes: Sequence[Size], filter_sizes: Tensor) -> dict[int, Tensor]:
    """The indices that pad each axis of the input that has any padding."""
    _, axes, _ = op.data_format.split(range(len(sizes)))
    tables = {}
    for index, padding in enumerate(per_axis(op.padding, op.rank)):
        size = sizes[axes[index]]
        window = WindowPads(padding, op.strides[index], op.dilations[index])
        pads = window.of(size, filter_sizes[index])
        sides = pads.spec.values if is_known(pads.spec.values) else (pads[0], pads[1])
        if (0, 0) not in (padding, sides):
            tables[axes[index]] = BoundaryIndices(op.boundary).of(size, *sides)
    return tables
