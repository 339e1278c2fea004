"""Reductions over axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tfconv as tc
from tfconv.graph.arrays import as_axes
from tfconv.graph.tensor import Tensor
from tfconv.interop.compositions import product
from tfconv.interop.onnx.importers.call import Call, Converter
from tfconv.ops.array import as_type, widened
from tfconv.ops.shaping import extent
from tfconv.ops.tables import Range

Reduction = Callable[[Tensor, Sequence[int], bool], Tensor]


def _reducing(reduction: Reduction) -> Converter:
    def convert(call: Call) -> Tensor:
        x, axes = call[0], call.setting("axes", 1)
        if not axes:
            axes = [] if call.get("noop_with_empty_axes") else None
        reduced = reduction(widened(x), as_axes(axes, x.ndim, "axes"), bool(call.get("keepdims")))
        return as_type(reduced, x.dtype)

    return convert


def _global(reduction: Reduction) -> Converter:
    return lambda call: reduction(call[0], range(2, call[0].ndim), True)


def _locating(reduction: Reduction) -> Converter:
    def convert(call: Call) -> Tensor:
        x, axis, keepdims = call[0], call.axis(), bool(call.get("keepdims"))
        cells = tc.expand_dims(Range().of(extent(x, axis)), range(1, x.ndim - axis))
        wins = tc.equal(x, reduction(x, [axis], True)) | tc.not_equal(x, x)
        if call.get("select_last_index"):
            return tc.reduce_max(tc.where(wins, cells, 0), axis, keepdims)
        return tc.reduce_min(tc.where(wins, cells, extent(x, axis)), axis, keepdims)

    return convert


CONVERTERS: dict[str, Converter] = {
    "ArgMax": _locating(tc.reduce_max),
    "ArgMin": _locating(tc.reduce_min),
    "GlobalAveragePool": _global(tc.reduce_mean),
    "GlobalMaxPool": _global(tc.reduce_max),
    "ReduceL1": _reducing(lambda x, axes, keep: tc.reduce_sum(abs(x), axes, keep)),
    "ReduceL2": _reducing(lambda x, axes, keep: tc.sqrt(tc.reduce_sum(x * x, axes, keep))),
    "ReduceMax": _reducing(tc.reduce_max),
    "ReduceMean": _reducing(tc.reduce_mean),
    "ReduceMin": _reducing(tc.reduce_min),
    "ReduceProd": _reducing(product),
    "ReduceSum": _reducing(tc.reduce_sum),
    "ReduceSumSquare": _reducing(lambda x, axes, keep: tc.reduce_sum(x * x, axes, keep)),
}
