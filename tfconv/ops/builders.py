"""The convolution builders. Mirrored names keep the spelling of TensorFlow Haskell."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar, Unpack

import numpy as np

from tfconv.graph.errors import ArgumentTypeError, ShapeError
from tfconv.graph.tensor import Tensor, apply
from tfconv.ops.array import as_tensor, of_one_dtype, shape
from tfconv.ops.convolution import (
    Conv,
    ConvBackpropFilter,
    ConvBackpropInput,
    ConvolutionOp,
    ConvTranspose,
)
from tfconv.ops.options import (
    DataFormat,
    OpParams,
    Options,
    Padding,
    PaddingLike,
    check_keywords,
    parse_boundary,
    parse_data_format,
    parse_padding,
    parse_steps,
)
from tfconv.ops.shaping import Sizes, as_sizes
from tfconv.ops.sources import TensorLike

MAX_RANK = 8

_KEYWORDS_DOC = """
Keywords:
    padding: Padding.VALID (the default), SAME, CAUSAL or FULL, or the same words as strings;
        an int; or an int or a (before, after) pair for each spatial axis. TensorFlow's
        "EXPLICIT" takes its pads from `explicit_paddings`.
    data_format: DataFormat.CHANNEL_LAST (the default) or CHANNEL_FIRST, or "NHWC", "NCHW" and
        so on. It never affects the filter.
    strides, dilations: an int (1 by default), one per spatial axis, or TensorFlow's full-rank list.
    boundary: what fills the padding, in numpy.pad's words: "constant" (zeros, the default),
        "reflect", "symmetric", "edge" or "wrap". scipy.ndimage calls these "constant", "mirror",
        "reflect", "nearest" and "wrap".
    name: the tensor's name.
"""

_Builder = TypeVar("_Builder", bound=Callable[..., Tensor])


def _documented(builder: _Builder) -> _Builder:
    builder.__doc__ = f"{inspect.getdoc(builder)}\n{_KEYWORDS_DOC}"
    return builder


def _build(
    op_type: type[ConvolutionOp],
    kind: str,
    operands: Sequence[Any],
    options: Options,
    rank: int | None = None,
    depthwise: bool = False,
) -> Tensor:
    check_keywords(kind, options)
    names = op_type.operand_names
    data = sorted(op_type.data_operands)
    inputs = _operands(kind, {names[index]: operands[index] for index in data})
    for index in op_type.size_operands:
        if index < len(operands):
            inputs.insert(index, as_sizes(operands[index], f"{kind}: {names[index]}"))
    if rank is None:
        rank = _rank_of_filter(kind, op_type, inputs)
    layout = parse_data_format(kind, options.get("data_format", DataFormat.CHANNEL_LAST), rank)
    padding = parse_padding(
        kind, options.get("padding", Padding.VALID), options.get("explicit_paddings"), rank, layout
    )
    op = op_type(
        builder=kind,
        padding=padding,
        data_format=layout,
        strides=parse_steps(f"{kind}: strides", options.get("strides", 1), rank, layout),
        dilations=parse_steps(f"{kind}: dilations", options.get("dilations", 1), rank, layout),
        boundary=parse_boundary(kind, options.get("boundary", "constant"), padding),
        depthwise=depthwise,
    )
    return apply(op, inputs, options.get("name")).output()


def _operands(kind: str, operands: Mapping[str, Any]) -> list[Tensor]:
    """They have one dtype, but that short integers of one size may differ in sign."""
    dtypes = [getattr(operand, "dtype", None) for operand in operands.values()]
    sizes = {d.itemsize if isinstance(d, np.dtype) and d.kind in "iu" else 0 for d in dtypes}
    if sizes in ({1}, {2}):
        return [as_tensor(operand, f"{kind}: {name}") for name, operand in operands.items()]
    return of_one_dtype(kind, operands)


def _rank_of_filter(kind: str, op_type: type[ConvolutionOp], inputs: Sequence[Tensor]) -> int:
    # The length of filter_sizes may be unknown; out_backprop has the same rank as the filter.
    index = op_type.data_operands[1]
    rank = inputs[index].ndim - 2
    if not 1 <= rank <= MAX_RANK:
        raise ShapeError(
            f"{kind}: {op_type.operand_names[index]} has shape {list(inputs[index].spec.shape)}, "
            f"but must have 1 to {MAX_RANK} spatial axes and 2 others; "
            "add any missing axis with extent 1, or for plain arrays use tfconv.interop.scipy with "
            "a mode="
        )
    return rank


@_documented
def conv(input: TensorLike, filter: TensorLike, **options: Unpack[Options]) -> Tensor:
    """Cross-correlates `input` with `filter`, [taps..., in / groups, out], over all its taps' axes.

    The filter is not flipped. The number of groups is the input's channels over the filter's depth.
    """
    return _build(Conv, "conv", (input, filter), options)


@_documented
def conv_backprop_input(
    input_sizes: Sizes, filter: TensorLike, out_backprop: TensorLike, **options: Unpack[Options]
) -> Tensor:
    """The gradient of `conv` for its input, whose shape or spatial extents are `input_sizes`."""
    operands = (input_sizes, filter, out_backprop)
    return _build(ConvBackpropInput, "conv_backprop_input", operands, options)


@_documented
def conv_backprop_filter(
    input: TensorLike, filter_sizes: Sizes, out_backprop: TensorLike, **options: Unpack[Options]
) -> Tensor:
    """The gradient of `conv` for its filter, whose shape is `filter_sizes`."""
    operands = (input, filter_sizes, out_backprop)
    return _build(ConvBackpropFilter, "conv_backprop_filter", operands, options)


@_documented
def conv_transpose(
    input: TensorLike,
    filter: TensorLike,
    *,
    output_shape: Sizes | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """The adjoint of `conv`, with `filter` laid out as [taps..., out / groups, in].

    `output_shape` is the result's shape, or its spatial extents. By default each extent is the
    input's times the stride for SAME and CAUSAL, and the smallest that fits otherwise. There is
    one group unless `output_shape` has more channels than the filter.
    """
    operands = (input, filter) if output_shape is None else (input, filter, output_shape)
    return _build(ConvTranspose, "conv_transpose", operands, options)


@_documented
def conv1D(input: TensorLike, filter: TensorLike, **options: Unpack[Options]) -> Tensor:
    """Cross-correlates signals with `filter`, [width, in / groups, out]."""
    return _build(Conv, "conv1D", (input, filter), options, rank=1)


@_documented
def conv1DBackpropInput(
    input_sizes: Sizes, filter: TensorLike, out_backprop: TensorLike, **options: Unpack[Options]
) -> Tensor:
    """The gradient of `conv1D` for its input."""
    operands = (input_sizes, filter, out_backprop)
    return _build(ConvBackpropInput, "conv1DBackpropInput", operands, options, rank=1)


@_documented
def conv1DBackpropFilter(
    input: TensorLike, filter_sizes: Sizes, out_backprop: TensorLike, **options: Unpack[Options]
) -> Tensor:
    """The gradient of `conv1D` for its filter."""
    operands = (input, filter_sizes, out_backprop)
    return _build(ConvBackpropFilter, "conv1DBackpropFilter", operands, options, rank=1)


@_documented
def conv2D(input: TensorLike, filter: TensorLike, **options: Unpack[Options]) -> Tensor:
    """Cross-correlates images with `filter`, [height, width, in / groups, out]."""
    return _build(Conv, "conv2D", (input, filter), options, rank=2)


@_documented
def conv2DBackpropInput(
    input_sizes: Sizes, filter: TensorLike, out_backprop: TensorLike, **options: Unpack[Options]
) -> Tensor:
    """The gradient of `conv2D` for its input."""
    operands = (input_sizes, filter, out_backprop)
    return _build(ConvBackpropInput, "conv2DBackpropInput", operands, options, rank=2)


@_documented
def conv2DBackpropFilter(
    input: TensorLike, filter_sizes: Sizes, out_backprop: TensorLike, **options: Unpack[Options]
) -> Tensor:
    """The gradient of `conv2D` for its filter."""
    operands = (input, filter_sizes, out_backprop)
    return _build(ConvBackpropFilter, "conv2DBackpropFilter", operands, options, rank=2)


@_documented
def conv3D(input: TensorLike, filter: TensorLike, **options: Unpack[Options]) -> Tensor:
    """Cross-correlates volumes with `filter`, [depth, height, width, in / groups, out]."""
    return _build(Conv, "conv3D", (input, filter), options, rank=3)


@_documented
def conv3DBackpropInputV2(
    input_sizes: Sizes, filter: TensorLike, out_backprop: TensorLike, **options: Unpack[Options]
) -> Tensor:
    """The gradient of `conv3D` for its input."""
    operands = (input_sizes, filter, out_backprop)
    return _build(ConvBackpropInput, "conv3DBackpropInputV2", operands, options, rank=3)


@_documented
def conv3DBackpropFilterV2(
    input: TensorLike, filter_sizes: Sizes, out_backprop: TensorLike, **options: Unpack[Options]
) -> Tensor:
    """The gradient of `conv3D` for its filter."""
    operands = (input, filter_sizes, out_backprop)
    return _build(ConvBackpropFilter, "conv3DBackpropFilterV2", operands, options, rank=3)


@_documented
def conv3DBackpropInput(
    input: TensorLike, filter: TensorLike, out_backprop: TensorLike, **options: Unpack[Options]
) -> Tensor:
    """`conv3DBackpropInputV2` with the sizes of `input`, whose values are not used."""
    kind = "conv3DBackpropInput"
    x, w, dy = _operands(kind, {"input": input, "filter": filter, "out_backprop": out_backprop})
    if x.ndim != 5:  # Three sizes would otherwise pass for the spatial extents alone.
        raise ShapeError(f"{kind}: input has shape {list(x.spec.shape)}, but must have rank 5")
    return _build(ConvBackpropInput, kind, (shape(x), w, dy), options, rank=3)


@_documented
def conv3DBackpropFilter(
    input: TensorLike, filter: TensorLike, out_backprop: TensorLike, **options: Unpack[Options]
) -> Tensor:
    """`conv3DBackpropFilterV2` with the sizes of `filter`, whose values are not used."""
    kind = "conv3DBackpropFilter"
    x, w, dy = _operands(kind, {"input": input, "filter": filter, "out_backprop": out_backprop})
    return _build(ConvBackpropFilter, kind, (x, shape(w), dy), options, rank=3)


@_documented
def depthwiseConv2dNative(
    input: TensorLike, filter: TensorLike, **options: Unpack[Options]
) -> Tensor:
    """Filters each channel on its own, with `filter` [height, width, channels, multiplier].

    Channel c gives the output channels from c * multiplier on.
    """
    return _build(Conv, "depthwiseConv2dNative", (input, filter), options, rank=2, depthwise=True)


@_documented
def depthwiseConv2dNativeBackpropInput(
    input_sizes: Sizes, filter: TensorLike, out_backprop: TensorLike, **options: Unpack[Options]
) -> Tensor:
    """The gradient of `depthwiseConv2dNative` for its input."""
    operands = (input_sizes, filter, out_backprop)
    return _build(
        ConvBackpropInput,
        "depthwiseConv2dNativeBackpropInput",
        operands,
        options,
        rank=2,
        depthwise=True,
    )


@_documented
def depthwiseConv2dNativeBackpropFilter(
    input: TensorLike, filter_sizes: Sizes, out_backprop: TensorLike, **options: Unpack[Options]
) -> Tensor:
    """The gradient of `depthwiseConv2dNative` for its filter."""
    operands = (input, filter_sizes, out_backprop)
    return _build(
        ConvBackpropFilter,
        "depthwiseConv2dNativeBackpropFilter",
        operands,
        options,
        rank=2,
        depthwise=True,
    )


class Primed(Protocol):
    def __call__(
        self,
        params: OpParams,
        padding: PaddingLike,
        data_format: DataFormat | str,
        *operands: TensorLike | Sizes,
        **named_operands: TensorLike | Sizes,
    ) -> Tensor: ...


def _primed(builder: Callable[..., Tensor]) -> Primed:
    """Haskell's primed form of a builder."""
    name = f"{builder.__name__}_"

    def primed(
        params: OpParams,
        padding: PaddingLike,
        data_format: DataFormat | str,
        *operands: TensorLike | Sizes,
        **named_operands: TensorLike | Sizes,
    ) -> Tensor:
        if not isinstance(params, OpParams):
            raise ArgumentTypeError(
                f"{name}: params must be an OpParams, not {type(params).__name__}; "
                f"call {name}(OpParams(), padding, data_format, operands...)"
            )
        options = {"padding": padding, "data_format": data_format, **params}
        return builder(*operands, **named_operands, **options)

    primed.__name__ = primed.__qualname__ = name
    primed.__doc__ = f"`{builder.__name__}` with its options first. `params` wins over the others."
    return primed


conv2D_ = _primed(conv2D)
conv2DBackpropInput_ = _primed(conv2DBackpropInput)
conv2DBackpropFilter_ = _primed(conv2DBackpropFilter)
conv3D_ = _primed(conv3D)
conv3DBackpropInput_ = _primed(conv3DBackpropInput)
conv3DBackpropFilter_ = _primed(conv3DBackpropFilter)
conv3DBackpropInputV2_ = _primed(conv3DBackpropInputV2)
conv3DBackpropFilterV2_ = _primed(conv3DBackpropFilterV2)
depthwiseConv2dNative_ = _primed(depthwiseConv2dNative)
depthwiseConv2dNativeBackpropInput_ = _primed(depthwiseConv2dNativeBackpropInput)
depthwiseConv2dNativeBackpropFilter_ = _primed(depthwiseConv2dNativeBackpropFilter)
