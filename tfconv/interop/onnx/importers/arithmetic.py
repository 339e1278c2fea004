"""Ops that work cell by cell: arithmetic, comparisons and activations."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

import tfconv as tc
from tfconv.graph.tensor import Tensor
from tfconv.interop.compositions import elu, softplus, softsign, truncating_divide, truncating_mod
from tfconv.interop.onnx.importers.call import Call, Converter
from tfconv.ops.array import as_type


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    # Normalisations and GELU are exported with these, and unlike a power a product can be fused.
    if not exponent.ndim and exponent.spec.values in ((2,), (3,)):
        return base * base if exponent.spec.values == (2,) else base * base * base
    common = np.result_type(base.dtype, exponent.dtype)
    return as_type(as_type(base, common) ** as_type(exponent, common), base.dtype)


def _clip(call: Call) -> Tensor:
    bounds = call.optional(1), call.optional(2)
    # The gradient of relu6 needs only its result, so training keeps less.
    is_relu6 = [None if end is None else end.spec.values for end in bounds] == [(0,), (6,)]
    return tc.relu6(call[0]) if is_relu6 else tc.clip(call[0], *bounds)


def _folding(function: Callable[[Tensor, Tensor], Tensor]) -> Converter:
    return lambda call: functools.reduce(function, call.tensors)


def _direct(function: Callable[..., Tensor]) -> Converter:
    return lambda call: function(*call.tensors)


_WITHOUT_ATTRIBUTES: dict[str, Callable[..., Tensor]] = {
    "Abs": tc.abs,
    "Add": tc.add,
    "And": tc.logical_and,
    "Ceil": tc.ceil,
    "Div": truncating_divide,
    "Equal": tc.equal,
    "Erf": tc.erf,
    "Erfc": tc.erfc,  # Not in ONNX, but tf2onnx writes it for Keras's GELU.
    "Exp": tc.exp,
    "Floor": tc.floor,
    "Greater": tc.greater,
    "GreaterOrEqual": tc.greater_equal,
    "HardSwish": tc.hard_swish,
    "IsNaN": lambda x: tc.not_equal(x, x),
    "Less": tc.less,
    "LessOrEqual": tc.less_equal,
    "Log": tc.log,
    "Mish": lambda x: x * tc.tanh(softplus(x)),
    "Mul": tc.multiply,
    "Neg": tc.negative,
    "Not": tc.logical_not,
    "Or": tc.logical_or,
    "Pow": _power,
    "PRelu": lambda x, slope: tc.where(x > 0, x, x * slope),
    "Reciprocal": lambda x: 1 / x,
    "Relu": tc.relu,
    "Round": tc.round,
    "Sigmoid": tc.sigmoid,
    "Sign": tc.sign,
    "Softplus": softplus,
    "Softsign": softsign,
    "Sqrt": tc.sqrt,
    "Sub": tc.subtract,
    "Tanh": tc.tanh,
    "Where": tc.where,
    "Xor": tc.not_equal,
}

CONVERTERS: dict[str, Converter] = {
    **{op_type: _direct(function) for op_type, function in _WITHOUT_ATTRIBUTES.items()},
    "Celu": lambda call: elu(call[0], call.get("alpha"), call.get("alpha")),
    "Clip": _clip,
    "Elu": lambda call: elu(call[0], call.get("alpha")),
    "Gelu": lambda call: tc.gelu(call[0], call.get("approximate") == "tanh"),
    "HardSigmoid": lambda call: tc.clip(call[0] * call.get("alpha") + call.get("beta"), 0, 1),
    "LeakyRelu": lambda call: tc.leaky_relu(call[0], call.get("alpha")),
    "Max": _folding(tc.maximum),
    "Mean": lambda call: functools.reduce(tc.add, call.tensors) / len(call.tensors),
    "Min": _folding(tc.minimum),
    "Mod": lambda call: truncating_mod(*call.tensors) if call.get("fmod") else call[0] % call[1],
    "Selu": lambda call: call.get("gamma") * elu(call[0], call.get("alpha")),
    "Sum": _folding(tc.add),
    "Swish": lambda call: call[0] * tc.sigmoid(call[0] * call.get("alpha")),
}
