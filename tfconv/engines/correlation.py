"""The form that kernels see: a correlation between strided views, free of layout and direction."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np

from tfconv.ops.geometry import Convolution, Geometry, Primitive

SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


class _Scalable(Protocol):
    def __mul__(self, factor: int, /) -> Self: ...


Step = TypeVar("Step", bound=_Scalable)  # a number, or a kernel's value


class Span(NamedTuple):
    """One axis. Output o reads x[o * stride + j * dilation - before], and 0 outside `extent`."""

    extent: int
    positions: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    # Elements between neighbours along this axis, in each array.
    x_step: int = 0
    y_step: int = 0
    w_step: int = 0

    @property
    def is_pointwise(self) -> bool:
        return (self.taps, self.stride, self.before, self.extent) == (1, 1, 0, self.positions)


class Dtypes(NamedTuple):
    """Those of a correlation's arrays, and of its arithmetic. For a filter gradient, x's is y's."""

    x: np.dtype
    w: np.dtype
    y: np.dtype
    compute: np.dtype

    @classmethod
    def all(cls, dtype: np.dtype) -> Dtypes:
        return cls(dtype, dtype, dtype, SINGLE if dtype.itemsize == 2 else dtype)

    @classmethod
    def of(cls, convolution: Convolution) -> Dtypes:
        if not convolution.mixed:
            return cls.all(convolution.dtype)
        first, second, compute = convolution.mixed
        if convolution.primitive is Primitive.FILTER_GRADIENT:
            assert first == second
            return cls(first, convolution.dtype, second, compute)
        return cls(first, second, convolution.dtype, compute)


class Correlation(NamedTuple):
    """y[o, g, k] = the sum over taps j and inputs c of x[o, j, g, c] * w[j, c, g, k].

    The batch is the first axis, with one tap.
    """

    dtypes: Dtypes
    axes: tuple[Span, ...]
    groups: int
    inputs: int
    outputs: int
    x_channel_step: int
    y_channel_step: int
    w_input_step: int
    w_group_step: int
    w_output_step: int

    @property
    def compute(self) -> np.dtype:
        return self.dtypes.compute

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple([axis.positions for axis in self.axes])

    @property
    def taps(self) -> int:
        return math.prod([axis.taps for axis in self.axes])

    @property
    def terms(self) -> int:
        """How many products make one output."""
        return self.taps * self.inputs

    def restricted(self, outputs: Sequence[range]) -> Phase:
        """The part that computes one box of the outputs."""
        cuts = list(zip(self.axes, outputs, strict=True))
        axes = [
            a._replace(positions=len(cut), before=a.before - cut.start * a.stride)
            for a, cut in cuts
        ]
        return Phase(self._replace(axes=tuple(axes)), sum(cut.start * a.y_step for a, cut in cuts))


class Phase(NamedTuple):
    """A correlation whose views start some elements into y and the filter."""

    correlation: Correlation
    y_offset: int = 0
    w_offset: int = 0

    def with_taps(self, taps: Sequence[range]) -> Phase:
        """The part that has one box of the taps, and just the outputs where those meet x."""
        c, y_offset, w_offset = self
        axes = []
        for axis, cut in zip(c.axes, taps, strict=True):
            before = axis.before - cut.start * axis.dilation
            reach = (len(cut) - 1) * axis.dilation
            first = min(max(-((reach - before) // axis.stride), 0), axis.positions - 1)
            last = max(min((axis.extent - 1 + before) // axis.stride, axis.positions - 1), first)
            kept = axis._replace(taps=len(cut), positions=last - first + 1)
            dilation = axis.dilation if len(cut) > 1 else 1
            axes.append(kept._replace(before=before - first * axis.stride, dilation=dilation))
            y_offset += first * axis.y_step
            w_offset += cut.start * axis.w_step
        return Phase(c._replace(axes=tuple(axes)), y_offset, w_offset)


def with_rows_as_inputs(phase: Phase) -> list[Phase] | None:
    """The same outputs in strips: the middle, where no row of a window is padded, and its edges.

    A row of a window is one run in x and in w, so in the middle it can pass for more channels.
    An input gradient reads its filter backwards, so it has no such runs.
    """
    c, last = phase.correlation, phase.correlation.axes[-1]
    is_one_run = (c.groups, last.dilation, last.x_step) == (1, 1, c.inputs * c.x_channel_step)
    if not is_one_run or last.taps == 1 or last.w_step != c.inputs * c.w_input_step:
        return None
    first = max(-(-last.before // last.stride), 0)
    stop = min((last.extent + last.before - last.taps) // last.stride + 1, last.positions)
    if stop <= first:
        return None
    outer = [range(count) for count in c.positions[:-1]]
    cuts = range(first, stop), range(first), range(stop, last.positions)
    strips = [c.restricted([*outer, cut]) for cut in cuts if cut]
    middle = strips[0].correlation
    row = middle.axes[-1]._replace(extent=last.extent - last.taps + 1, taps=1)
    widened = middle._replace(axes=(*c.axes[:-1], row), inputs=last.taps * c.inputs)
    strips[0] = strips[0]._replace(correlation=widened)
    return [Phase(each, phase.y_offset + at, phase.w_offset) for each, at, _ in strips]


def halves(taps: Sequence[range]) -> Iterator[list[range]]:
    """Of a box of taps, along its longest axis."""
    axis, cut = max(enumerate(taps), key=lambda each: len(each[1]))
    for half in (cut[: len(cut) // 2], cut[len(cut) // 2 :]):
        yield [*taps[:axis], half, *taps[axis + 1 :]]


def phases(convolution: Convolution) -> tuple[Sequence[Phase], bool]:
    """A primitive's correlations, and whether they cover its result. An empty sum has none."""
    geometry, dtypes = convolution.geometry, Dtypes.of(convolution)
    if 0 in (*geometry.input_shape, *geometry.output_shape):
        return [], False
    if convolution.primitive is Primitive.INPUT_GRADIENT:
        return _input_gradient(geometry, dtypes)
    # The filter gradient solves the forward pass's correlation for w.
    return [_simplified(Phase(unsimplified(geometry, dtypes)))], True


def _input_gradient(geometry: Geometry, dtypes: Dtypes) -> tuple[list[Phase], bool]:
    """One correlation of dy for each stride phase of dx, and whether they cover all of dx.

    Splitting by phase multiplies no inserted zeros.
    """
    plain = unsimplified(geometry, dtypes)
    backwards = transposed(geometry, dtypes)
    per_axis = [list(_axis_phases(axis)) for axis in plain.axes]
    complete = all(
        len(along) == min(axis.stride, axis.extent)
        for axis, along in zip(plain.axes, per_axis, strict=True)
    )
    if plain.groups == 1 and plain.axes[-1].x_step == plain.inputs:
        per_axis[-1] = _side_by_side(per_axis[-1], plain.axes[-1])
    found = []
    for parts in itertools.product(*per_axis):
        correlation = backwards._replace(axes=tuple(part.span for part in parts))
        if parts[-1].width > 1:
            outputs = parts[-1].width * correlation.outputs
            correlation = correlation._replace(outputs=outputs, y_channel_step=1)
        y_offset = sum(p.y_offset for p in parts)
        w_offset = sum(p.w_offset for p in parts)
        found.append(_simplified(Phase(correlation, y_offset, w_offset)))
    return found, complete


def transposed(geometry: Geometry, dtypes: Dtypes) -> Correlation:
    """The input gradient whole, with dy as x. Its strides and padding count cells of y, not x."""
    plain = unsimplified(geometry, dtypes)
    axes = (
        a._replace(extent=a.positions, positions=a.extent, x_step=a.y_step, y_step=a.x_step)
        for a in plain.axes
    )
    return plain._replace(
        axes=tuple(axes),
        inputs=plain.outputs,
        outputs=plain.inputs,
        x_channel_step=plain.y_channel_step,
        y_channel_step=plain.x_channel_step,
        w_input_step=plain.w_output_step,
        w_output_step=plain.w_input_step,
    )


def unsimplified(geometry: Geometry, dtypes: Dtypes) -> Correlation:
    x_channel, x_batch, *x_steps = _steps(geometry.input_shape, geometry.channels_first)
    y_channel, y_batch, *y_steps = _steps(geometry.output_shape, geometry.channels_first)
    *w_steps, w_input, w_output = dense_steps(geometry.filter_shape, 1)
    axes = [Span(geometry.batch, geometry.batch, x_step=x_batch, y_step=y_batch)]
    for a, *steps in zip(geometry.axes, x_steps, y_steps, w_steps, strict=True):
        dilation = a.dilation if a.taps > 1 else 1
        axes.append(Span(a.extent, a.positions, a.taps, a.stride, dilation, a.before, *steps))
    return Correlation(
        dtypes, tuple(axes), geometry.groups, geometry.in_channels, geometry.out_channels,
        x_channel, y_channel, w_input, geometry.out_channels, w_output,
    )  # fmt: skip


def dense_steps(shape: Sequence[int], last: Step) -> list[Step]:
    """The steps of a C-ordered array whose innermost step is `last`."""
    steps = [last] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        steps[axis - 1] = steps[axis] * shape[axis]
    return steps


def _steps(shape: Sequence[int], channels_first: bool) -> list[int]:
    """The channel's step, then the other axes'."""
    steps = dense_steps(shape, 1)
    return [steps.pop(1 if channels_first else -1), *steps]


class _AxisPhase(NamedTuple):
    span: Span
    y_offset: int
    w_offset: int
    width: int = 1


def _axis_phases(axis: Span) -> Iterator[_AxisPhase]:
    """dx[i] sums dy[(i + before - j * dilation) / stride] * w[j] wherever the division is exact.

    So the cells i of one residue share every `period`-th tap, and meet dy in reverse tap order.
    """
    common = math.gcd(axis.stride, axis.dilation)
    period = axis.stride // common
    for first in range(min(axis.taps, period)):
        residue = (first * axis.dilation - axis.before) % axis.stride
        if residue >= axis.extent:
            continue
        taps = range(first, axis.taps, period)
        span = Span(
            extent=axis.positions,
            positions=len(range(residue, axis.extent, axis.stride)),
            taps=len(taps),
            dilation=axis.dilation // common if len(taps) > 1 else 1,
            before=(taps[-1] * axis.dilation - axis.before - residue) // axis.stride,
            x_step=axis.y_step,
            y_step=axis.x_step * min(axis.stride, axis.extent),
            w_step=-period * axis.w_step if len(taps) > 1 else 0,
        )
        yield _AxisPhase(span, residue * axis.x_step, taps[-1] * axis.w_step)


def _side_by_side(phases: list[_AxisPhase], axis: Span) -> list[_AxisPhase]:
    """Merge like phases that are adjacent in dx and in w: they are just more output channels."""
    merged = phases[:1]
    for phase in phases[1:]:
        span, y_offset, w_offset, width = merged[-1]
        if phase == (span, y_offset + width * axis.x_step, w_offset + width * axis.w_step, 1):
            merged[-1] = merged[-1]._replace(width=width + 1)
        else:
            merged.append(phase)
    return merged


def _simplified(phase: Phase) -> Phase:
    """Without the taps that meet only padding, the cells that no window reads, and idle axes."""
    correlation, y_offset, w_offset = phase
    cropped = []
    for axis in correlation.axes:
        first, kept = _cropped(axis)
        cropped.append(kept)
        w_offset += first * axis.w_step
    is_product = all(axis.taps == 1 for axis in cropped)
    axes = cropped[:1]
    for axis in cropped[1:]:
        outer = axes[-1]
        nested = (outer.x_step, outer.y_step) == (
            axis.x_step * axis.extent,
            axis.y_step * axis.extent,
        )
        if is_product and outer.is_pointwise and axis.is_pointwise and nested:
            fused = outer.extent * axis.extent
            axes[-1] = axis._replace(extent=fused, positions=fused)
        elif not (axis.is_pointwise and axis.extent == 1):
            axes.append(axis)
    return Phase(correlation._replace(axes=tuple(axes)), y_offset, w_offset)


def _cropped(axis: Span) -> tuple[int, Span]:
    """The first tap that can meet x, and the axis from there to the last. One tap always stays."""
    last_start = (axis.positions - 1) * axis.stride - axis.before
    first = min(max(-(last_start // axis.dilation), 0), axis.taps - 1)
    last = max(min((axis.extent - 1 + axis.before) // axis.dilation, axis.taps - 1), first)
    return first, axis._replace(
        extent=max(min(axis.extent, last_start + last * axis.dilation + 1), 0),
        taps=last - first + 1,
        dilation=axis.dilation if last > first else 1,
        before=axis.before - first * axis.dilation,
    )
