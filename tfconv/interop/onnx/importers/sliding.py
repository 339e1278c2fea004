"""Convolutions and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

import tfconv as tc
from tfconv.graph.tensor import Tensor, apply
from tfconv.interop.errors import InvalidModelError
from tfconv.interop.onnx.importers.call import Call, Converter
from tfconv.interop.onnx.importers.indexing import numbered
from tfconv.interop.onnx.windows import fixed_sides, negated, pad_spatial, taps_first
from tfconv.interop.sizes import at_least_zero, fixed_extent
from tfconv.interop.windows import Sides, window_pads
from tfconv.ops.geometry import window_reach
from tfconv.ops.pooling import MaxPoolSelect
from tfconv.ops.reduction import value_range
from tfconv.ops.shaping import Size, extents

_LAYOUT = tc.DataFormat.CHANNEL_FIRST
_SAME = ("SAME_UPPER", "SAME_LOWER")


@attrs.frozen
class _Windows:
    """The attributes that all these ops share."""

    taps: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    auto_pad: str
    pads: list[tuple[int, int]]

    @classmethod
    def of(cls, call: Call, taps: Sequence[int]) -> _Windows:
        rank, auto_pad = call[0].ndim - 2, call.get("auto_pad")
        strides, dilations = (call.get(name) or [1] * rank for name in ("strides", "dilations"))
        pads = (auto_pad == "NOTSET" and call.get("pads")) or [0] * 2 * rank
        if auto_pad not in ("NOTSET", "VALID", *_SAME):
            raise InvalidModelError(f"auto_pad is {auto_pad!r}")
        if {len(taps), len(strides), len(dilations), len(pads) / 2} != {rank}:
            raise InvalidModelError(
                f"its input has {rank} spatial axes, but it has a window of {list(taps)}, strides "
                f"{strides}, dilations {dilations} and pads {pads}"
            )
        return cls(taps, strides, dilations, auto_pad, list(zip(pads, pads[rank:], strict=False)))

    @property
    def reaches(self) -> list[int]:
        return list(map(window_reach, self.taps, self.dilations))

    def options(self, padding: Any) -> dict[str, Any]:
        steps = {"strides": self.strides, "dilations": self.dilations}
        return {"padding": padding, "data_format": _LAYOUT, **steps}

    def sides(self, x: Tensor) -> Sides:
        if self.auto_pad not in _SAME:
            return self.pads
        same = [tc.Padding.SAME] * len(self.taps)
        sides = map(window_pads, extents(x)[2:], self.taps, self.strides, self.dilations, same)
        return [(a, b) if self.auto_pad == "SAME_UPPER" else (b, a) for a, b in sides]

    def padded(self, x: Tensor, fill: Any = 0) -> tuple[Tensor, Any]:
        """`x` and the `padding` to go with it. It is padded here only if no option would do."""
        if self.auto_pad == "SAME_UPPER":
            return x, tc.Padding.SAME
        sides = self.sides(x)
        fixed = fixed_sides(sides)
        return (x, fixed) if fixed else (pad_spatial(x, sides, fill), tc.Padding.VALID)

    def rounded_up(self, x: Tensor) -> _Windows:
        """`ceil_mode` as more padding: enough for one more window, if it starts on a real cell."""
        if self.auto_pad != "NOTSET":
            return self
        pads = []
        axes = zip(x.spec.shape[2:], self.reaches, self.strides, self.pads, strict=True)
        for size, reach, stride, (before, after) in axes:
            extra = stride - 1 if size is None else (reach - before - size - after) % stride
            pads.append((before, min(after + extra, max(reach - 1, after))))
        return attrs.evolve(self, pads=pads)


def _operands(call: Call, channels: int) -> tuple[Tensor, Tensor, _Windows]:
    """tfconv derives the groups from the channels, so it must be sure of those."""
    x, weights = call[0], call[1]
    taps = [fixed_extent(weights, axis, "its filter") for axis in range(2, weights.ndim)]
    windows = _Windows.of(call, taps)
    if x.spec.shape[1] not in (None, channels) or call.get("kernel_shape", taps) != taps:
        raise InvalidModelError(
            f"its filter {list(weights.spec.shape)} does not fit its input {list(x.spec.shape)}, "
            f"group {call.get('group')} and kernel_shape {call.get('kernel_shape', taps)}"
        )
    if x.spec.shape[1] is None:
        batch, _, *spatial = extents(x)
        x = tc.reshape(x, [batch, channels, *spatial])
    return x, taps_first(weights), windows


def _with_bias(call: Call, y: Tensor) -> Tensor:
    bias = call.optional(2)
    return y if bias is None else tc.bias_add(y, bias, _LAYOUT)


def _conv(call: Call) -> Tensor:
    depth = fixed_extent(call[1], 1, "its filter")
    x, filter, windows = _operands(call, depth * call.get("group"))
    x, padding = windows.padded(x)
    return _with_bias(call, tc.conv(x, filter, **windows.options(padding)))


def _conv_transpose(call: Call) -> Tensor:
    x, filter, windows = _operands(call, fixed_extent(call[1], 0, "its filter"))
    batch, _, *positions = extents(x)
    channels = fixed_extent(call[1], 1, "its filter") * call.get("group")
    axes = zip(positions, windows.strides, windows.reaches, strict=True)
    covered = [(count - 1) * stride + reach for count, stride, reach in axes]
    crops = _crops(call, windows, covered)

    def transposed(sizes: Sequence[Size], padding: Any) -> Tensor:
        shape = [batch, channels, *sizes]
        return tc.conv_transpose(x, filter, output_shape=shape, **windows.options(padding))

    # Zeros at the end that are fewer than a stride are cells that the convolution passed over.
    padding = fixed_sides(
        [
            (before, 0 if isinstance(after, int) and -stride < after < 0 else after)
            for (before, after), stride in zip(crops, windows.strides, strict=True)
        ]
    )
    if padding:
        y = transposed([size - a - b for size, (a, b) in zip(covered, crops, strict=True)], padding)
    else:
        y = pad_spatial(transposed(covered, tc.Padding.VALID), negated(crops))
    return _with_bias(call, y)


def _crops(call: Call, windows: _Windows, covered: Sequence[Size]) -> Sides:
    """What a transposed convolution drops of the cells that it covers. Less than 0 adds zeros."""
    rank, wanted = len(covered), call.get("output_shape")
    crops: list[tuple[Size, Size]] = []
    for axis, extra in enumerate(call.get("output_padding") or [0] * rank):
        before: Size
        after: Size
        before, after = windows.pads[axis]
        if wanted or windows.auto_pad in _SAME:
            excess = windows.reaches[axis] - windows.strides[axis]
            total = extra + (covered[axis] - wanted[axis - rank] if wanted else excess)
            # ONNX leaves open where cells that are added go. Its runtime puts them at the end.
            shared = at_least_zero(total)
            before = shared // 2 if windows.auto_pad == "SAME_UPPER" else shared - shared // 2
            after = total - before
        crops.append((before, after - extra))
    return crops


def _max_pool(call: Call) -> list[Tensor]:
    windows = _Windows.of(call, call.get("kernel_shape"))
    if call.get("ceil_mode"):
        windows = windows.rounded_up(call[0])
    x, padding = windows.padded(call[0], value_range(call[0].dtype)[0])
    y = tc.max_pool(x, windows.taps, **windows.options(padding))
    if call.outputs == 1:
        return [y]
    batch, channels, *spatial = extents(call[0])
    if call.get("storage_order"):
        cells = numbered([batch, channels, *spatial[::-1]])
        cells = tc.transpose(cells, [0, 1, *range(x.ndim - 1, 1, -1)])
    else:
        cells = numbered([batch, channels, *spatial])
    select = MaxPoolSelect(**attrs.asdict(y.op, recurse=False))  # type: ignore[arg-type]
    return [y, apply(select, [x, windows.padded(cells)[0]]).output()]


def _average_pool(call: Call) -> Tensor:
    x, given = call[0], _Windows.of(call, call.get("kernel_shape"))
    windows = given.rounded_up(x) if call.get("ceil_mode") else given
    counts_pads = bool(call.get("count_include_pad"))
    if counts_pads and windows != given:
        # The pads count, but what `ceil_mode` adds to them does not.
        added = [(0, new[1] - old[1]) for new, old in zip(windows.pads, given.pads, strict=True)]
        return tc.avg_pool(pad_spatial(x, given.pads), windows.taps, **windows.options(added))
    padded, padding = windows.padded(x)
    options = windows.options(padding)
    y = tc.avg_pool(padded, windows.taps, count_include_pad=counts_pads, **options)
    if padded is x or counts_pads:
        return y
    real_cells, _ = windows.padded(tc.ones_like(x[:1, :1]))
    return y / tc.avg_pool(real_cells, windows.taps, **options)


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
}
