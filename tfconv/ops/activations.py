"""Activations, composed from the elementwise functions."""

from __future__ import annotations

import math

from tfconv.graph.arrays import as_axis, as_flag
from tfconv.graph.tensor import Tensor
from tfconv.ops.arithmetic import equal, erfc, exp, log1p, sigmoid
from tfconv.ops.array import as_floating, as_type, of_one_dtype, stop_gradient, widened
from tfconv.ops.elementwise import elementwise, where
from tfconv.ops.reduction import reduce_max, reduce_sum
from tfconv.ops.sources import TensorLike


def relu(features: TensorLike, name: str | None = None) -> Tensor:
    """max(features, 0). A NaN stays one."""
    return elementwise("relu", features, name=name)


def relu6(features: TensorLike, name: str | None = None) -> Tensor:
    """min(max(features, 0), 6). The gradient is 0 at both corners."""
    return elementwise("relu6", features, name=name)


def leaky_relu(features: TensorLike, alpha: TensorLike = 0.2, name: str | None = None) -> Tensor:
    """`features` where it is positive, and `alpha` times it elsewhere."""
    operands = {"features": as_floating(features, "leaky_relu: features"), "alpha": alpha}
    x, slope = of_one_dtype("leaky_relu", operands, leader="features")
    return where(x > 0, x, x * slope, name)


def gelu(features: TensorLike, approximate: bool = False, name: str | None = None) -> Tensor:
    """x times the normal distribution function of x, or its usual approximation by tanh."""
    tensor = as_floating(features, "gelu: features")
    x = widened(tensor)
    # erfc(-z) is 1 + erf(z), and sigmoid(2z) is (1 + tanh(z)) / 2, without their cancellation.
    if as_flag(approximate, "gelu: approximate"):
        gate = sigmoid(x * (1 + 0.044715 * (x * x)) * math.sqrt(8 / math.pi))
    else:
        gate = 0.5 * erfc(x * -math.sqrt(0.5))
    return as_type(x * gate, tensor.dtype, name)


def silu(features: TensorLike, name: str | None = None) -> Tensor:
    """x * sigmoid(x), also known as swish."""
    tensor = as_floating(features, "silu: features")
    x = widened(tensor)
    return as_type(x * sigmoid(x), tensor.dtype, name)


def hard_sigmoid(features: TensorLike, name: str | None = None) -> Tensor:
    """relu6(x + 3) / 6."""
    x = as_floating(features, "hard_sigmoid: features")
    return as_type(relu6(widened(x) + 3) * (1 / 6), x.dtype, name)


def hard_swish(features: TensorLike, name: str | None = None) -> Tensor:
    """x * hard_sigmoid(x)."""
    tensor = as_floating(features, "hard_swish: features")
    x = widened(tensor)
    return as_type(x * hard_sigmoid(x), tensor.dtype, name)


def softmax(logits: TensorLike, axis: int = -1, name: str | None = None) -> Tensor:
    """exp(logits), divided by its sum over `axis`."""
    x = as_floating(logits, "softmax: logits")
    weights = exp(_below_maximum(x, as_axis(axis, x.ndim, "softmax: axis")))
    return as_type(weights / reduce_sum(weights, axis, keepdims=True), x.dtype, name)


def log_softmax(logits: TensorLike, axis: int = -1, name: str | None = None) -> Tensor:
    """The logarithm of `softmax`, finite where that underflows and accurate where it nears 1."""
    x = as_floating(logits, "log_softmax: logits")
    shifted = _below_maximum(x, as_axis(axis, x.ndim, "log_softmax: axis"))
    # The maximum's 1 stays out of the sum, where it would swallow a winner's tiny logarithm.
    maxima = as_type(equal(shifted, 0), shifted.dtype)
    others = reduce_sum(exp(shifted) - maxima, axis, keepdims=True)
    ties = reduce_sum(maxima, axis, keepdims=True) - 1
    return as_type(shifted - log1p(others + ties), x.dtype, name)


def _below_maximum(logits: Tensor, axis: int) -> Tensor:
    # The shift keeps exp from overflowing. It cancels in the result, so it needs no gradient.
    x = widened(logits)
    return x - stop_gradient(reduce_max(x, axis, keepdims=True))
