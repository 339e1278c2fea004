"""The region rules of convolutions and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import attrs
import numpy as np

import tfconv as tc
from tfconv.distributed.boxes import Box, Margins, margins, overlap, sizes, whole
from tfconv.distributed.rules import Link, Local, Rule, Sum
from tfconv.graph.tensor import Tensor, apply
from tfconv.ops.array import widened
from tfconv.ops.convolution import ConvolutionOp
from tfconv.ops.geometry import Axis, Primitive
from tfconv.ops.pooling import MaxPool, MaxPoolGradient


class Windows:
    """A convolution or a pooling, between the forward pass's input x and its output y."""

    def __init__(self, result: Tensor) -> None:
        op: Any = result.op
        self._result, operands = result, result.node.inputs
        if isinstance(op, ConvolutionOp):
            convolution = op.convolution([each.spec for each in operands], result.spec)
            self._primitive, geometry = convolution.primitive, convolution.geometry
            self._first, self._second = (operands[n] for n in op.data_operands)
        else:
            geometry, is_forward = op.geometry(operands[0].spec), type(op) is MaxPool
            self._primitive = Primitive.FORWARD if is_forward else Primitive.INPUT_GRADIENT
            self._first, self._second = operands[-1], operands[0]
        self._axes, self._layout = geometry.axes, op.data_format
        self._x_channels, self._y_channels = (
            range(self._layout.split(shape)[2])
            for shape in (geometry.input_shape, geometry.output_shape)
        )

    def rule(self) -> Rule:
        batch, spatial, channel = self._layout.split(range(self._first.ndim))
        follows = self._layout.join(batch, spatial, None)
        strides = self._layout.join(1, [axis.stride for axis in self._axes], 1)
        down = [Fraction(1, n) for n in strides]
        up = list(map(Fraction, strides))
        if self._primitive is Primitive.FORWARD:
            rule = Rule([Link(self._first, follows, down)], self._forward)
            data = [self._first, self._result]
        elif self._primitive is Primitive.INPUT_GRADIENT:
            links = [Link(self._second, follows)] if self._is_pool_gradient else []
            rule = Rule([*links, Link(self._first, follows, up)], self._backward)
            data = [self._first, self._result]
        else:
            links = [Link(self._second, follows), Link(self._first, follows, down)]
            total = Sum(self._second, links, [None] * self._second.ndim, self._part)
            rule = Rule([], self._whole_filter_gradient, total)
            data = [self._first, self._second]
        data += [self._second] if self._is_pool_gradient else []
        return rule._replace(
            channels=[(tensor, channel) for tensor in data],
            positions=[(tensor, axis) for tensor in data for axis in (batch, *spatial)],
        )

    @property
    def _is_pool_gradient(self) -> bool:
        return type(self._result.op) is MaxPoolGradient

    def _forward(self, box: Box) -> Local:
        x, y, pads = self._around(box)
        reads = [(self._first, x), *((w, whole(w)) for w in self._result.node.inputs[1:])]
        return Local(y, reads, _padded, (pads,))

    def _backward(self, wanted: Box) -> Local:
        batch, cells, _ = self._layout.split(wanted)
        box = self._layout.join(batch, cells, self._x_channels)
        positions = list(map(_spanning, self._axes, cells))
        if not all(positions):
            return Local(box, [], _zeros, (sizes(box),))
        x, y, pads = self._around(self._layout.join(batch, positions, None))
        second = x if self._is_pool_gradient else whole(self._second)
        reads = [(self._second, second), (self._first, y)]
        return Local(box, reads, _input_gradient, (pads, sizes(x), tuple(map(margins, x, box))))

    def _part(self, of_dy: Box) -> Local:
        x, y, pads = self._around(of_dy)
        return Local(whole(self._result), [(self._first, x), (self._second, y)], _part, (pads,))

    def _whole_filter_gradient(self, _: Box) -> Local:
        reads = [(operand, whole(operand)) for operand in self._result.node.inputs]
        op: Any = self._result.op
        return Local(whole(self._result), reads, _padded, (op.padding,))

    def _around(self, outputs: Box) -> tuple[Box, Box, Margins]:
        """The boxes of x and y for these windows, and the pads, which only true edges have."""
        batch, positions, _ = self._layout.split(outputs)
        spans = [
            range(p[0] * a.stride - a.before, p[-1] * a.stride - a.before + a.reach)
            for a, p in zip(self._axes, positions, strict=True)
        ]
        cells = list(map(overlap, spans, (range(axis.extent) for axis in self._axes)))
        return (
            self._layout.join(batch, cells, self._x_channels),
            self._layout.join(batch, positions, self._y_channels),
            tuple(map(margins, cells, spans)),
        )


def _spanning(axis: Axis, cells: range) -> range:
    """The windows that span any of these cells."""
    first = -((axis.reach - 1 - cells[0] - axis.before) // axis.stride)
    return overlap(
        range(first, (cells[-1] + axis.before) // axis.stride + 1), range(axis.positions)
    )


def _padded(result: Tensor, tiles: Sequence[Tensor], pads: Margins) -> Tensor:
    op: Any = result.op
    return apply(attrs.evolve(op, padding=pads), tiles).output()


def _zeros(result: Tensor, _: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return tc.broadcast_to(np.zeros((), result.dtype), shape)


def _input_gradient(
    result: Tensor, tiles: Sequence[Tensor], pads: Margins, shape: Sequence[int], to_box: Margins
) -> Tensor:
    if isinstance(op := result.op, ConvolutionOp):
        sibling = attrs.evolve(op.sibling(Primitive.INPUT_GRADIENT), padding=pads)
        dx = apply(sibling, [tc.constant(shape, np.int64), *tiles]).output()
    else:
        dx = _padded(result, tiles, pads)
    return tc.pad(dx, to_box)


def _part(result: Tensor, tiles: Sequence[Tensor], pads: Margins) -> Tensor:
    x, dy = map(widened, tiles)
    return _padded(result, [x, tc.constant(sizes(whole(result)), np.int64), dy], pads)
