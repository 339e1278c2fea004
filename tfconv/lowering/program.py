"""A graph's structure without its names, sizes or data."""

from __future__ import annotations

from typing import NamedTuple

import attrs

from tfconv.graph.op import Op


class Instruction(NamedTuple):
    op: Op
    inputs: tuple[int, ...]
    outputs: range


@attrs.frozen(cache_hash=True)
class Program:
    """Instructions over numbered slots. Graphs of the same structure give equal programs.

    The slots are the feeds, then the constants (together, the arguments), then each instruction's
    outputs in turn.
    """

    feeds: range
    constants: range
    instructions: tuple[Instruction, ...]
    # The slot of each fetch, or None for a node that is run only for its effect.
    results: tuple[int | None, ...]
    # The arguments whose values decide shapes, and so are part of a binding's key.
    size_arguments: frozenset[int]
