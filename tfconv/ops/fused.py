"""Several elementwise ops as one, so that an engine passes over memory once."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from tfconv.graph.op import Op
from tfconv.graph.spec import Spec, known
from tfconv.ops.array import Cast
from tfconv.ops.elementwise import Elementwise
from tfconv.ops.expression import Expression


@attrs.frozen
class Fused(Op):
    """Its operands broadcast to one shape, which every result has. Only lowering makes it."""

    expression: Expression

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        shape = np.broadcast_shapes(*(known(operand.shape) for operand in operands))
        return tuple(Spec(self.expression.dtype_of(n), shape) for n in self.expression.results)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        expression = self.expression
        last_use = {n: at for at, term in enumerate(expression.terms) for n in term.arguments}
        values = dict(enumerate(operands))
        for at, (function, arguments, dtype) in enumerate(expression.terms):
            op = Cast(dtype) if function == "cast" else Elementwise(function)
            (values[len(operands) + at],) = op.evaluate(*(values[n] for n in arguments))
            for n in set(arguments).difference(expression.results):
                if last_use[n] == at:
                    del values[n]
        return tuple(values[n] for n in expression.results)
