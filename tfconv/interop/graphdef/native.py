"""TensorFlow's ops as graph nodes, so that export rules can mix them with tfconv's builders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np

from tfconv.graph.op import Op
from tfconv.graph.spec import Spec
from tfconv.graph.tensor import Tensor, apply
from tfconv.ops.array import shape
from tfconv.ops.broadcasting import broadcast_to


@attrs.frozen(eq=False)
class Described(Op):
    """An op that lives only during an export, and is told what its result is."""

    result: Spec

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (self.result,)

    def evaluate(self, *operands: np.ndarray) -> NoReturn:
        raise AssertionError("only TensorFlow evaluates an export")


@attrs.frozen(eq=False)
class Native(Described):
    """One NodeDef."""

    op_type: str
    attributes: Mapping[str, Any]


@attrs.frozen(eq=False)
class Alias(Described):
    """A tensor without its history, which `gradients` would otherwise walk for every rewrite."""

    target: Tensor


def native(op_type: str, inputs: Sequence[Tensor], result: Spec, **attributes: Any) -> Tensor:
    op = Native(Spec(result.dtype, result.shape), op_type, attributes)
    return apply(op, inputs).output()


def native_constant(array: np.ndarray) -> Tensor:
    return native("Const", [], Spec(array.dtype, array.shape), dtype=array.dtype, value=array)


def native_identity(x: Tensor) -> Tensor:
    return native("Identity", [x], x.spec, T=x.dtype)


def alias(x: Tensor) -> Tensor:
    return apply(Alias(x.spec, x)).output()


def zeros(sizes: Tensor, dtype: np.dtype) -> Tensor:
    return broadcast_to(np.zeros((), dtype), sizes)


def stand_in(x: Tensor) -> Tensor:
    """Zeros shaped like `x`: the point at which to differentiate a linear function."""
    return zeros(shape(alias(x)), x.dtype)
