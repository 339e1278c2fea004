"""Dense layers, normalisations and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable

import tfconv as tc
from tfconv.graph.tensor import Tensor
from tfconv.interop.onnx.importers.call import Call, Converter
from tfconv.interop.onnx.importers.shapes import flattened
from tfconv.ops.array import as_type, widened
from tfconv.ops.shaping import extent, extents

_LAYOUT = tc.DataFormat.CHANNEL_FIRST


def _gemm(call: Call) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else x * factor

    product = tc.matmul(call[0], call[1], call.get("transA"), call.get("transB"))
    y, bias, beta = scaled(product, call.get("alpha")), call.optional(2), call.get("beta")
    return y if bias is None or beta == 0 else y + scaled(bias, beta)


def _batch_norm(call: Call) -> list[Tensor]:
    # The vectors may be more precise than the data.
    x = widened(call[0])
    scale, offset, *running = (as_type(each, x.dtype) for each in call.tensors[1:])
    training, momentum = call.get("training_mode"), call.get("momentum")
    mean, variance = tc.moments(x, [0, *range(2, x.ndim)]) if training else running
    y = tc.batch_norm(x, mean, variance, offset, scale, call.get("epsilon"), data_format=_LAYOUT)
    results = [as_type(y, call[0].dtype)]
    if training:
        for old, new in zip(running, (mean, variance), strict=True):
            results.append(as_type(old * momentum + new * (1 - momentum), call[3].dtype))
    return results


def _layer_norm(call: Call) -> list[Tensor]:
    """Its scale and offset broadcast, unlike those of `tc.layer_norm`."""
    x, offset, epsilon = call[0], call.optional(2), call.get("epsilon")
    axes = range(call.axis(), x.ndim)
    y = tc.layer_norm(x, epsilon=epsilon, axis=axes) * call[1]
    results = [y if offset is None else y + offset]
    if call.outputs > 1:
        mean, variance = tc.moments(widened(x), axes, keepdims=True)
        results += [tc.cast(each, "float32") for each in (mean, tc.rsqrt(variance + epsilon))]
    return results


def _group_norm(call: Call) -> Tensor:
    x, scale, offset = call.tensors
    groups = call.get("num_groups")
    if call.context.opset < 21:  # Until then it had one scale and one offset for each group.
        sizes = [groups, extent(x, 1) // groups]
        scale, offset = (
            tc.reshape(tc.broadcast_to(v[:, None], sizes), [-1]) for v in (scale, offset)
        )
    return tc.group_norm(x, groups, offset, scale, call.get("epsilon"), data_format=_LAYOUT)


def _local_response_norm(call: Call) -> Tensor:
    x, size = widened(call[0]), call.get("size")
    # The channels become the first spatial axis of an image with one channel.
    batch, channels, *spatial = extents(x)
    squares = tc.reshape(x * x, [batch, 1, channels, math.prod(spatial)])
    padding = [((size - 1) // 2, size // 2), (0, 0)]
    means = tc.avg_pool(squares, [size, 1], 1, padding, _LAYOUT, count_include_pad=True)
    divisor = call.get("bias") + call.get("alpha") * tc.reshape(means, extents(x))
    return as_type(x / divisor ** call.get("beta"), call[0].dtype)


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Converter:
    def convert(call: Call) -> Tensor:
        x, axis = call[0], call.axis()
        if call.context.opset >= 13 or axis == x.ndim - 1:
            return function(x, axis)
        # Earlier versions take all the axes from that one on together.
        return tc.reshape(function(flattened(x, axis), 1), extents(x))

    return convert


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_norm,
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda call: tc.instance_norm(
        call[0], call[2], call[1], call.get("epsilon"), data_format=_LAYOUT
    ),
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _along_axis(tc.log_softmax),
    "LRN": _local_response_norm,
    "MatMul": lambda call: tc.matmul(call[0], call[1]),
    "Softmax": _along_axis(tc.softmax),
}
