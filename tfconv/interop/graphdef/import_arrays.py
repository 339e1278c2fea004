"""Import rules for TensorFlow's constants, and for its ops that only move cells."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tfconv.graph.tensor import Tensor
from tfconv.interop.compositions import depth_to_space, progression, space_to_depth, tile
from tfconv.interop.errors import InvalidModelError, UnsupportedError
from tfconv.interop.graphdef.blocks import batch_to_space, space_to_batch
from tfconv.interop.graphdef.messages import stored_cells
from tfconv.interop.graphdef.operands import Attributes, Rule, fixed, fixed_axes
from tfconv.interop.sizes import entries
from tfconv.ops import shaping
from tfconv.ops.arithmetic import maximum
from tfconv.ops.array import SIZE_DTYPE, as_type, cast, shape, stop_gradient
from tfconv.ops.broadcasting import broadcast_to, ones_like, zeros_like
from tfconv.ops.elementwise import where
from tfconv.ops.gather import gather, scatter_add
from tfconv.ops.pad import pad
from tfconv.ops.shaping import Size, concat, extents, reshape, transpose
from tfconv.ops.slicing import slice_axes, split
from tfconv.ops.sources import constant, placeholder

# A tiny file can declare a huge constant. Past this many repeated cells, only a run makes them.
_MOST_REPEATS = 2**10
_INT32 = np.dtype(np.int32)


def _constant(attributes: Attributes) -> Tensor:
    cells, sizes = stored_cells(attributes["value"])
    repeats = int(np.prod(sizes)) - len(cells)
    if repeats > _MOST_REPEATS:
        return reshape(pad(cells, [(0, repeats)], constant_values=cells[-1]), sizes)
    return constant((np.pad(cells, (0, repeats), "edge") if repeats else cells).reshape(sizes))


def _placeholder(attributes: Attributes) -> Tensor:
    if (sizes := attributes.get("shape")) is None:
        raise UnsupportedError("its rank is unknown; give a tc.placeholder for it with inputs=")
    return placeholder(attributes["dtype"], sizes)


def _same(attributes: Attributes, x: Tensor) -> Tensor:
    return x


def _size(attributes: Attributes, x: Tensor) -> Tensor:
    return cast(shape(reshape(x, [-1]))[0], attributes.get("out_type", _INT32))


def _strided_slice(
    attributes: Attributes, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor
) -> Tensor:
    def flagged(mask: str, position: int) -> bool:
        return bool(attributes.get(f"{mask}_mask", 0) >> position & 1)

    key: list[Any] = []
    bounds = zip(
        entries(begin, "begin"), entries(end, "end"), fixed(strides, "strides"), strict=True
    )
    for position, (start, stop, step) in enumerate(bounds):
        if flagged("ellipsis", position):
            key.append(...)
        elif flagged("new_axis", position):
            key.append(None)
        elif flagged("shrink_axis", position):
            key.append(start)
        else:
            first = None if flagged("begin", position) else start
            key.append(slice(first, None if flagged("end", position) else stop, step))
    return x[tuple(key)]


def _slice(attributes: Attributes, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    begin = as_type(begin, SIZE_DTYPE)
    size = as_type(size, SIZE_DTYPE)
    return slice_axes(x, begin, where(size < 0, shape(x), begin + size), range(x.ndim))


def _unpack(attributes: Attributes, x: Tensor) -> list[Tensor]:
    axis, count = attributes.get("axis", 0), attributes["num"]
    if x.spec.shape[axis] not in (None, count):
        raise InvalidModelError(f"its num is {count}, unlike axis {axis} of {x.spec}")
    return [gather(x, part, axis) for part in range(count)]


def _gather(attributes: Attributes, x: Tensor, indices: Tensor, axis: Tensor) -> Tensor:
    if attributes.get("batch_dims", 0):
        raise UnsupportedError("batch_dims is not supported")
    return gather(x, indices, fixed(axis, "axis"))


def _segment_sum(attributes: Attributes, x: Tensor, segments: Tensor, count: Tensor) -> Tensor:
    """Rows of a negative segment are dropped: they go to one more, which is then cut off."""
    sizes = [cast(count, SIZE_DTYPE) + 1, *extents(x)[segments.ndim :]]
    return scatter_add(x, maximum(segments, -1), sizes, 0)[:-1]


def _block_pads(x: Tensor, pads: Tensor) -> list[tuple[Size, Size]]:
    sides = entries(reshape(pads, [-1]), "paddings")
    pairs = [(0, 0), *zip(sides[::2], sides[1::2], strict=True)]
    return pairs + [(0, 0)] * (x.ndim - len(pairs))


def _space_to_batch(attributes: Attributes, x: Tensor, blocks: Tensor, pads: Tensor) -> Tensor:
    return space_to_batch(pad(x, _block_pads(x, pads)), fixed(blocks, "block_shape"))


def _batch_to_space(attributes: Attributes, x: Tensor, blocks: Tensor, crops: Tensor) -> Tensor:
    return pad(batch_to_space(x, fixed(blocks, "block_shape")), _block_pads(x, -crops))


def _in_blocks(move: Callable[[Tensor, int, str], Tensor]) -> Rule:
    layouts = {"CHANNEL_FIRST": "n yxd h w", "CHANNEL_LAST": "n h w yxd"}
    return lambda attributes, x: move(x, attributes["block_size"], layouts[attributes.data_format])


RULES: dict[str, Rule] = {
    **dict.fromkeys(("EnsureShape", "Identity", "PlaceholderWithDefault", "Snapshot"), _same),
    "BatchToSpaceND": _batch_to_space,
    "BroadcastTo": lambda attributes, x, sizes: broadcast_to(x, sizes),
    "ConcatV2": lambda attributes, *inputs: concat(inputs[:-1], fixed(inputs[-1], "axis")),
    "Const": _constant,
    "DepthToSpace": _in_blocks(depth_to_space),
    "ExpandDims": lambda attributes, x, axis: shaping.expand_dims(x, fixed_axes(axis)),
    "Fill": lambda attributes, sizes, value: broadcast_to(value, sizes),
    "Gather": lambda attributes, x, indices: gather(x, indices),
    "GatherV2": _gather,
    "IdentityN": lambda attributes, *inputs: inputs,
    "MirrorPad": lambda attributes, x, pads: pad(x, pads, attributes["mode"]),
    "NoOp": lambda attributes: (),
    "OnesLike": lambda attributes, x: ones_like(x),
    "Pack": lambda attributes, *inputs: shaping.stack(inputs, attributes.get("axis", 0)),
    "Pad": lambda attributes, x, pads: pad(x, pads),
    "PadV2": lambda attributes, x, pads, fill: pad(x, pads, constant_values=fill),
    "Placeholder": _placeholder,
    "Range": lambda attributes, *inputs: progression(*inputs),
    "Rank": lambda attributes, x: constant(x.ndim, _INT32),
    "Reshape": lambda attributes, x, sizes: reshape(x, sizes),
    "Shape": lambda attributes, x: as_type(shape(x), attributes.get("out_type", _INT32)),
    "Size": _size,
    "Slice": _slice,
    "SpaceToBatchND": _space_to_batch,
    "SpaceToDepth": _in_blocks(space_to_depth),
    "Split": lambda attributes, axis, x: split(x, attributes["num_split"], fixed(axis, "axis")),
    "SplitV": lambda attributes, x, sizes, axis: split(
        x, entries(sizes, "size_splits"), fixed(axis, "axis")
    ),
    "Squeeze": lambda attributes, x: shaping.squeeze(x, attributes.get("squeeze_dims") or None),
    "StopGradient": lambda attributes, x: stop_gradient(x),
    "StridedSlice": _strided_slice,
    "Tile": lambda attributes, x, multiples: tile(x, multiples),
    "Transpose": lambda attributes, x, order: transpose(x, fixed(order, "perm")),
    "Unpack": _unpack,
    "UnsortedSegmentSum": _segment_sum,
    "ZerosLike": lambda attributes, x: zeros_like(x),
}
