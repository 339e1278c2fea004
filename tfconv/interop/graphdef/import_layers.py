"""Import rules for TensorFlow's convolutions, pools, normalisation and resizing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from tfconv.graph.tensor import Tensor, apply
from tfconv.interop.graphdef.operands import Attributes, Rule
from tfconv.interop.sizes import entries
from tfconv.ops import builders
from tfconv.ops.array import as_type
from tfconv.ops.normalization import batch_norm, bias_add
from tfconv.ops.options import parse_data_format, parse_padding
from tfconv.ops.pooling import MaxPoolGradient, avg_pool, max_pool
from tfconv.ops.resize import resize

_CONVOLUTIONS: tuple[Callable[..., Tensor], ...] = (
    builders.conv2D,
    builders.conv2DBackpropFilter,
    builders.conv2DBackpropInput,
    builders.conv3D,
    builders.conv3DBackpropFilter,
    builders.conv3DBackpropFilterV2,
    builders.conv3DBackpropInput,
    builders.conv3DBackpropInputV2,
    builders.depthwiseConv2dNative,
    builders.depthwiseConv2dNativeBackpropFilter,
    builders.depthwiseConv2dNativeBackpropInput,
)


def _window_options(attributes: Attributes, rank: int) -> dict[str, Any]:
    layout = parse_data_format("the node", attributes.data_format, rank)
    explicit = attributes.get("explicit_paddings")
    return {
        "padding": parse_padding("the node", attributes["padding"], explicit, rank, layout),
        "data_format": layout,
        "strides": attributes["strides"],
        "dilations": attributes.get("dilations") or 1,
    }


def _convolving(builder: Callable[..., Tensor]) -> Rule:
    # The last operand is always data, never sizes.
    return lambda attributes, *inputs: builder(
        *inputs, **_window_options(attributes, inputs[-1].ndim - 2)
    )


def _max_pool(attributes: Attributes, x: Tensor) -> Tensor:
    return max_pool(x, attributes["ksize"], **_window_options(attributes, x.ndim - 2))


def _avg_pool(attributes: Attributes, x: Tensor) -> Tensor:
    return avg_pool(x, attributes["ksize"], **_window_options(attributes, x.ndim - 2))


def _max_pool_gradient(attributes: Attributes, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
    pool: Any = _max_pool(attributes, x).op
    return apply(MaxPoolGradient(**attrs.asdict(pool, recurse=False)), [x, dy]).output()


def _batch_norm(attributes: Attributes, x: Tensor, *vectors: Tensor) -> Tensor:
    """Beside half-precision data the vectors are float32."""
    scale, offset, mean, variance = vectors
    y = batch_norm(
        as_type(x, scale.dtype),
        mean,
        variance,
        offset,
        scale,
        attributes.get("epsilon", 1e-4),
        training=attributes.get("is_training", True),
        data_format=attributes.data_format,
    )
    return as_type(y, x.dtype)


def _coordinates(attributes: Attributes, half_pixel: str) -> str:
    if attributes.get("align_corners"):
        return "align_corners"
    return half_pixel if attributes.get("half_pixel_centers") else "asymmetric"


def _resize_bilinear(attributes: Attributes, x: Tensor, size: Tensor) -> Tensor:
    images = as_type(x, np.dtype(np.float32))
    return resize(images, entries(size, "size"), coordinates=_coordinates(attributes, "half_pixel"))


def _resize_nearest(attributes: Attributes, x: Tensor, size: Tensor) -> Tensor:
    coordinates = _coordinates(attributes, "tf_half_pixel_for_nn")
    rounding = "round_prefer_ceil" if coordinates == "align_corners" else "floor"
    return resize(x, entries(size, "size"), "nearest", coordinates=coordinates, rounding=rounding)


RULES: dict[str, Rule] = {
    **{each.__name__[0].upper() + each.__name__[1:]: _convolving(each) for each in _CONVOLUTIONS},
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_norm),
    "AvgPool": _avg_pool,
    "AvgPool3D": _avg_pool,
    "BiasAdd": lambda attributes, x, bias: bias_add(x, bias, attributes.data_format),
    "MaxPool": _max_pool,
    "MaxPool3D": _max_pool,
    "MaxPoolGrad": _max_pool_gradient,
    "ResizeBilinear": _resize_bilinear,
    "ResizeNearestNeighbor": _resize_nearest,
}
