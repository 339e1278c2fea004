"""Convolutions and max pooling, with their gradients. ONNX has them only with channels first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tfconv as tc
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.interop.errors import UnsupportedError
from tfconv.interop.onnx.exporters.emitting import OnnxOp, Rule, emit, of_rank
from tfconv.interop.onnx.windows import fixed_sides, negated, pad_spatial, taps_last
from tfconv.interop.sizes import entries, fixed_size
from tfconv.interop.windows import (
    Sides,
    Windowed,
    sides_of,
    to_channels_first,
    to_channels_last,
    transposed_sizes,
)
from tfconv.ops.array import SIZE_DTYPE
from tfconv.ops.boundary import without_boundary
from tfconv.ops.convolution import (
    Conv,
    ConvBackpropFilter,
    ConvBackpropInput,
    ConvolutionOp,
    ConvTranspose,
)
from tfconv.ops.gather import scatter_add
from tfconv.ops.geometry import Primitive, window_reach
from tfconv.ops.pooling import MaxPool, MaxPoolGradient, MaxPoolSelect, PoolOp
from tfconv.ops.reduction import value_range
from tfconv.ops.shaping import Size, extent, extents


def _channels_first(op: Windowed, x: Tensor) -> Tensor:
    return x if op.data_format is tc.DataFormat.CHANNEL_FIRST else to_channels_first(x)


def _own_layout(op: Windowed, y: Tensor) -> Tensor:
    return y if op.data_format is tc.DataFormat.CHANNEL_FIRST else to_channels_last(y)


def _pads(sides: Sequence[tuple[int, int]]) -> list[int]:
    return [pair[side] for side in (0, 1) for pair in sides]


def _window(op: Windowed, taps: Sequence[int]) -> dict[str, Any]:
    return {"kernel_shape": taps, "strides": op.strides, "dilations": op.dilations}


def _conv_node(x: Tensor, filter: Tensor, sides: Sides, **attributes: Any) -> Tensor:
    fixed = fixed_sides(sides)
    operands = [x if fixed else pad_spatial(x, sides), filter]
    pads = _pads(fixed or [(0, 0)] * len(sides))
    return emit("Conv", operands, of_rank(x), pads=pads, **attributes)


def _filter_sizes(op: ConvolutionOp, filter: Tensor) -> list[int]:
    """[taps..., in / groups, out], for a depthwise filter too."""
    *taps, depth, outputs = (fixed_size(size, "the filter's extents") for size in extents(filter))
    return [*taps, 1, depth * outputs] if op.depthwise else [*taps, depth, outputs]


def _onnx_filter(op: ConvolutionOp, filter: Tensor) -> Tensor:
    return taps_last(tc.reshape(filter, _filter_sizes(op, filter)) if op.depthwise else filter)


def _groups(op: ConvolutionOp, input: Tensor, filter: Tensor) -> int:
    _, _, channels = op.data_format.split(extents(input))
    depth = fixed_size(extent(filter, -2), "the filter's extents")
    return depth if op.depthwise else fixed_size(channels, "the input's channels") // depth


def _forward(op: ConvolutionOp, node: Node) -> Tensor:
    input, filter = node.inputs
    x = _channels_first(op, input)
    taps = _filter_sizes(op, filter)[:-2]
    sides = sides_of(op, extents(x)[2:], taps)
    groups = _groups(op, input, filter)
    y = _conv_node(x, _onnx_filter(op, filter), sides, group=groups, **_window(op, taps))
    return _own_layout(op, y)


def _input_gradient(op: ConvolutionOp, node: Node) -> Tensor:
    gradient, filter = (node.inputs[index] for index in op.data_operands)
    dy = _channels_first(op, gradient)
    taps = _filter_sizes(op, filter)[:-2]
    positions = extents(dy)[2:]
    sizes = _input_extents(op, node, positions, taps)
    crops = [
        (before, (count - 1) * stride + reach - before - size)
        for (before, _), count, stride, reach, size in zip(
            sides_of(op, sizes, taps),
            positions,
            op.strides,
            map(window_reach, taps, op.dilations),
            sizes,
            strict=True,
        )
    ]
    # Cells at the end that no window reads are ONNX's output padding.
    unread = [max(-after, 0) if isinstance(after, int) else 0 for _, after in crops]
    fixed = fixed_sides([(a, b + extra) for (a, b), extra in zip(crops, unread, strict=True)])
    dx = emit(
        "ConvTranspose",
        [dy, _onnx_filter(op, filter)],
        of_rank(dy),
        group=_groups(op, node.output(), filter),
        pads=_pads(fixed or [(0, 0)] * op.rank),
        output_padding=unread if fixed else None,
        **_window(op, taps),
    )
    return _own_layout(op, dx if fixed else pad_spatial(dx, negated(crops)))


def _input_extents(
    op: ConvolutionOp, node: Node, positions: Sequence[Size], taps: Sequence[int]
) -> Sequence[Size]:
    if len(node.inputs) == 3:
        sizes = entries(node.inputs[op.size_operands[0]], op.kind)
        return sizes if len(sizes) == op.rank else op.data_format.split(sizes)[1]
    return transposed_sizes(op, positions, taps)


def _filter_gradient(op: ConvolutionOp, node: Node) -> Tensor:
    """A convolution of x with dy, in which batch and channels, and stride and dilation, swap."""
    x, dy = (_channels_first(op, node.inputs[index]) for index in op.data_operands)
    *taps, depth, _ = _filter_sizes(op, node.output())
    groups = _groups(op, node.inputs[0], node.output())
    batch, _, *sizes = extents(x)
    grouped = tc.reshape(x, [batch, groups, depth, *sizes])
    swapped = tc.transpose(grouped, [2, 1, 0, *range(3, x.ndim + 1)])
    sums = _conv_node(
        tc.reshape(swapped, [depth, groups * batch, *sizes]),
        tc.transpose(dy, [1, 0, *range(2, dy.ndim)]),
        sides_of(op, sizes, taps),
        group=groups,
        strides=op.dilations,
        dilations=op.strides,
    )
    # Cells that the stride passes over add positions that are no taps.
    kept = sums[:, :, *map(slice, taps)]
    return tc.reshape(tc.transpose(kept, [*range(2, x.ndim), 0, 1]), extents(node.output()))


def _convolution(op: ConvolutionOp, node: Node) -> Tensor:
    if node.specs[0].dtype.kind == "i":
        raise UnsupportedError("ONNX's Conv takes no integers; cast the operands to float64")
    if op.boundary != "constant":
        return without_boundary(op, node.inputs)
    if op.primitive is Primitive.FORWARD:
        return _forward(op, node)
    is_input = op.primitive is Primitive.INPUT_GRADIENT
    return _input_gradient(op, node) if is_input else _filter_gradient(op, node)


def _pooled(op: PoolOp, input: Tensor, with_winners: bool) -> tuple[Node, Sides | None]:
    """The MaxPool node, and the sides by which its operand had to be padded, if it was."""
    x = _channels_first(op, input)
    sides = sides_of(op, extents(x)[2:], op.window)
    fixed = fixed_sides(sides)
    # Runtimes refuse pads as wide as the window.
    if fixed and any(max(pair) >= taps for pair, taps in zip(fixed, op.window, strict=True)):
        fixed = None
    if not fixed:
        x = pad_spatial(x, sides, value_range(x.dtype)[0])
    attributes = {"pads": _pads(fixed or [(0, 0)] * len(sides)), **_window(op, op.window)}
    results = (of_rank(x), Spec(SIZE_DTYPE, of_rank(x).shape))[: 1 + with_winners]
    return apply(OnnxOp("MaxPool", attributes, results), [x]), None if fixed else sides


def _max_pool(op: MaxPool, node: Node) -> Tensor:
    return _own_layout(op, _pooled(op, node.inputs[0], with_winners=False)[0].output())


def _max_pool_gradient(op: MaxPoolGradient, node: Node) -> Tensor:
    pool, sides = _pooled(op, node.inputs[0], with_winners=True)
    (x,), dy = pool.inputs, _channels_first(op, node.inputs[1])
    flat = scatter_add(dy, pool.output(1), tc.shape(tc.reshape(x, [-1])), axis=0)
    dx = tc.reshape(flat, tc.shape(x))
    return _own_layout(op, pad_spatial(dx, negated(sides)) if sides else dx)


def _max_pool_select(op: MaxPoolSelect, node: Node) -> Tensor:
    pool, sides = _pooled(op, node.inputs[0], with_winners=True)
    values = _channels_first(op, node.inputs[1])
    flat = tc.reshape(pad_spatial(values, sides) if sides else values, [-1])
    return _own_layout(op, tc.gather(flat, pool.output(1)))


RULES: dict[type[Op], Rule] = {
    **dict.fromkeys((Conv, ConvBackpropFilter, ConvBackpropInput, ConvTranspose), _convolution),
    MaxPool: _max_pool,
    MaxPoolGradient: _max_pool_gradient,
    MaxPoolSelect: _max_pool_select,
}
