"""Convolutions as TensorFlow's own ops, in the forms that all of its CPU kernels get right.

Each rewrite states the forward pass in terms of a simpler convolution. The two backprops are that
statement's gradients, so they need no rewrites of their own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from tfconv.autodiff import gradients
from tfconv.graph.spec import Spec
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.interop.errors import UnsupportedError
from tfconv.interop.graphdef import export_windows as windows
from tfconv.interop.graphdef.blocks import batch_to_space, space_to_batch
from tfconv.interop.graphdef.native import alias, native, zeros
from tfconv.interop.sizes import at_least_zero
from tfconv.interop.windows import to_channels_first, to_channels_last, transposed_sizes
from tfconv.ops.array import SIZE_DTYPE, as_type, cast, widened
from tfconv.ops.boundary import without_boundary
from tfconv.ops.convolution import ConvolutionOp
from tfconv.ops.geometry import Primitive
from tfconv.ops.options import DataFormat, Padding
from tfconv.ops.shaping import Size, as_sizes, concat, expand_dims, extents, reshape, squeeze
from tfconv.ops.slicing import split

Rewrite = Callable[[ConvolutionOp, Tensor, Tensor], Tensor]

_SUFFIXES = {
    Primitive.FORWARD: "",
    Primitive.INPUT_GRADIENT: "BackpropInput",
    Primitive.FILTER_GRADIENT: "BackpropFilter",
}


def export_convolution(op: ConvolutionOp, node: Node) -> Tensor:
    if op.rank > 3:
        raise UnsupportedError(f"{op.kind} in {op.rank} dimensions (TensorFlow has up to 3)")
    if op.boundary != "constant":
        return without_boundary(op, node.inputs)
    result = node.specs[0]
    first, second = (alias(node.inputs[index]) for index in op.data_operands)
    dy = None
    match op.primitive:
        case Primitive.FORWARD:
            x, w = first, second
            sizes = output_sizes(op, x, w)
        case Primitive.INPUT_GRADIENT:
            sizes = _input_sizes(op, node, first, second)
            x, w, dy = zeros(sizes, result.dtype), second, first
        case Primitive.FILTER_GRADIENT:
            sizes = alias(node.inputs[1])
            x, w, dy = first, zeros(sizes, result.dtype), second
    # Given an empty tensor, TensorFlow's kernels return wrong shapes or garbage, or crash.
    if 0 in (*result.shape, *first.shape, *second.shape):
        return zeros(sizes, result.dtype)
    rewrite = _needed_rewrite(op, x, w)
    if first.dtype.kind in "iu" and (rewrite or not _has_integer_kernel(op, first.dtype)):
        raise UnsupportedError(f"this {op.kind} of {first.dtype} (TensorFlow has no kernel for it)")
    if rewrite is None:
        operands = (x, w) if dy is None else _backprop_operands(op, x, w, dy, sizes)
        return _native(op, operands, result)
    y = rewrite(op, x, w)
    if dy is None:
        return y
    gradient: Tensor = gradients(y, x if op.primitive is Primitive.INPUT_GRADIENT else w, dy)
    return gradient


def _has_integer_kernel(op: ConvolutionOp, dtype: np.dtype) -> bool:
    is_plain = op.rank == 2 and not op.depthwise and op.primitive is not Primitive.FILTER_GRADIENT
    return is_plain and dtype == np.int32


def output_sizes(op: ConvolutionOp, x: Tensor, w: Tensor) -> Tensor:
    """The shape of the forward pass's result, without computing that result."""
    batch, sizes, _ = op.data_format.split(extents(x))
    *taps, depth, outputs = extents(w)
    axes = zip(
        sizes, taps, op.strides, op.dilations, windows.spatial_pads(op, x, taps), strict=True
    )
    positions = [
        at_least_zero((size + sum(pads) - (count - 1) * dilation - 1) // stride + 1)
        for size, count, stride, dilation, pads in axes
    ]
    channels = depth * outputs if op.depthwise else outputs
    return as_sizes(op.data_format.join(batch, positions, channels), op.kind)


def _input_sizes(op: ConvolutionOp, node: Node, dy: Tensor, w: Tensor) -> Tensor:
    """The whole shape of an input gradient, for which the op may have only the extents, or none."""
    batch, positions, _ = op.data_format.split(extents(dy))
    *taps, depth, _ = extents(w)
    (index,) = op.size_operands
    if index < len(node.inputs):
        given: list[Size] = list(as_type(alias(node.inputs[index]), SIZE_DTYPE))
    else:
        given = transposed_sizes(op, positions, taps)
    sizes = op.data_format.join(batch, given, depth) if len(given) == op.rank else given
    known = node.specs[0].shape
    return as_sizes([a if b is None else b for a, b in zip(sizes, known, strict=True)], op.kind)


def _needed_rewrite(op: ConvolutionOp, x: Tensor, w: Tensor) -> Rewrite | None:
    # The plain kernels take dilations and groups in this one op alone.
    is_conv2d = op.primitive is Primitive.FORWARD and op.rank == 2 and not op.depthwise
    channels, depth = x.shape[-1], w.shape[-2]
    if op.data_format is DataFormat.CHANNEL_FIRST:
        return _in_channels_last
    if op.rank == 1:
        return _in_two_dimensions
    if max(op.dilations) > 1 and not is_conv2d:
        return _by_phase
    if op.padding in (Padding.CAUSAL, Padding.FULL) or windows.is_padded_wrongly(op, w.shape[:-2]):
        return _with_pads_resolved
    if op.rank == 3 and not isinstance(op.padding, Padding):
        return _with_pads_resolved
    if op.depthwise and len(set(op.strides)) > 1:
        return _with_equal_strides
    if op.depthwise:
        # These kernels would also sum in half precision.
        return _in_float32 if x.dtype == np.float16 else None
    # A call of conv2D stays a Conv2D. Average pools and the like are faster as depthwise ops.
    if op.rank == 2 and depth == 1 and channels != 1 and op.builder != "conv2D":
        return _as_depthwise
    if channels and depth and channels != depth and not is_conv2d:
        return _by_group
    return None


def _convolve(op: ConvolutionOp, x: Tensor, w: Tensor, **changes: Any) -> Tensor:
    return apply(attrs.evolve(op.sibling(Primitive.FORWARD), **changes), [x, w]).output()


def _in_channels_last(op: ConvolutionOp, x: Tensor, w: Tensor) -> Tensor:
    y = _convolve(op, to_channels_last(x), w, data_format=DataFormat.CHANNEL_LAST)
    return to_channels_first(y)


def _in_two_dimensions(op: ConvolutionOp, x: Tensor, w: Tensor) -> Tensor:
    y = _convolve(op, expand_dims(x, 1), expand_dims(w, 0), **windows.as_one_row(op))
    return squeeze(y, 1)


def _in_float32(op: ConvolutionOp, x: Tensor, w: Tensor) -> Tensor:
    return cast(_convolve(op, widened(x), widened(w)), x.dtype)


def _with_pads_resolved(op: ConvolutionOp, x: Tensor, w: Tensor) -> Tensor:
    pads = windows.spatial_pads(op, x, extents(w)[:-2])
    if op.rank == 2 and all(isinstance(side, int) for pair in pads for side in pair):
        return _convolve(op, x, w, padding=tuple(pads))
    return _convolve(op, windows.pad_spatially(x, pads), w, padding=Padding.VALID)


def _by_phase(op: ConvolutionOp, x: Tensor, w: Tensor) -> Tensor:
    """A dilated window reads one phase of each axis, so each phase is convolved on its own.

    Spreading the filter out with zeros instead would carry a NaN to windows that do not hold it.
    """
    taps, ones = extents(w)[:-2], (1,) * op.rank
    pads, kept = [], []
    for index, (before, after) in enumerate(windows.spatial_pads(op, x, taps)):
        size, dilation = before + extents(x)[index + 1] + after, op.dilations[index]
        pads.append((before, after + -size % dilation))
        kept.append(slice(0, size - (taps[index] - 1) * dilation, op.strides[index]))
    phases = space_to_batch(windows.pad_spatially(x, pads), op.dilations)
    y = _convolve(op, phases, w, padding=Padding.VALID, strides=ones, dilations=ones)
    return batch_to_space(y, op.dilations)[:, *kept]


def _with_equal_strides(op: ConvolutionOp, x: Tensor, w: Tensor) -> Tensor:
    padded = windows.pad_spatially(x, windows.spatial_pads(op, x, extents(w)[:-2]))
    y = _convolve(op, padded, w, padding=Padding.VALID, strides=(1, 1))
    return y[:, :: op.strides[0], :: op.strides[1]]


def _as_depthwise(op: ConvolutionOp, x: Tensor, w: Tensor) -> Tensor:
    *taps, _, outputs = extents(w)
    channels = extents(x)[-1]
    return _convolve(op, x, reshape(w, [*taps, channels, outputs // channels]), depthwise=True)


def _by_group(op: ConvolutionOp, x: Tensor, w: Tensor) -> Tensor:
    groups = (x.shape[-1] or 1) // (w.shape[-2] or 1)
    pairs = zip(split(x, groups, -1), split(w, groups, -1), strict=True)
    return concat([_convolve(op, *pair) for pair in pairs], -1)


def _backprop_operands(
    op: ConvolutionOp, x: Tensor, w: Tensor, dy: Tensor, sizes: Tensor
) -> tuple[Tensor, ...]:
    sizes = as_type(sizes, np.dtype(np.int32))
    return (sizes, w, dy) if op.primitive is Primitive.INPUT_GRADIENT else (x, sizes, dy)


def _native(op: ConvolutionOp, operands: tuple[Tensor, ...], result: Spec) -> Tensor:
    family = "DepthwiseConv2dNative" if op.depthwise else f"Conv{op.rank}D"
    suffix = _SUFFIXES[op.primitive]
    op_type = f"{family}{suffix}{'V2' if suffix and op.rank == 3 else ''}"
    attributes = windows.window_attributes(op) | {"dilations": (1, *op.dilations, 1)}
    return native(op_type, operands, result, T=result.dtype, **attributes)
