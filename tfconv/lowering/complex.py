"""A complex convolution as a real one, in which each channel's two parts are two channels.

Multiplying by a + bi is multiplying by the matrix [[a, b], [-b, a]]. Its transpose is that of the
conjugate, so the real backprops are the conjugate adjoints.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from tfconv.graph.op import Op
from tfconv.graph.spec import Spec
from tfconv.lowering.bound import Convolve, Reinterpret, Repacking
from tfconv.lowering.flow import Flow
from tfconv.lowering.program import Instruction
from tfconv.lowering.simplify import transposed
from tfconv.ops.geometry import Primitive


@attrs.frozen
class Matrices(Repacking):
    """From weights [rows, columns, 2], the matrices [rows, 2, columns, 2]."""

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        rows, *others = operands[0].shape
        return (Spec(operands[0].dtype, (rows, 2, *others)),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        (w,) = operands
        matrices = np.empty((len(w), 2, *w.shape[1:]), w.dtype)
        matrices[:, 0], matrices[:, 1, :, 1] = w, w[..., 0]
        np.negative(w[..., 1], out=matrices[:, 1, :, 0])
        return (matrices,)


@attrs.frozen
class MatricesGradient(Op):
    """The adjoint of `Matrices`."""

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        rows, _, *others = operands[0].shape
        return (Spec(operands[0].dtype, (rows, *others)),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        first, second = operands[0][:, 0], operands[0][:, 1]
        dw = np.empty(first.shape, first.dtype)
        with np.errstate(all="ignore"):
            np.add(first[..., 0], second[..., 1], out=dw[..., 0])
            np.subtract(first[..., 1], second[..., 0], out=dw[..., 1])
        return (dw,)


def as_real(flow: Flow, instruction: Instruction) -> int:
    op, (first, second), _ = instruction
    assert type(op) is Convolve
    convolution, geometry = op.convolution, op.convolution.geometry
    dtype, real = convolution.dtype, np.finfo(convolution.dtype).dtype
    rank, columns = len(geometry.axes) + 2, geometry.filter_shape[-1]
    rows = math.prod(geometry.filter_shape[:-1])
    doubled = attrs.evolve(
        geometry, in_channels=2 * geometry.in_channels, out_channels=2 * geometry.out_channels,
        channels_first=False,
    )  # fmt: skip
    # Whatever the layout, a channel's parts lie side by side, so channels have to come last.
    to_last = (0, *range(2, rank), 1, rank) if geometry.channels_first else range(rank + 1)

    def parts(image: int) -> int:
        slot = transposed(
            flow, flow.emit(Reinterpret((*flow.shape(image), 2), real), image), to_last
        )
        *others, channels, _ = flow.shape(slot)
        return flow.view(slot, (*others, 2 * channels))

    def convolved(shape: tuple[int, ...], *operands: int) -> int:
        return flow.emit(op.changed(geometry=doubled, dtype=real, result_shape=shape), *operands)

    if convolution.primitive is Primitive.FILTER_GRADIENT:
        dw = convolved((rows, 2, columns, 2), parts(first), parts(second))
        result = flow.emit(MatricesGradient(), dw)
    else:
        w = flow.emit(Matrices(), flow.emit(Reinterpret((rows, columns, 2), real), second))
        is_forward = convolution.primitive is Primitive.FORWARD
        shape = doubled.output_shape if is_forward else doubled.input_shape
        image = flow.view(convolved(shape, parts(first), w), (*shape[:-1], shape[-1] // 2, 2))
        result = transposed(flow, image, np.argsort(to_last).tolist())
    return flow.emit(Reinterpret(convolution.result_shape, dtype), result)
