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

    The slots are the feeds, the constants, the variables and the step number (together, the
    arguments), and then each instruction's outputs in turn.
    """

    feeds: range
    constants: range
    variables: range
    # The number of the run, which is each random op's last operand. Empty if there is no such op.
    step: range
    instructions: tuple[Instruction, ...]
    # The slot of each fetch, or None for a node that is run only for its effect.
    results: tuple[int | None, ...]
    # Each assigned variable's slot, and the slot of its next value.
    updates: tuple[tuple[int, int], ...]
    # The arguments whose values decide shapes, and so are part of a binding's key.
    size_arguments: frozenset[int]
