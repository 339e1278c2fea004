"""Maximum and average pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from tfconv.graph.dtypes import accumulator_dtype
from tfconv.graph.errors import DTypeError, ShapeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Shape, Spec, compatible, known
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.ops.array import as_floating, as_tensor, as_type, widened
from tfconv.ops.broadcasting import broadcast_to
from tfconv.ops.builders import MAX_RANK
from tfconv.ops.convolution import Conv
from tfconv.ops.geometry import Geometry
from tfconv.ops.options import (
    DataFormat,
    Padding,
    PaddingLike,
    Pads,
    parse_data_format,
    parse_padding,
    parse_steps,
)
from tfconv.ops.padding import padded_axis, per_axis
from tfconv.ops.reduction import value_range
from tfconv.ops.reference import axis_links
from tfconv.ops.shaping import Size, extents
from tfconv.ops.sources import TensorLike, constant

Steps = int | Sequence[int]
_Index = tuple[Any, ...]


@attrs.frozen
class PoolOp(Op):
    """The windows of a maximum. The first operand is the tensor whose cells compete.

    A window's winner is its first maximum in row-major order, or its first NaN. Padding never
    wins, so a window that holds nothing else has no winner.
    """

    window: tuple[int, ...]
    padding: Padding | Pads
    data_format: DataFormat
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def geometry(self, input: Spec) -> Geometry:
        """The windows at known sizes, as those of a convolution with a group for each channel."""
        batch, sizes, channels = self.data_format.split(known(input.shape))
        paddings = per_axis(self.padding, len(sizes))
        axes = tuple(map(padded_axis, sizes, self.window, self.strides, self.dilations, paddings))
        return Geometry(batch, axes, channels, 1, 1, self.data_format is DataFormat.CHANNEL_FIRST)

    def output_shape(self, input: Shape, kind: str = "max_pool") -> Shape:
        batch, sizes, channels = self.data_format.split(input)
        positions: list[int | None] = []
        for index, padding in enumerate(per_axis(self.padding, len(sizes))):
            if sizes[index] is None:
                positions.append(None)
                continue
            taps, stride, dilation = self.window[index], self.strides[index], self.dilations[index]
            axis = padded_axis(sizes[index], taps, stride, dilation, padding)
            if axis.overhangs:
                raise ShapeError(
                    f"{kind}: ksize {list(self.window)} spans {axis.reach} cells on spatial axis "
                    f"{index}, but input {list(input)} has only {axis.padded_extent} with its "
                    "padding; use padding='SAME' or a smaller ksize, or check data_format"
                )
            positions.append(axis.positions)
        return self.data_format.join(batch, positions, channels)

    def _related(self, op_type: type[PoolOp], x: Tensor, other: Tensor) -> Tensor:
        return apply(op_type(**attrs.asdict(self, recurse=False)), [x, other]).output()

    def _check_second(self, given: Shape, expected: Shape) -> None:
        if not compatible(given, expected):
            raise ShapeError(f"{self.kind}: a gradient is {list(given)}, not {list(expected)}")

    def _taps(self, x: np.ndarray) -> Iterator[tuple[_Index, _Index]]:
        """For each tap in row-major order, the input and output cells that it connects."""
        axes = self.geometry(Spec(x.dtype, x.shape)).axes
        links = (axis_links(axis, range(axis.extent), range(axis.positions)) for axis in axes)
        every = slice(None)
        for combination in itertools.product(*links):
            _, read, written = zip(*combination, strict=True)
            yield (
                self.data_format.join(every, read, every),
                self.data_format.join(every, written, every),
            )

    def _maxima(self, x: np.ndarray) -> np.ndarray:
        y = np.full(known(self.output_shape(x.shape)), value_range(x.dtype)[0], x.dtype)
        with np.errstate(all="ignore"):
            for read, written in self._taps(x):
                np.maximum(y[written], x[read], out=y[written])
        return y

    def _winners(self, x: np.ndarray) -> Iterator[tuple[_Index, _Index, np.ndarray]]:
        """`_taps`, each with the mask of the windows that it wins."""
        y = self._maxima(x)
        undecided = np.ones(y.shape, bool)
        for read, written in self._taps(x):
            wins = undecided[written] & ((x[read] == y[written]) | np.isnan(x[read]))
            undecided[written] &= ~wins
            yield read, written, wins


@attrs.frozen
class MaxPool(PoolOp):
    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        (x,) = operands
        if x.dtype.kind == "c":
            raise DTypeError(f"max_pool: input is {x.dtype}, which has no order; try tc.abs")
        return (Spec(x.dtype, self.output_shape(x.shape)),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (self._maxima(operands[0]),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        return self._related(MaxPoolGradient, node.inputs[0], upstream[0])


@attrs.frozen
class MaxPoolGradient(PoolOp):
    """(x, dy) -> dx: adds each cell of dy to its window's winner."""

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        x, dy = operands
        self._check_second(dy.shape, self.output_shape(x.shape))
        return (Spec(dy.dtype, x.shape),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        x, dy = operands
        dx = np.zeros(x.shape, accumulator_dtype(dy.dtype))
        with np.errstate(all="ignore"):
            for read, written, wins in self._winners(x):
                dx[read] += np.where(wins, dy[written], 0)
            return (dx.astype(dy.dtype, copy=False),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor | None:
        return self._related(MaxPoolSelect, node.inputs[0], upstream[0]) if index else None


@attrs.frozen
class MaxPoolSelect(PoolOp):
    """(x, v) -> the cell of v at each window's winner: the adjoint of `MaxPoolGradient`."""

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        x, values = operands
        self._check_second(values.shape, x.shape)
        return (Spec(values.dtype, self.output_shape(x.shape)),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        x, values = operands
        selected = np.zeros(known(self.output_shape(x.shape)), values.dtype)
        for read, written, wins in self._winners(x):
            np.copyto(selected[written], values[read], where=wins)
        return (selected,)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor | None:
        return self._related(MaxPoolGradient, node.inputs[0], upstream[0]) if index else None


def spatial_rank(kind: str, x: Tensor) -> int:
    if not 1 <= x.ndim - 2 <= MAX_RANK:
        raise ShapeError(
            f"{kind}: the input has shape {list(x.spec.shape)}, but must have a batch axis, 1 to "
            f"{MAX_RANK} spatial axes and a channel axis; add any missing axis with extent 1"
        )
    return x.ndim - 2


def _windows(
    kind: str,
    x: Tensor,
    ksize: Steps,
    strides: Steps | None,
    padding: PaddingLike,
    data_format: DataFormat | str,
    dilations: Steps,
) -> MaxPool:
    rank = spatial_rank(kind, x)
    layout = parse_data_format(kind, data_format, rank)
    window = parse_steps(f"{kind}: ksize", ksize, rank, layout)
    return MaxPool(
        window,
        parse_padding(kind, padding, None, rank, layout),
        layout,
        window if strides is None else parse_steps(f"{kind}: strides", strides, rank, layout),
        parse_steps(f"{kind}: dilations", dilations, rank, layout),
    )


def max_pool(
    input: TensorLike,
    ksize: Steps,
    strides: Steps | None = None,
    padding: PaddingLike = Padding.VALID,
    data_format: DataFormat | str = DataFormat.CHANNEL_LAST,
    *,
    dilations: Steps = 1,
    name: str | None = None,
) -> Tensor:
    """The maximum of each window, without its padding. `strides` defaults to `ksize`.

    The options are spelled as for convolutions. The gradient goes to a window's first maximum.
    """
    x = as_tensor(input, "max_pool: input")
    op = _windows("max_pool", x, ksize, strides, padding, data_format, dilations)
    return apply(op, [x], name).output()


def avg_pool(
    input: TensorLike,
    ksize: Steps,
    strides: Steps | None = None,
    padding: PaddingLike = Padding.VALID,
    data_format: DataFormat | str = DataFormat.CHANNEL_LAST,
    *,
    dilations: Steps = 1,
    count_include_pad: bool = False,
    name: str | None = None,
) -> Tensor:
    """The mean of each window. Padding counts, as zeros, only with `count_include_pad`.

    The options are spelled as for convolutions. `strides` defaults to `ksize`.
    """
    x = as_floating(input, "avg_pool: input")
    pool = _windows("avg_pool", x, ksize, strides, padding, data_format, dilations)
    pool.output_shape(x.spec.shape, "avg_pool")
    total = _window_sums(pool, widened(x))
    if count_include_pad or pool.padding in (Padding.VALID, ((0, 0),) * len(pool.window)):
        return as_type(total / math.prod(pool.window), x.dtype, name)
    _, sizes, _ = pool.data_format.split(extents(x))
    image = broadcast_to(np.ones((), total.dtype), pool.data_format.join(1, sizes, 1))
    counts = _window_sums(pool, image)
    return as_type(total / counts, x.dtype, name)


def _window_sums(pool: PoolOp, x: Tensor) -> Tensor:
    _, _, channels = pool.data_format.split(extents(x))
    op = Conv("conv", pool.padding, pool.data_format, pool.strides, pool.dilations)
    return apply(op, [x, _ones([*pool.window, 1, channels], x.dtype)]).output()


def _ones(sizes: Sequence[Size], dtype: np.dtype) -> Tensor:
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) < len(sizes):
        return broadcast_to(np.ones((), dtype), sizes)
    # As a constant, a filter is packed only once.
    return constant(np.broadcast_to(np.ones((), dtype), fixed))
