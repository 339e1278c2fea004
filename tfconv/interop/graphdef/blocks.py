"""Moving the phases of the spatial axes into the batch and back, as SpaceToBatchND does."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tfconv.graph.tensor import Tensor
from tfconv.ops.shaping import extents, reshape, transpose


def space_to_batch(x: Tensor, blocks: Sequence[int]) -> Tensor:
    """The axes after the first must be multiples of `blocks`."""
    rank = len(blocks)
    batch, *sizes = extents(x)
    coarse = [n // block for n, block in zip(sizes, blocks, strict=False)]
    rest = sizes[rank:]
    split = reshape(x, [batch, *itertools.chain(*zip(coarse, blocks, strict=True)), *rest])
    order = [*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2)]
    moved = transpose(split, [*order, *range(len(order), split.ndim)])
    return reshape(moved, [batch * math.prod(blocks), *coarse, *rest])


def batch_to_space(x: Tensor, blocks: Sequence[int]) -> Tensor:
    rank = len(blocks)
    phases, *sizes = extents(x)
    batch = phases // math.prod(blocks)
    split = reshape(x, [*blocks, batch, *sizes])
    order = [rank, *(each for axis in range(rank) for each in (rank + 1 + axis, axis))]
    moved = transpose(split, [*order, *range(len(order), split.ndim)])
    fine = [n * block for n, block in zip(sizes, blocks, strict=False)]
    return reshape(moved, [batch, *fine, *sizes[rank:]])
