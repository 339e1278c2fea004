"""The ops that exist only once every size is known."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from tfconv.graph.op import Op
from tfconv.graph.spec import Spec, known
from tfconv.ops.expression import Expression
from tfconv.ops.fused import Fused
from tfconv.ops.geometry import Convolution
from tfconv.ops.reduction import Reduce
from tfconv.ops.reference import convolve


@attrs.frozen
class Literal(Op):
    """A small array, such as a shape, that a shape rule has already worked out."""

    spec: Spec

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (self.spec,)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (np.array(self.spec.values, self.spec.dtype).reshape(known(self.spec.shape)),)


@attrs.frozen
class View(Op):
    """The operand's cells under another shape. The interpreter shares their memory."""

    shape: tuple[int, ...]

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (Spec(operands[0].dtype, self.shape),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (operands[0].reshape(self.shape).copy(),)


@attrs.frozen
class Reinterpret(View):
    """The same bytes under another dtype too."""

    dtype: np.dtype

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (Spec(self.dtype, self.shape),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (operands[0].ravel().view(self.dtype).reshape(self.shape).copy(),)


class Repacking(Op):
    """Puts an operand into a kernel's form. For a fixed one that is kept, even if it is larger."""

    __slots__ = ()


@attrs.frozen
class Convolve(Op):
    """A primitive. Its operands are those of its kernel."""

    convolution: Convolution
    # The op that the user wrote.
    origin: str = "conv"

    @property
    def kind(self) -> str:
        return self.origin

    @property
    def links(self) -> tuple[Convolve, ...]:
        return (self,)

    def changed(self, **changes: Any) -> Convolve:
        return Convolve(attrs.evolve(self.convolution, **changes), self.origin)

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (Spec(self.convolution.dtype, self.convolution.result_shape),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        result = convolve(self.convolution, *operands[:2])
        epilogue = self.convolution.epilogue
        return Fused(epilogue).evaluate(result, *operands[2:]) if epilogue else (result,)


@attrs.frozen
class Chain(Op):
    """Forward passes, each on the result of the one before. It takes all their other operands."""

    links: tuple[Convolve, ...]

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return self.links[-1].infer(operands)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        x, *others = operands
        for link in self.links:
            count = 1 + len(link.convolution.epilogue_shapes)
            (x,), others = link.evaluate(x, *others[:count]), others[count:]
        return (x,)


@attrs.frozen
class Update(Fused):
    """Its kernel's `write` may overwrite operands, and runs no Python and no signal handler."""


@attrs.frozen
class FusedSum(Op):
    """The sum of an expression over adjacent axes, which stay with extent 1.

    Before those axes, along them and after them, each operand is either whole or broadcast.
    """

    expression: Expression
    axes: tuple[int, ...]

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return Reduce("sum", self.axes, keepdims=True).infer(Fused(self.expression).infer(operands))

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        cells = Fused(self.expression).evaluate(*operands)
        return Reduce("sum", self.axes, keepdims=True).evaluate(*cells)
