"""The one op behind all broadcasting arithmetic, comparisons and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from tfconv.graph.errors import DTypeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.ops.array import as_tensor, as_type, of_one_dtype
from tfconv.ops.broadcasting import broadcast_shapes, may_expand, sum_like
from tfconv.ops.folding import computed
from tfconv.ops.functions import FUNCTIONS, evaluate_function
from tfconv.ops.sources import TensorLike

# The functions that turn integers into floats.
_FLOATING = frozenset(("sqrt", "exp", "log", "log1p", "sigmoid", "tanh", "erf", "erfc", "divide"))
# The functions and operands whose gradient rules do not hold for complex numbers.
_FOR_REALS_ONLY = frozenset((("sign", 0), ("power", 1), ("relu", 0), ("relu6", 0)))


@attrs.frozen
class Elementwise(Op):
    """A function of `functions.FUNCTIONS`. Operands have one dtype, bar the condition of where."""

    function: str

    @property
    def kind(self) -> str:
        return self.function

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        dtype = _result_dtype(self.function, tuple(operand.dtype for operand in operands))
        shapes = [operand.shape for operand in operands]
        result = Spec(dtype, broadcast_shapes(f"{self.function}: shapes", shapes))
        return (computed(self, operands, result),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        dtype = _result_dtype(self.function, tuple(operand.dtype for operand in operands))
        return (evaluate_function(self.function, operands, dtype),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor | None:
        rule, operand = GRADIENTS[self.function][index], node.inputs[index]
        if operand.dtype.kind == "c" and (self.function, index) in _FOR_REALS_ONLY:
            raise DTypeError(f"gradients: {self.kind} ({node.name!r}) has none for {operand!r}")
        if rule is None:
            return None
        values = [node.output(), *node.inputs]
        gradient = rule(
            upstream[0], *(values if self.function == "abs" else map(conjugated, values))
        )
        others = [other.spec.shape for other in node.inputs if other is not operand]
        return sum_like(gradient, operand) if may_expand(operand.spec.shape, others) else gradient


@functools.cache
def _result_dtype(function: str, dtypes: tuple[np.dtype, ...]) -> np.dtype:
    try:
        dtype: np.dtype = FUNCTIONS[function](*(np.empty(0, each) for each in dtypes)).dtype
    except TypeError:
        raise DTypeError(
            f"{function} is not defined for {dtypes[-1]}; convert its operands with tc.cast"
        ) from None
    return dtype


def elementwise(function: str, *operands: TensorLike, name: str | None = None) -> Tensor:
    """Applies a function of one or two operands, which it first brings to one dtype."""
    inputs = of_one_dtype(function, dict(zip("xy", operands, strict=False)))
    dtype = inputs[0].dtype
    if function in _FLOATING and dtype.kind in "biu":
        floating = np.promote_types(dtype, np.float64 if function == "divide" else np.float16)
        inputs = [as_type(tensor, floating) for tensor in inputs]
    return apply(Elementwise(function), inputs, name).output()


def where(condition: TensorLike, x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`x` where `condition` holds and `y` elsewhere. All three broadcast."""
    mask = as_type(as_tensor(condition, "where: condition"), np.dtype(bool))
    inputs = [mask, *of_one_dtype("where", {"x": x, "y": y})]
    return apply(Elementwise("where"), inputs, name).output()


def conjugated(tensor: Tensor) -> Tensor:
    """An analytic function passes a gradient back through the conjugate of its derivative."""
    return elementwise("conj", tensor) if tensor.dtype.kind == "c" else tensor


def _erf_slope(x: Tensor) -> Tensor:
    return elementwise("exp", -(x * x)) * (2 / math.sqrt(math.pi))


def _away_from_zero(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    if x.dtype.kind != "c":
        return g * elementwise("sign", x)
    return as_type(g, x.dtype) * (x / as_type(where(y > 0, y, 1), x.dtype))


def _power_for_base(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    # a^0 is flat even at a = 0, where b a^(b - 1) would be 0 times infinity.
    flat = elementwise("equal", b, 0) & elementwise("equal", a, 0)
    return g * b * a ** where(flat, 1, b - 1)


def _first_wins(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(elementwise("equal", y, a), g, 0)


def _first_loses(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(elementwise("equal", y, a), 0, g)


# For each operand, its gradient from the upstream one `g`, the result `y` and the operands. Rules
# read the result where they can, so that an operand which is fused away need not be kept.
GRADIENTS: dict[str, tuple[Callable[..., Tensor] | None, ...]] = {
    **dict.fromkeys(("sign", "floor", "ceil", "round"), (None,)),
    "negative": (lambda g, y, x: -g,),
    "conj": (lambda g, y, x: conjugated(g),),
    "abs": (_away_from_zero,),
    "sqrt": (lambda g, y, x: g * 0.5 / y,),
    "exp": (lambda g, y, x: g * y,),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "relu": (lambda g, y, x: where(y > 0, g, 0),),
    "relu6": (lambda g, y, x: where((y > 0) & (y < 6), g, 0),),
    "sigmoid": (lambda g, y, x: g * (y * (1 - y)),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "erf": (lambda g, y, x: g * _erf_slope(x),),
    "erfc": (lambda g, y, x: -g * _erf_slope(x),),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "floor_divide": (None, None),
    "mod": (lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b)),
    "power": (_power_for_base, lambda g, y, a, b: g * y * elementwise("log", where(a > 0, a, 1))),
    "maximum": (_first_wins, _first_loses),
    "minimum": (_first_wins, _first_loses),
    "where": (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
}
