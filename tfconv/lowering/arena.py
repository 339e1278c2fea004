"""Packing blocks of memory with known lifetimes into one arena."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from tfconv.graph.memory import ALIGNMENT

# Placing by size takes time for each pair of blocks that are alive together.
_MOST_PAIRS = 1_000_000


class Block(NamedTuple):
    size: int
    # The step that writes it and the last one that reads it.
    first: int
    last: int


def pack(blocks: Sequence[Block]) -> tuple[list[int], int]:
    """The offset of each block and the arena's size. The blocks come in order of `first`."""
    sizes = [-(-block.size // ALIGNMENT) * ALIGNMENT for block in blocks]
    neighbours = _neighbours(blocks)
    offsets = _recycled(blocks, sizes) if neighbours is None else _largest_first(sizes, neighbours)
    return offsets, max(map(sum, zip(offsets, sizes, strict=True)), default=0)


def _neighbours(blocks: Sequence[Block]) -> list[list[int]] | None:
    """For each block, those whose lifetimes meet its own, unless there are too many."""
    neighbours: list[list[int]] = []
    alive: list[int] = []
    pairs = 0
    for index, block in enumerate(blocks):
        alive = [other for other in alive if blocks[other].last >= block.first]
        if (pairs := pairs + len(alive)) > _MOST_PAIRS:
            return None
        for other in alive:
            neighbours[other].append(index)
        neighbours.append(alive.copy())
        alive.append(index)
    return neighbours


def _largest_first(sizes: list[int], neighbours: list[list[int]]) -> list[int]:
    """Each block takes the lowest gap that fits, so small ones keep to the same cached lines."""
    offsets: dict[int, int] = {}
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        offset = 0
        for start, size in sorted(
            (offsets[n], sizes[n]) for n in neighbours[index] if n in offsets
        ):
            if offset + sizes[index] <= start:
                break
            offset = max(offset, start + size)
        offsets[index] = offset
    return [offsets[index] for index in range(len(sizes))]


def _recycled(blocks: Sequence[Block], sizes: list[int]) -> list[int]:
    """Each block takes over from the one of its size that died last. It takes linear time."""
    dying = sorted(range(len(blocks)), key=lambda index: blocks[index].last, reverse=True)
    spare: dict[int, list[int]] = collections.defaultdict(list)
    offsets: list[int] = []
    end = 0
    for block, size in zip(blocks, sizes, strict=True):
        while blocks[dying[-1]].last < block.first:
            dead = dying.pop()
            spare[sizes[dead]].append(offsets[dead])
        if spare[size]:
            offsets.append(spare[size].pop())
        else:
            offsets.append(end)
            end += size
    return offsets
