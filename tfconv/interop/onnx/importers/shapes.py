"""Ops that read a shape, or rearrange a whole tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

import tfconv as tc
from tfconv.graph.spec import Shape, known
from tfconv.graph.tensor import Tensor
from tfconv.interop.compositions import depth_to_space, space_to_depth, tile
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


def _in_blocks(move: Callable[[Tensor, int, str], Tensor]) -> Converter:
    return lambda call: move(
        call[0], call.get("blocksize"), "n dyx h w" if call.get("mode") == "CRD" else "n yxd h w"
    )


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda call: tc.concat(call.tensors, call.axis(1)),
    "DepthToSpace": _in_blocks(depth_to_space),
    "Expand": _expand,
    "Flatten": lambda call: flattened(call[0], call.get("axis")),
    "Reshape": _reshape,
    "Shape": lambda call: tc.shape(call[0])[call.get("start") : call.get("end")],
    "Size": lambda call: as_tensor(math.prod(extents(call[0])), "the size"),
    "SpaceToDepth": _in_blocks(space_to_depth),
    "Squeeze": lambda call: tc.squeeze(call[0], call.setting("axes", 1)),
    "Tile": lambda call: tile(call[0], call[1]),
    "Transpose": lambda call: tc.transpose(call[0], call.get("perm")),
    "Unsqueeze": lambda call: tc.expand_dims(call[0], call.setting("axes", 1)),
}
