"""What a region rule says about an op. `regions` and `windows` hold the rules themselves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

from tfconv.distributed.boxes import Box
from tfconv.graph.tensor import Tensor

# For each axis of an operand, the result's axis that follows it. With None, all of it is read.
Follows = Sequence[int | None]

TensorAxis = tuple[Tensor, int]


class Local(NamedTuple):
    """How to compute `box` of a result: `build(result, tiles, *settings)`, a tile for each read.

    The settings say nothing of where the box lies, so that tiles of one shape share a program.
    """

    box: Box
    reads: Sequence[tuple[Tensor, Box]]
    build: Callable[..., Tensor]
    settings: tuple[Hashable, ...] = ()


class Link(NamedTuple):
    """How a result's chunks follow those of one operand."""

    operand: Tensor
    follows: Follows
    # For each axis of the operand, the result's cells for one of its own. By default, one.
    scales: Sequence[Fraction] | None = None


class Sum(NamedTuple):
    """A result as a sum of parts, one for each tile of `terms`."""

    terms: Tensor
    links: Sequence[Link]  # to the axes of `terms`
    kept: Follows  # from those to the result's; with None, the parts add up along it
    part: Callable[[Box], Local]


class Rule(NamedTuple):
    # A filter has no link: it is read whole, whatever its chunks.
    links: Sequence[Link]
    local: Callable[[Box], Local]
    sum: Sum | None = None
    # The axes that the op takes for channels, and those it takes for the batch or for space.
    channels: Sequence[TensorAxis] = ()
    positions: Sequence[TensorAxis] = ()
