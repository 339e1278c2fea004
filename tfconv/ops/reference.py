"""The three primitives in plain NumPy: one matrix product per tap, summed in 64 bits.

Padding is never materialised: each tap just leaves out the positions where it would read some.
The work goes block by block, so the scratch does not grow with the input.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfconv.graph.dtypes import accumulator_dtype
from tfconv.ops.geometry import Axis, Convolution, Geometry, Primitive

_BLOCK_CELLS = 2**17
# One running float64 sum of 100,000 equal terms drifts by 2e-12, so taps are summed in batches.
_TAPS_PER_SUM = 256

# Images are viewed as [groups, batch, spatial..., channels], filters as [taps..., groups, in, out].
# A block is a range of the batch and of each spatial axis.
Block = tuple[range, ...]
Index = tuple[Any, ...]
Link = tuple[Index, Index, Index]


def convolve(convolution: Convolution, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Computes a primitive from its two operands."""
    result = np.zeros(convolution.result_shape, convolution.dtype)
    if not (result.size and first.size and second.size):
        return result
    geometry = convolution.geometry
    wide = np.dtype(np.int64) if result.dtype.kind == "i" else accumulator_dtype(result.dtype)
    with np.errstate(all="ignore"):
        match convolution.primitive:
            case Primitive.FORWARD:
                x, y = _image(geometry, first), _image(geometry, result)
                w = _filter(geometry, second)
                for block in _blocks(geometry, y):
                    links = _links(geometry, _whole(x), block)
                    _sum_taps(x[_at(block[:1])], w, y[_at(block)], links, wide)
            case Primitive.INPUT_GRADIENT:
                dy, dx = _image(geometry, first), _image(geometry, result)
                w = _filter(geometry, second.conj() if wide.kind == "c" else second).mT
                for block in _blocks(geometry, dx):
                    links = ((tap, o, i) for tap, i, o in _links(geometry, block, _whole(dy)))
                    _sum_taps(dy[_at(block[:1])], w, dx[_at(block)], links, wide)
            case Primitive.FILTER_GRADIENT:
                x, dy = _image(geometry, first), _image(geometry, second)
                _filter(geometry, result)[...] = _filter_gradient(geometry, x, dy, wide)
    return result


def _sum_taps(
    source: np.ndarray, w: np.ndarray, target: np.ndarray, links: Iterator[Link], wide: np.dtype
) -> None:
    total = np.zeros(target.shape, wide)
    while batch := list(itertools.islice(links, _TAPS_PER_SUM)):
        partial = np.zeros(target.shape, wide)
        for tap, read, written in batch:
            cells = partial[written]
            cells += (_matrices(source[read], wide) @ w[tap].astype(wide)).reshape(cells.shape)
        total += partial
    target[...] = total


def _filter_gradient(
    geometry: Geometry, x: np.ndarray, dy: np.ndarray, wide: np.dtype
) -> np.ndarray:
    total = _filter(geometry, np.zeros(geometry.filter_shape, wide))
    for block in _blocks(geometry, dy):
        samples, outputs = x[_at(block[:1])], dy[_at(block)]
        for tap, i, o in _links(geometry, _whole(x), block):
            total[tap] += _matrices(samples[i], wide).mT.conj() @ _matrices(outputs[o], wide)
    return total


def _links(geometry: Geometry, inputs: Block, outputs: Block) -> Iterator[Link]:
    """Each tap with the input and output cells that it connects, relative to the blocks."""
    per_axis = map(axis_links, geometry.axes, inputs[1:], outputs[1:])
    for combination in itertools.product(*per_axis):
        tap, read, written = zip(*combination, strict=True)
        yield tap, (..., *read, slice(None)), (..., *written, slice(None))


def axis_links(axis: Axis, inputs: range, outputs: range) -> Iterator[tuple[int, slice, slice]]:
    """Each tap that reads some of `inputs`, with the cells that it reads and writes."""
    stride = axis.stride
    for tap in range(axis.taps):
        # Output `o` of the block reads input `o * stride + offset` of the block.
        offset = outputs.start * stride + tap * axis.dilation - axis.before - inputs.start
        first = max(-(offset // stride), 0)
        last = min((len(inputs) - 1 - offset) // stride, len(outputs) - 1)
        if first <= last:
            read = slice(first * stride + offset, last * stride + offset + 1, stride)
            yield tap, read, slice(first, last + 1)


def _blocks(geometry: Geometry, image: np.ndarray) -> Iterator[Block]:
    room = _BLOCK_CELLS // (geometry.groups * max(geometry.in_channels, geometry.out_channels))
    pieces: list[list[range]] = []
    for whole in reversed(_whole(image)):
        size = max(min(room, len(whole)), 1)
        pieces.insert(0, [whole[start : start + size] for start in whole[::size]])
        room //= size
    return itertools.product(*pieces)


def _whole(image: np.ndarray) -> Block:
    return tuple(range(extent) for extent in image.shape[1:-1])


def _at(block: Sequence[range]) -> Index:
    return (slice(None), *(slice(part.start, part.stop) for part in block))


def _matrices(cells: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """[groups, positions, channels]."""
    return cells.astype(dtype, order="C").reshape(cells.shape[0], -1, cells.shape[-1])


def _image(geometry: Geometry, array: np.ndarray) -> np.ndarray:
    if geometry.channels_first:
        array = np.moveaxis(array, 1, -1)
    return np.moveaxis(array.reshape(*array.shape[:-1], geometry.groups, -1), -2, 0)


def _filter(geometry: Geometry, array: np.ndarray) -> np.ndarray:
    grouped = array.reshape(*geometry.filter_shape[:-1], geometry.groups, geometry.out_channels)
    return grouped.swapaxes(-3, -2)
