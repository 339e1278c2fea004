"""For each tfconv op, an equal tensor that is closer to being made of TensorFlow's ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfconv.graph.op import Op
from tfconv.graph.spec import Spec, is_known
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.interop.errors import UnsupportedError
from tfconv.interop.graphdef import export_pools
from tfconv.interop.graphdef.export_convolutions import export_convolution, output_sizes
from tfconv.interop.graphdef.messages import shape_message
from tfconv.interop.graphdef.native import native, native_constant, native_identity
from tfconv.interop.tables import spelled_out
from tfconv.ops import convolution, pooling, tables
from tfconv.ops.arithmetic import maximum, minimum
from tfconv.ops.array import (
    SIZE_DTYPE,
    Cast,
    Convert,
    SameShape,
    ShapeOf,
    StopGradient,
    as_type,
    cast,
    shape,
)
from tfconv.ops.broadcasting import BroadcastTo, SumTo
from tfconv.ops.elementwise import Elementwise, where
from tfconv.ops.gather import Gather, ScatterAdd
from tfconv.ops.matmul import MatMul
from tfconv.ops.pad import Pad
from tfconv.ops.random import RandomUniform
from tfconv.ops.reduction import Reduce, reduce_sum
from tfconv.ops.shaping import (
    Concat,
    Reshape,
    Size,
    Transpose,
    as_sizes,
    extent,
    reshape,
    transpose,
)
from tfconv.ops.slicing import Slice
from tfconv.ops.sources import Constant, Placeholder, constant
from tfconv.ops.training import InTraining

FUNCTION_OPS = {
    "abs": "Abs",
    "add": "AddV2",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "ceil": "Ceil",
    "divide": "RealDiv",
    "equal": "Equal",
    "erf": "Erf",
    "erfc": "Erfc",
    "exp": "Exp",
    "floor": "Floor",
    "floor_divide": "FloorDiv",
    "invert": "Invert",
    "less": "Less",
    "less_equal": "LessEqual",
    "log": "Log",
    "log1p": "Log1p",
    "logical_and": "LogicalAnd",
    "logical_not": "LogicalNot",
    "logical_or": "LogicalOr",
    "maximum": "Maximum",
    "minimum": "Minimum",
    "mod": "FloorMod",
    "multiply": "Mul",
    "negative": "Neg",
    "not_equal": "NotEqual",
    "power": "Pow",
    "relu": "Relu",
    "relu6": "Relu6",
    "round": "Round",
    "sigmoid": "Sigmoid",
    "sign": "Sign",
    "sqrt": "Sqrt",
    "subtract": "Sub",
    "tanh": "Tanh",
    "where": "SelectV2",
}
_LOGICAL = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "invert": "logical_not"}
_BOOL = np.dtype(bool)


def closer_to_native(node: Node) -> Tensor:
    if (rule := _RULES.get(type(node.op))) is None:
        reason = _REASONS.get(type(node.op), "a frozen graph has nothing like it")
        raise UnsupportedError(f"{node.op.kind} ({reason})")
    return rule(node.op, node)


def _direct(op_type: str, node: Node, *inputs: Tensor, **attributes: Any) -> Tensor:
    return native(op_type, inputs, node.specs[0], T=inputs[0].dtype, **attributes)


def _int64(x: Tensor) -> Tensor:
    return as_type(x, SIZE_DTYPE)


def _int32(values: int | Sequence[int]) -> Tensor:
    return constant(np.array(values, np.int32))


def _lacks_kernels(dtype: np.dtype) -> bool:
    """TensorFlow's arithmetic covers these only in part. They all fit in int64."""
    return dtype.kind in "biu" and dtype not in (np.int32, np.int64, np.uint64)


def _computed_in(dtype: np.dtype, node: Node, data: int | None = None) -> Tensor:
    """The same op, with its first `data` operands, by default all, in another dtype."""
    inputs = [as_type(x, dtype) for x in node.inputs[:data]]
    result = apply(node.op, [*inputs, *node.inputs[len(inputs) :]]).output()
    return as_type(result, node.specs[0].dtype)


def _placeholder(op: Placeholder, node: Node) -> Tensor:
    return native("Placeholder", [], node.specs[0], dtype=op.dtype, shape=shape_message(op.shape))


def _shape(op: ShapeOf, node: Node) -> Tensor:
    (x,) = node.inputs
    # TensorFlow would compute a tensor just for its shape, so the usual costly cases are spared.
    if is_known(x.shape):
        return native_constant(np.array(x.shape, SIZE_DTYPE))
    if isinstance(x.op, BroadcastTo):
        return native_identity(_int64(x.node.inputs[1]))
    if isinstance(x.op, convolution.Conv):
        return output_sizes(x.op, *x.node.inputs)
    return _direct("Shape", node, x, out_type=SIZE_DTYPE)


def _cast(op: Cast | Convert, node: Node) -> Tensor:
    return native("Cast", node.inputs, node.specs[0], SrcT=node.inputs[0].dtype, DstT=op.dtype)


def _elementwise(op: Elementwise, node: Node) -> Tensor:
    function, dtype = op.function, node.inputs[-1].dtype
    if dtype == _BOOL:
        function = _LOGICAL.get(function, function)
    if function.startswith("logical"):
        operands = [as_type(x, _BOOL) for x in node.inputs]
        return native(FUNCTION_OPS[function], operands, node.specs[0])
    if function in ("floor", "ceil", "round") and dtype.kind != "f":
        return cast(node.inputs[0], node.specs[0].dtype)
    if _lacks_kernels(dtype) and function != "where":
        return _computed_in(SIZE_DTYPE, node)
    return native(FUNCTION_OPS[function], node.inputs, node.specs[0], T=dtype)


def _matmul(op: MatMul, node: Node) -> Tensor:
    a, b = node.inputs
    if _lacks_kernels(a.dtype):
        return _computed_in(SIZE_DTYPE, node)
    if a.ndim == b.ndim == 2:
        return _direct("MatMul", node, a, b, transpose_a=op.transpose_a, transpose_b=op.transpose_b)
    return _direct("BatchMatMulV2", node, a, b, adj_x=op.transpose_a, adj_y=op.transpose_b)


def _reduce(op: Reduce, node: Node) -> Tensor:
    (x,) = node.inputs
    if x.dtype == np.float16:
        return _computed_in(np.dtype(np.float32), node)
    if x.dtype == _BOOL:
        op_type = "All" if op.function == "min" else "Any"
        return native(op_type, [x, _int32(op.axes)], node.specs[0], keep_dims=op.keepdims)
    return _direct(op.function.title(), node, x, _int32(op.axes), keep_dims=op.keepdims)


def _sum_to(op: SumTo, node: Node) -> Tensor:
    x, sizes = node.inputs[0], _int64(node.inputs[1])
    target = node.specs[0].shape
    leading = x.ndim - len(target)
    split: list[Size] = [extent(x, axis) for axis in range(leading)]
    axes = list(range(leading))
    for axis, kept in enumerate(target):
        size = extent(x, leading + axis)
        if kept in (1, None):
            axes.append(len(split))
        # An unknown extent is either 1 or `size`, and summing over their ratio suits both.
        split += [size // maximum(sizes[axis], 1), sizes[axis]] if kept is None else [size]
    return reshape(reduce_sum(reshape(x, split), axes), sizes)


def _reshape(op: Reshape, node: Node) -> Tensor:
    return _direct("Reshape", node, node.inputs[0], _int64(node.inputs[1]), Tshape=SIZE_DTYPE)


def _broadcast_to(op: BroadcastTo, node: Node) -> Tensor:
    x, sizes = node.inputs[0], _int64(node.inputs[1])
    if x.ndim == 0:  # Unlike BroadcastTo, it takes any rank.
        return native("Fill", [sizes, x], node.specs[0], T=x.dtype, index_type=SIZE_DTYPE)
    return _direct("BroadcastTo", node, x, sizes, Tidx=SIZE_DTYPE)


def _concat(op: Concat, node: Node) -> Tensor:
    if len(node.inputs) == 1:
        return native_identity(node.inputs[0])
    return _direct("ConcatV2", node, *node.inputs, _int32(op.axis), N=len(node.inputs))


def _slice(op: Slice, node: Node) -> Tensor:
    x, *bounds = node.inputs
    positions = {axis: position for position, axis in enumerate(op.axes)}
    axes = range(max(op.axes, default=-1) + 1)
    vectors: list[Tensor | Sequence[int]] = [*bounds, op.steps]
    begin, end, strides = (
        as_sizes([entries[positions[axis]] if axis in positions else 1 for axis in axes], op.kind)
        for entries in vectors
    )
    whole = sum(1 << axis for axis in axes if axis not in positions)
    masks = {"begin_mask": whole, "end_mask": whole}
    return _direct("StridedSlice", node, x, begin, end, strides, Index=SIZE_DTYPE, **masks)


def _pad(op: Pad, node: Node) -> Tensor:
    x, pads, fill = node.inputs[0], _int64(node.inputs[1]), node.inputs[2]
    if is_known(pads.spec.values) and min(pads.spec.values, default=0) >= 0:
        if isinstance(fill.op, Constant) and not any(fill.op.snapshot.array.tobytes()):
            return _direct("Pad", node, x, pads, Tpaddings=SIZE_DTYPE)
        return _direct("PadV2", node, x, pads, fill, Tpaddings=SIZE_DTYPE)
    # TensorFlow's pads cannot crop.
    grown = Spec(x.dtype, (None,) * x.ndim)
    padded = native("PadV2", [x, maximum(pads, 0), fill], grown, T=x.dtype, Tpaddings=SIZE_DTYPE)
    begin, sizes = -minimum(pads[:, 0], 0), shape(x) + reduce_sum(pads, 1)
    return _direct("Slice", node, padded, begin, sizes, Index=SIZE_DTYPE)


def _from_the_front(indices: Tensor, size: Callable[[], Size]) -> Tensor:
    """Finding `size` takes a gather itself, so it is asked for only if an index may be negative."""
    op, values = indices.op, indices.spec.values
    if isinstance(op, tables.Table) or (is_known(values) and min(values, default=0) >= 0):
        return _int64(indices)
    return where(_int64(indices) < 0, _int64(indices) + size(), _int64(indices))


def _gather(op: Gather, node: Node) -> Tensor:
    x = node.inputs[0]
    inputs = [x, _from_the_front(node.inputs[1], lambda: extent(x, op.axis)), _int32(op.axis)]
    types = {"Tparams": x.dtype, "Tindices": SIZE_DTYPE, "Taxis": inputs[2].dtype}
    return native("GatherV2", inputs, node.specs[0], **types)


def _scatter_add(op: ScatterAdd, node: Node) -> Tensor:
    updates, indices, sizes = node.inputs
    if updates.dtype == np.float16:
        return _computed_in(np.dtype(np.float32), node, data=1)
    axis, target = op.axis, node.specs[0].shape
    count, past = _int64(sizes)[axis], axis + indices.ndim
    # UnsortedSegmentSum adds along the first axis.
    rows = transpose(updates, [*range(axis, past), *range(axis), *range(past, updates.ndim)])
    total = native(
        "UnsortedSegmentSum",
        [rows, _from_the_front(indices, lambda: count), count],
        Spec(updates.dtype, (target[axis], *target[:axis], *target[axis + 1 :])),
        T=updates.dtype,
        Tindices=SIZE_DTYPE,
        Tnumsegments=SIZE_DTYPE,
    )
    return transpose(total, [*range(1, axis + 1), 0, *range(axis + 1, len(target))])


def _table(op: tables.Table, node: Node) -> Tensor:
    (sizes,) = node.inputs
    if is_known(sizes.spec.values):
        return native_constant(op.entries(sizes.spec.values))
    if not isinstance(op, tables.Range):
        return spelled_out(op, list(_int64(sizes)))
    start, step = constant(0, SIZE_DTYPE), constant(1, SIZE_DTYPE)
    inputs = [start, maximum(_int64(sizes)[0], 0), step]
    return native("Range", inputs, node.specs[0], Tidx=SIZE_DTYPE)


_RULES: dict[type[Op], Callable[[Any, Node], Tensor]] = {
    BroadcastTo: _broadcast_to,
    Cast: _cast,
    Concat: _concat,
    Constant: lambda op, node: native_constant(op.snapshot.array),
    Convert: _cast,
    Elementwise: _elementwise,
    Gather: _gather,
    MatMul: _matmul,
    Pad: _pad,
    Placeholder: _placeholder,
    Reduce: _reduce,
    Reshape: _reshape,
    ScatterAdd: _scatter_add,
    ShapeOf: _shape,
    Slice: _slice,
    SameShape: lambda op, node: node.inputs[0],
    StopGradient: lambda op, node: _direct("StopGradient", node, *node.inputs),
    SumTo: _sum_to,
    Transpose: lambda op, node: _direct("Transpose", node, *node.inputs, _int32(op.permutation)),
    convolution.Conv: export_convolution,
    convolution.ConvBackpropFilter: export_convolution,
    convolution.ConvBackpropInput: export_convolution,
    convolution.ConvTranspose: export_convolution,
    pooling.MaxPool: export_pools.export_max_pool,
    pooling.MaxPoolGradient: export_pools.export_max_pool_gradient,
    pooling.MaxPoolSelect: export_pools.export_max_pool_select,
    tables.BoundaryIndices: _table,
    tables.Range: _table,
    tables.ResizeTable: _table,
    tables.WindowPads: _table,
}
_REASONS: dict[type[Op], str] = {
    RandomUniform: "TensorFlow cannot repeat the draws of dropout; build it with training=False",
    InTraining: "it would run as in training; build it with training=False",
}
