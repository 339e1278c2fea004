"""Per-channel offsets and the normalisations, composed from arithmetic and means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tfconv.graph.arrays import as_axes, as_flag, as_integer
from tfconv.graph.errors import ArgumentError, ShapeError
from tfconv.graph.spec import compatible, is_known
from tfconv.graph.tensor import Tensor, apply
from tfconv.ops import array
from tfconv.ops.arithmetic import add, rsqrt, square
from tfconv.ops.array import SameShape, as_floating, as_type, of_one_dtype, widened
from tfconv.ops.options import DataFormat, parse_data_format
from tfconv.ops.reduction import Axes, reduce_mean
from tfconv.ops.shaping import Size, as_sizes, extent, extents, reshape, squeeze
from tfconv.ops.sources import TensorLike

# Keras's default, for all four normalisations.
_EPSILON = 1e-3


def bias_add(
    value: TensorLike,
    bias: TensorLike,
    data_format: DataFormat | str = DataFormat.CHANNEL_LAST,
    name: str | None = None,
) -> Tensor:
    """Adds `bias[c]` to channel c of `value`."""
    x, vector = of_one_dtype("bias_add", {"value": value, "bias": bias})
    axis = channel_axis("bias_add", x, data_format)
    return add(x, _along(x, [axis], vector, "bias_add: bias"), name)


def moments(
    x: TensorLike, axes: Axes = None, keepdims: bool = False, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """The mean over `axes`, and the variance about it, without Bessel's correction."""
    tensor = as_floating(x, "moments: x")
    reduced = as_axes(axes, tensor.ndim, "moments: axes")
    _, mean, variance = _centred(tensor, reduced)
    if not as_flag(keepdims, "moments: keepdims"):
        mean, variance = squeeze(mean, reduced), squeeze(variance, reduced)
    return (
        as_type(mean, tensor.dtype, name and f"{name}/mean"),
        as_type(variance, tensor.dtype, name and f"{name}/variance"),
    )


def batch_norm(
    x: TensorLike,
    mean: TensorLike | None = None,
    variance: TensorLike | None = None,
    offset: TensorLike | None = None,
    scale: TensorLike | None = None,
    epsilon: float = _EPSILON,
    *,
    training: bool = False,
    data_format: DataFormat | str = DataFormat.CHANNEL_LAST,
    name: str | None = None,
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * scale + offset, with one of each per channel.

    With `training`, the mean and variance are those of the batch, and any given are ignored.
    """
    given = {"offset": offset, "scale": scale}
    if not training:
        if mean is None or variance is None:
            raise ArgumentError(
                "batch_norm: give mean and variance, or training=True to use those of the batch"
            )
        given |= {"mean": mean, "variance": variance}
    tensor, vectors = _operands("batch_norm", x, given)
    axis = channel_axis("batch_norm", tensor, data_format)
    terms = _aligned("batch_norm", tensor, [axis], vectors)
    if training:
        others = [other for other in range(tensor.ndim) if other != axis]
        return as_type(_standardised(tensor, others, epsilon, terms), tensor.dtype, name)
    # One factor and one shift for each channel, which lowering fuses into a convolution.
    factor = _factor(terms["variance"], epsilon, terms)
    shift = terms.get("offset", 0) - terms["mean"] * factor
    return as_type(widened(tensor) * factor + shift, tensor.dtype, name)


def layer_norm(
    x: TensorLike,
    offset: TensorLike | None = None,
    scale: TensorLike | None = None,
    epsilon: float = _EPSILON,
    *,
    axis: int | Sequence[int] = -1,
    name: str | None = None,
) -> Tensor:
    """Standardises `x` over `axis`. `offset` and `scale` have the extents of those axes."""
    tensor, vectors = _operands("layer_norm", x, {"offset": offset, "scale": scale})
    axes = sorted(as_axes(axis, tensor.ndim, "layer_norm: axis"))
    terms = _aligned("layer_norm", tensor, axes, vectors)
    return as_type(_standardised(tensor, axes, epsilon, terms), tensor.dtype, name)


def instance_norm(
    x: TensorLike,
    offset: TensorLike | None = None,
    scale: TensorLike | None = None,
    epsilon: float = _EPSILON,
    *,
    data_format: DataFormat | str = DataFormat.CHANNEL_LAST,
    name: str | None = None,
) -> Tensor:
    """Standardises each channel of each sample. `offset` and `scale` are per channel."""
    tensor, vectors = _operands("instance_norm", x, {"offset": offset, "scale": scale})
    axis = channel_axis("instance_norm", tensor, data_format)
    terms = _aligned("instance_norm", tensor, [axis], vectors)
    spatial = [other for other in range(1, tensor.ndim) if other != axis]
    return as_type(_standardised(tensor, spatial, epsilon, terms), tensor.dtype, name)


def group_norm(
    x: TensorLike,
    groups: int,
    offset: TensorLike | None = None,
    scale: TensorLike | None = None,
    epsilon: float = _EPSILON,
    *,
    data_format: DataFormat | str = DataFormat.CHANNEL_LAST,
    name: str | None = None,
) -> Tensor:
    """Standardises each of a sample's `groups` runs of channels. The vectors are per channel."""
    tensor, vectors = _operands("group_norm", x, {"offset": offset, "scale": scale})
    axis = channel_axis("group_norm", tensor, data_format)
    count, channels = as_integer(groups, "group_norm: groups"), extent(tensor, axis)
    if count < 1 or (isinstance(channels, int) and channels % count):
        raise ShapeError(
            f"group_norm: groups is {count}, but must divide the channels on axis {axis} of x "
            f"{list(tensor.spec.shape)}"
        )
    sizes = extents(tensor)
    sizes[axis : axis + 1] = count, channels // count
    within = [other for other in range(1, len(sizes)) if other != axis]
    y = reshape(_standardised(reshape(tensor, sizes), within, epsilon, {}), array.shape(tensor))
    terms = _aligned("group_norm", tensor, [axis], vectors)
    if "scale" in terms:
        y *= terms["scale"]
    return as_type(y + terms["offset"] if "offset" in terms else y, tensor.dtype, name)


def channel_axis(kind: str, x: Tensor, data_format: DataFormat | str) -> int:
    if x.ndim < 2:
        raise ShapeError(
            f"{kind}: the input has shape {list(x.spec.shape)}, but needs batch and channel axes"
        )
    # A matrix has no spatial axes to spell, so it takes the names for images, as in TensorFlow.
    layout = parse_data_format(kind, data_format, x.ndim - 2 or 2)
    return 1 if layout is DataFormat.CHANNEL_FIRST else x.ndim - 1


def _operands(
    kind: str, x: TensorLike, optional: Mapping[str, TensorLike | None]
) -> tuple[Tensor, dict[str, Tensor]]:
    given = {name: value for name, value in optional.items() if value is not None}
    tensor, *vectors = of_one_dtype(kind, {"x": x, **given})
    return as_floating(tensor, f"{kind}: x"), dict(zip(given, vectors, strict=True))


def _aligned(
    kind: str, x: Tensor, axes: Sequence[int], vectors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    return {
        name: _along(x, axes, widened(vector), f"{kind}: {name}")
        for name, vector in vectors.items()
    }


def _along(x: Tensor, axes: Sequence[int], values: Tensor, what: str) -> Tensor:
    """`values`, which span the ascending `axes` of `x`, shaped to broadcast against it."""
    expected = tuple(x.spec.shape[axis] for axis in axes)
    listed = ", ".join(map(str, axes))
    if not compatible(values.spec.shape, expected):
        raise ShapeError(
            f"{what} has shape {list(values.spec.shape)}, but must be {list(expected)} to match "
            f"axis {listed} of {list(x.spec.shape)}; check the layout"
        )
    if not is_known((*values.spec.shape, *expected)):  # an extent of 1 would just broadcast
        check = SameShape(what, f"axis {listed} of the input")
        values = apply(check, [values, as_sizes([extent(x, axis) for axis in axes], what)]).output()
    spanned: dict[int, Size] = dict(zip(axes, extents(values), strict=True))
    sizes = [spanned.get(axis, 1) for axis in range(min(axes, default=x.ndim), x.ndim)]
    return values if len(sizes) == len(axes) else reshape(values, sizes)


def _centred(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """x - mean, the mean and the variance, in at least float32."""
    wide = widened(x)
    mean = reduce_mean(wide, axes, keepdims=True)
    centred = wide - mean
    return centred, mean, reduce_mean(square(centred), axes, keepdims=True)


def _factor(variance: Tensor, epsilon: float, terms: Mapping[str, Tensor]) -> Tensor:
    factor = rsqrt(variance + epsilon)
    return terms["scale"] * factor if "scale" in terms else factor


def _standardised(
    x: Tensor, axes: Sequence[int], epsilon: float, terms: Mapping[str, Tensor]
) -> Tensor:
    centred, _, variance = _centred(x, axes)
    y = centred * _factor(variance, epsilon, terms)
    return y + terms["offset"] if "offset" in terms else y
