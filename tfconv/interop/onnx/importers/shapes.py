"""Ops that read a shape, or rearrange a whole tensor."""

from __future__ import annotations

import math

import tfconv as tc
from tfconv.graph.spec import Shape, known
from tfconv.graph.tensor import Tensor
from tfconv.interop.onnx.importers.call import Call, Converter
from tfconv.interop.sizes import entries
from tfconv.ops.array import as_tensor
from tfconv.ops.shaping import Size, extent, extents


def flattened(x: Tensor, axis: int) -> Tensor:
    sizes = extents(x)
    return tc.reshape(x, [math.prod(sizes[:axis]), math.prod(sizes[axis:])])


def _reshape(call: Call) -> Tensor:
    x, sizes = call[0], entries(call[1], "its sizes")
    if not call.get("allowzero"):
        sizes = _with_rest_known(sizes, x.spec.shape)
        sizes[: x.ndim] = map(_unless_zero, sizes, extents(x))
    return tc.reshape(x, sizes)


def _with_rest_known(sizes: list[Size], shape: Shape) -> list[Size]:
    """The extents that zeros copy cancel, so -1 may be known although they are not."""
    fixed = [size for size in sizes if isinstance(size, int)]
    moved = [extent for axis, extent in enumerate(shape) if fixed[axis : axis + 1] != [0]]
    if len(fixed) < len(sizes) or fixed.count(-1) != 1 or None in moved:
        return sizes
    rest = math.prod(known(tuple(moved))) // math.prod(size for size in fixed if size > 0)
    return [rest or -1 if size == -1 else size for size in fixed]


def _unless_zero(size: Size, otherwise: Size) -> Size:
    if isinstance(size, int):
        return size or otherwise
    return tc.where(tc.equal(size, 0), otherwise, size)


def _expand(call: Call) -> Tensor:
    """Unlike `broadcast_to`, it keeps the tensor's extent where the shape says 1."""
    x, sizes = call[0], entries(call[1], "its sizes")
    sizes = [1] * (x.ndim - len(sizes)) + sizes
    for axis in range(-x.ndim, 0):
        size, own = sizes[axis], extent(x, axis)
        if isinstance(size, int):
            sizes[axis] = own if size == 1 else size
        else:
            sizes[axis] = tc.where(tc.equal(size, 1), own, size)
    return tc.broadcast_to(x, sizes)


def _tile(call: Call) -> Tensor:
    pairs = list(zip(entries(call[1], "its sizes"), extents(call[0]), strict=True))
    spread = tc.expand_dims(call[0], range(0, 2 * len(pairs), 2))
    repeated = tc.broadcast_to(spread, [size for pair in pairs for size in pair])
    return tc.reshape(repeated, [count * size for count, size in pairs])


def _depth_to_space(call: Call) -> Tensor:
    (batch, channels, height, width), block = extents(call[0]), call.get("blocksize")
    depth = channels // block**2
    if call.get("mode") == "CRD":
        split, order = [depth, block, block], [0, 1, 4, 2, 5, 3]
    else:
        split, order = [block, block, depth], [0, 3, 4, 1, 5, 2]
    blocks = tc.transpose(tc.reshape(call[0], [batch, *split, height, width]), order)
    return tc.reshape(blocks, [batch, depth, height * block, width * block])


def _space_to_depth(call: Call) -> Tensor:
    (batch, channels, height, width), block = extents(call[0]), call.get("blocksize")
    rows, columns = height // block, width // block
    order = [0, 1, 3, 5, 2, 4] if call.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    blocks = tc.reshape(call[0], [batch, channels, rows, block, columns, block])
    return tc.reshape(tc.transpose(blocks, order), [batch, channels * block**2, rows, columns])


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda call: tc.concat(call.tensors, call.axis(1)),
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": lambda call: flattened(call[0], call.get("axis")),
    "Reshape": _reshape,
    "Shape": lambda call: tc.shape(call[0])[call.get("start") : call.get("end")],
    "Size": lambda call: as_tensor(math.prod(extents(call[0])), "the size"),
    "SpaceToDepth": _space_to_depth,
    "Squeeze": lambda call: tc.squeeze(call[0], call.setting("axes", 1)),
    "Tile": _tile,
    "Transpose": lambda call: tc.transpose(call[0], call.get("perm")),
    "Unsqueeze": lambda call: tc.expand_dims(call[0], call.setting("axes", 1)),
}
