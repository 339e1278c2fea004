"""Max pooling and its gradients: TensorFlow's ops where they agree, and maxima of slices else."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import attrs
import numpy as np

from tfconv.autodiff import gradients
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.interop.graphdef import export_windows as windows
from tfconv.interop.graphdef.native import alias, native, stand_in
from tfconv.interop.windows import to_channels_first, to_channels_last
from tfconv.ops.arithmetic import maximum
from tfconv.ops.geometry import window_reach
from tfconv.ops.options import DataFormat, Padding
from tfconv.ops.pooling import MaxPool, MaxPoolGradient, MaxPoolSelect, PoolOp
from tfconv.ops.reduction import value_range
from tfconv.ops.shaping import expand_dims, squeeze


def export_max_pool(op: MaxPool, node: Node) -> Tensor:
    (x,) = node.inputs
    if (y := _simplified(op, x, highest_rank=3)) is not None:
        return y
    op_type = "MaxPool" if len(op.window) == 2 else "MaxPool3D"
    return native(op_type, [x], node.specs[0], T=x.dtype, **_attributes(op))


def export_max_pool_gradient(op: MaxPoolGradient, node: Node) -> Tensor:
    x, dy = map(alias, node.inputs)
    # MaxPool3DGrad serves every cell within 1e-5 of a window's maximum, not just the first.
    if (y := _simplified(op, x, highest_rank=2)) is None:
        inputs = [x, _pooled(op, x), dy]
        return native("MaxPoolGrad", inputs, node.specs[0], T=x.dtype, **_attributes(op))
    dx: Tensor = gradients(y, x, dy)
    return dx


def export_max_pool_select(op: MaxPoolSelect, node: Node) -> Tensor:
    """The adjoint of the pool's gradient, which is linear in `dy`."""
    x, values = map(alias, node.inputs)
    y = _simplified(op, x, highest_rank=0)
    assert y is not None
    dy = stand_in(y)
    selected: Tensor = gradients(gradients(y, x, dy), dy, values)
    return selected


def _simplified(op: PoolOp, x: Tensor, highest_rank: int) -> Tensor | None:
    """The pool of `x` from simpler ops, or None if TensorFlow's op for that rank will do."""
    rank = len(op.window)
    if op.data_format is DataFormat.CHANNEL_FIRST:
        y = _pooled(op, to_channels_last(x), data_format=DataFormat.CHANNEL_LAST)
        return to_channels_first(y)
    has_kernel = x.dtype == np.float32 or (x.dtype.kind == "f" and rank < 3)
    is_degenerate = 0 in op.output_shape(x.shape) or _may_see_only_padding(op)
    if rank > highest_rank or max(op.dilations) > 1 or not has_kernel or is_degenerate:
        return _maximum_of_slices(op, _padded(op, x))
    if rank == 1:
        y = _pooled(op, expand_dims(x, 1), window=(1, *op.window), **windows.as_one_row(op))
        return squeeze(y, 1)
    if op.padding not in (Padding.VALID, Padding.SAME) or windows.is_padded_wrongly(op, op.window):
        return _pooled(op, _padded(op, x), padding=Padding.VALID)
    return None


def _may_see_only_padding(op: PoolOp) -> bool:
    """The maximum of such a window is -inf, and TensorFlow's would be the lowest finite number."""
    if isinstance(op.padding, Padding):
        return False
    return any(max(pads) >= taps for pads, taps in zip(op.padding, op.window, strict=True))


def _pooled(op: PoolOp, x: Tensor, **changes: Any) -> Tensor:
    return apply(MaxPool(**attrs.asdict(op, recurse=False) | changes), [x]).output()


def _padded(op: PoolOp, x: Tensor) -> Tensor:
    lowest = np.array(value_range(x.dtype)[0], x.dtype)
    return windows.pad_spatially(x, windows.spatial_pads(op, x, op.window), lowest)


def _maximum_of_slices(op: PoolOp, padded: Tensor) -> Tensor:
    """In a tie `maximum` gives its first operand the gradient, as the pool does its first tap."""
    per_axis = []
    for taps, stride, dilation in zip(op.window, op.strides, op.dilations, strict=True):
        reach = window_reach(taps, dilation)
        starts = range(0, reach, dilation)
        per_axis.append([slice(start, start + 1 - reach or None, stride) for start in starts])
    return functools.reduce(maximum, (padded[:, *key] for key in itertools.product(*per_axis)))


def _attributes(op: PoolOp) -> dict[str, Any]:
    return windows.window_attributes(op) | {"ksize": (1, *op.window, 1)}
