"""Resize: as `tc.resize` where that can do it, and otherwise as weighted sums of gathers."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import tfconv as tc
from tfconv.graph.arrays import as_axes
from tfconv.graph.tensor import Tensor
from tfconv.interop.errors import InvalidModelError
from tfconv.interop.onnx.importers.call import Call, Converter
from tfconv.interop.sampling import ROUNDINGS, clamped, real, scaled_extent, source_positions
from tfconv.interop.sizes import entries
from tfconv.ops.array import SIZE_DTYPE, as_type, widened
from tfconv.ops.builders import MAX_RANK
from tfconv.ops.shaping import Size, extent, extents
from tfconv.ops.tables import COORDINATES, Range

# How many cells to each side an interpolation reads.
_RADII = {"linear": 1, "cubic": 2}


class _Target(NamedTuple):
    size: Size
    # None where it is the ratio of the extents.
    scale: Tensor | float | None


def _resize(call: Call) -> Tensor:
    x, mode = call[0], call.get("mode")
    if mode not in ("nearest", *_RADII):
        raise InvalidModelError(f"mode is {mode!r}")
    axes = as_axes(call.get("axes"), x.ndim, "axes")
    targets = dict(zip(axes, _targets(call, axes), strict=True))
    if _is_plain(call, targets):
        return _plain(call, targets)
    crops = call.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    bounds = call.setting("roi", 1) if crops else [0] * len(axes) + [1] * len(axes)
    y = x if mode == "nearest" else widened(x if x.dtype.kind == "f" else tc.cast(x, "float64"))
    for axis, start, end in zip(axes, bounds[: len(axes)], bounds[len(axes) :], strict=True):
        if (start, end) != (0, 1) or not _keeps(x, axis, targets[axis]):
            y = _resample(call, y, axis, targets[axis], (start, end))
    return as_type(y if x.dtype.kind == y.dtype.kind else tc.round(y), x.dtype)


def _targets(call: Call, axes: tuple[int, ...]) -> list[_Target]:
    own = [extent(call[0], axis) for axis in axes]
    if (sizes := call.optional(3)) is None or sizes.spec.shape == (0,):
        scales = zip(own, call.setting("scales", 2), strict=True)
        return [_Target(n if s == 1 else scaled_extent(n, s), s) for n, s in scales]
    policy = call.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return [_Target(count, None) for count in entries(sizes, "its sizes")]
    ratios = (
        real(new) / real(old) for new, old in zip(entries(sizes, "its sizes"), own, strict=True)
    )
    scale = functools.reduce({"not_larger": tc.minimum, "not_smaller": tc.maximum}[policy], ratios)
    return [_Target(tc.cast(real(n) * scale + 0.5, SIZE_DTYPE), scale) for n in own]


def _keeps(x: Tensor, axis: int, target: _Target) -> bool:
    return target.scale == 1 or (target.scale is None and target.size == x.spec.shape[axis])


def _is_plain(call: Call, targets: Mapping[int, _Target]) -> bool:
    x, mode = call[0], call.get("mode")
    # Exporters copy a batch or channel count that they do not know from the input's shape.
    leading_kept = all(
        _keeps(x, axis, target) or (target.scale is None and isinstance(target.size, Tensor))
        for axis, target in targets.items()
        if axis < 2
    )
    return (
        leading_kept
        and 1 <= x.ndim - 2 <= MAX_RANK
        and (mode == "nearest" or (mode == "linear" and x.dtype.kind == "f"))
        and not call.get("antialias")
        and call.get("coordinate_transformation_mode") in COORDINATES
        and not any(isinstance(target.scale, Tensor) for target in targets.values())
    )


def _plain(call: Call, targets: Mapping[int, _Target]) -> Tensor:
    x = call[0]
    every = [targets.get(axis, _Target(size, 1.0)) for axis, size in enumerate(extents(x))]
    sizes = [target.size for target in every]
    scales = [target.scale for target in every if isinstance(target.scale, float)]
    by_scale = len(scales) == x.ndim
    y = tc.resize(
        x,
        None if by_scale else sizes[2:],
        call.get("mode"),
        scale=scales[2:] if by_scale else None,
        coordinates=call.get("coordinate_transformation_mode"),
        rounding=call.get("nearest_mode"),
        data_format=tc.DataFormat.CHANNEL_FIRST,
    )
    if by_scale or all(isinstance(size, int) for size in sizes[:2]):
        return y
    # This checks, once the extents are known, that the batch and channels were indeed kept.
    checked = tc.broadcast_to(tc.reshape(y, [*sizes[:2], *extents(y)[2:]]), tc.shape(y))
    return tc.reshape(y, tc.shape(checked))


def _resample(
    call: Call, x: Tensor, axis: int, target: _Target, region: tuple[float, float]
) -> Tensor:
    size, coordinates = extent(x, axis), call.get("coordinate_transformation_mode")
    positions = source_positions(coordinates, size, *target, region)

    def along(values: Tensor) -> Tensor:
        return tc.expand_dims(values, range(values.ndim, values.ndim + x.ndim - axis - 1))

    def at(cells: Tensor) -> Tensor:
        return tc.gather(x, tc.cast(clamped(cells, size), SIZE_DTYPE), axis)

    def inside(cells: Tensor) -> Tensor:
        return tc.equal(cells, clamped(cells, size))

    if call.get("mode") == "nearest":
        y = at(ROUNDINGS[call.get("nearest_mode")](positions))
    else:
        # Antialiasing stretches the kernel by as much as the axis shrinks.
        scale = real(target.size) / real(size) if target.scale is None else real(target.scale)
        shrink = tc.minimum(scale, 1) if call.get("antialias") else real(1)
        radius = tc.ceil(_RADII[call.get("mode")] / shrink)
        offsets = real(Range().of(tc.cast(2 * radius, SIZE_DTYPE))) + 1 - radius
        cells = tc.floor(positions)[:, None] + offsets
        weights = _kernel(call, abs(cells - positions[:, None]) * shrink)
        if call.get("exclude_outside"):
            weights = tc.where(inside(cells), weights, 0)
        weights /= tc.reduce_sum(weights, 1, keepdims=True)
        y = tc.reduce_sum(at(cells) * along(as_type(weights, x.dtype)), axis + 1)
    if coordinates != "tf_crop_and_resize":
        return y
    return tc.where(along(inside(positions)), y, x.dtype.type(call.get("extrapolation_value")))


def _kernel(call: Call, distance: Tensor) -> Tensor:
    if call.get("mode") == "linear":
        return tc.relu(1 - distance)
    # Keys's cubic.
    a: float = call.get("cubic_coeff_a")
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return tc.where(distance <= 1, near, tc.where(distance < 2, far, 0))


CONVERTERS: dict[str, Converter] = {"Resize": _resize}
