"""ArrayFire's `convolve2NN` and `convolve2GradientNN`, on arrays shaped as it has them."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import tfconv as tc
from tfconv.graph.arrays import as_integer, is_sequence
from tfconv.graph.tensor import Tensor, apply
from tfconv.ops.array import SameShape, of_one_dtype
from tfconv.ops.sources import TensorLike

Pair = int | Sequence[int]

_RANK = 4
_TO_NHWC, _FROM_NHWC = (3, 0, 1, 2), (1, 2, 3, 0)


class GradientType(enum.IntEnum):
    DEFAULT = 0
    FILTER = 1
    DATA = 2
    BIAS = 3


def convolve2NN(
    signal: TensorLike, filter: TensorLike, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1
) -> Tensor:
    """The true convolution of signals (d0, d1, C, N) with filters (k0, k1, C, F): (o0, o1, F, N).

    As in ArrayFire, trailing axes of extent 1 may be left out. The options take one number for
    both axes, or one for each.
    """
    operands = _operands("convolve2NN", signal=signal, filter=filter)
    return _convolved("convolve2NN", *operands, stride=stride, padding=padding, dilation=dilation)


def convolve2GradientNN(
    incoming_gradient: TensorLike,
    original_signal: TensorLike,
    original_filter: TensorLike,
    convolved_output: TensorLike,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    grad_type: GradientType | int = GradientType.DEFAULT,
) -> Tensor:
    """The gradient of `convolve2NN` for its signal (DEFAULT, DATA), its filter, or a bias.

    That of a bias has shape (1, 1, F, 1). Only the shape of `convolved_output` is used.
    """
    kind = "convolve2GradientNN"
    if (number := as_integer(grad_type, f"{kind}: grad_type")) not in list(GradientType):
        raise tc.ArgumentError(f"{kind}: grad_type {number} is not a GradientType")
    dy, x, w = _operands(
        kind,
        incoming_gradient=incoming_gradient,
        original_signal=original_signal,
        original_filter=original_filter,
    )
    y = _convolved(kind, x, w, stride=stride, padding=padding, dilation=dilation)
    (given,) = _operands(kind, convolved_output=convolved_output)
    for other, tensor in (("convolved_output", given), ("the convolution's result", y)):
        dy = apply(SameShape(f"{kind}: incoming_gradient", other), [dy, tc.shape(tensor)]).output()
    if number == GradientType.BIAS:
        return tc.reduce_sum(dy, (0, 1, 3), keepdims=True)
    gradient: Tensor = tc.gradients(y, w if number == GradientType.FILTER else x, dy)
    return gradient


def _operands(kind: str, **operands: TensorLike) -> list[Tensor]:
    """Each is a tensor of its own, so that one given twice has two gradients."""
    tensors = of_one_dtype(kind, operands)
    for name, tensor in zip(operands, tensors, strict=True):
        if tensor.ndim > _RANK:
            raise tc.ShapeError(f"{kind}: {name} has shape {list(tensor.spec.shape)}, over 4 axes")
    return [tc.identity(tc.expand_dims(t, list(range(t.ndim, _RANK)))) for t in tensors]


def _convolved(kind: str, x: Tensor, w: Tensor, **options: Pair) -> Tensor:
    stride, padding, dilation = (_pair(f"{kind}: {name}", each) for name, each in options.items())
    # ArrayFire has no groups, which is what more channels would mean to `conv2D`.
    check = SameShape(f"{kind}: the signal (d0, d1, C, N)", "the filter (k0, k1, C, F)")
    sizes = tc.shape(x)
    x = apply(check, [x, tc.concat([sizes[:2], tc.shape(w)[2:3], sizes[3:]])]).output()
    y = tc.conv2D(
        tc.transpose(x, _TO_NHWC),
        w[::-1, ::-1],
        strides=stride,
        padding=padding,
        dilations=dilation,
    )
    return tc.transpose(y, _FROM_NHWC)


def _pair(what: str, value: Any) -> tuple[int, ...]:
    entries = tuple(
        as_integer(each, what) for each in (value if is_sequence(value) else [value] * 2)
    )
    # An af::dim4 has two more, which ArrayFire ignores.
    if not 2 <= len(entries) <= _RANK:
        raise tc.ArgumentError(
            f"{what} is {list(entries)}; give a number for both axes, or a list with one for each"
        )
    return entries[:2]
