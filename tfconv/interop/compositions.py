"""Ops that both ONNX and TensorFlow have and tfconv lacks, made from those that it has."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import tfconv as tc
from tfconv.graph.tensor import Tensor
from tfconv.interop.errors import UnsupportedError
from tfconv.interop.sizes import entries, fixed_extent
from tfconv.ops.array import SIZE_DTYPE, as_type, widened
from tfconv.ops.shaping import Size, extents
from tfconv.ops.slicing import slice_axes
from tfconv.ops.tables import Range

_MOST_FACTORS = 64


def truncating_divide(a: Tensor, b: Tensor) -> Tensor:
    """Division, which for integers rounds toward zero."""
    return a / b if a.dtype.kind == "f" else (a - truncating_mod(a, b)) // b


def truncating_mod(a: Tensor, b: Tensor) -> Tensor:
    """The remainder with the sign of `a`."""
    divisor = tc.where(a < 0, -abs(b), abs(b))
    rest = a % divisor
    if a.dtype.kind != "i":
        return rest
    # The lowest integer is its own `abs`, and lies further from 0 than any positive `a`.
    return tc.where(a < 0, rest, tc.where(divisor < 0, a, rest))


def softplus(x: Tensor) -> Tensor:
    # Unlike relu and abs, these agree on which side 0 lies, and so give the right gradient there.
    return tc.maximum(x, 0) + tc.log1p(tc.exp(tc.minimum(-x, x)))


def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


def elu(x: Tensor, alpha: float = 1, width: float = 1) -> Tensor:
    # The minimum keeps the branch that is not taken, and so its gradient, finite.
    return tc.where(x > 0, x, alpha * (tc.exp(tc.minimum(x, 0) / width) - 1))


def product(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    """Models use it to count cells, so factor by factor will do."""
    for axis in axes:
        if (count := fixed_extent(x, axis, "its operand")) > _MOST_FACTORS:
            raise UnsupportedError(f"it multiplies {count} cells; the most is {_MOST_FACTORS}")
        sizes = extents(x)
        sizes[axis] = 1
        factors = (slice_axes(x, [cell], [cell + 1], [axis]) for cell in range(count))
        x = functools.reduce(tc.multiply, factors, tc.broadcast_to(x.dtype.type(1), sizes))
    return x if keepdims else tc.squeeze(x, axes)


def progression(*operands: Tensor) -> Tensor:
    """`numpy.arange(start, limit, step)`."""
    start, limit, step = (widened(tc.reshape(each, [])) for each in operands)
    if start.dtype.kind == "f":
        count = tc.ceil((limit - start) / step)
    else:
        count = -((start - limit) // step)
    counter = as_type(Range().of(as_type(count, SIZE_DTYPE)), start.dtype)
    return as_type(start + counter * step, operands[0].dtype)


def tile(x: Tensor, repeats: Tensor) -> Tensor:
    pairs = list(zip(entries(repeats, "its repeats"), extents(x), strict=True))
    spread = tc.expand_dims(x, range(0, 2 * x.ndim, 2))
    repeated = tc.broadcast_to(spread, [size for pair in pairs for size in pair])
    return tc.reshape(repeated, [count * size for count, size in pairs])


def depth_to_space(x: Tensor, block: int, layout: str) -> Tensor:
    """`layout` is like "n yxd h w", in which a channel is a block's row y, column x and depth d."""
    sizes = _block_sizes(x, block, layout)
    sizes["d"] //= block**2
    return _rearranged(x, sizes, layout, _spread(layout))


def space_to_depth(x: Tensor, block: int, layout: str) -> Tensor:
    """The inverse of `depth_to_space`."""
    sizes = _block_sizes(x, block, layout)
    sizes["h"] //= block
    sizes["w"] //= block
    return _rearranged(x, sizes, _spread(layout), layout)


def _block_sizes(x: Tensor, block: int, layout: str) -> dict[str, Size]:
    names = ("d" if "d" in axis else axis for axis in layout.split())
    return dict(zip(names, extents(x), strict=True)) | {"y": block, "x": block}


def _spread(layout: str) -> str:
    """The layout in which blocks lie in space."""
    return " ".join({"n": "n", "h": "hy", "w": "wx"}.get(axis, "d") for axis in layout.split())


def _rearranged(x: Tensor, sizes: dict[str, Size], before: str, after: str) -> Tensor:
    """Each word of a layout is an axis, and each of its letters a factor of that."""
    factors = before.replace(" ", "")
    split = tc.reshape(x, [sizes[each] for each in factors])
    moved = tc.transpose(split, [factors.index(each) for each in after.replace(" ", "")])
    merged = (
        functools.reduce(operator.mul, map(sizes.__getitem__, axis)) for axis in after.split()
    )
    return tc.reshape(moved, list(merged))
