"""When each computed value is written and last read, and whose memory a view shares."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Sequence

from tfconv.graph.spec import Spec
from tfconv.lowering.arena import Block
from tfconv.lowering.bound import View
from tfconv.lowering.program import Instruction


def view_owners(instructions: Iterable[Instruction]) -> dict[int, int]:
    """For each view, the slot whose memory it shares."""
    owners: dict[int, int] = {}
    for op, inputs, outputs in instructions:
        if isinstance(op, View):
            owners[outputs.start] = owners.get(inputs[0], inputs[0])
    return owners


class Lifetimes:
    def __init__(
        self, instructions: Sequence[Instruction], kept: Iterable[int | None], specs: Sequence[Spec]
    ) -> None:
        self._count = len(instructions)
        self._owners = view_owners(instructions)
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for index, (_, inputs, outputs) in enumerate(instructions):
            for slot in outputs:
                first[slot] = index
            for slot in (*inputs, *outputs):
                last[slot] = last[self.owner(slot)] = index
        for output in kept:
            if output is not None:
                last[output] = last[self.owner(output)] = self._count
        # For each instruction, the computed slots that nothing reads after it.
        self.released: list[list[int]] = [[] for _ in instructions]
        # The computed slots that have memory of their own, in order.
        self.blocks: dict[int, Block] = {}
        for slot, index in first.items():
            if last[slot] < self._count:
                self.released[last[slot]].append(slot)
            if slot not in self._owners:
                self.blocks[slot] = Block(specs[slot].nbytes, index, last[slot])

    def owner(self, slot: int) -> int:
        """The slot whose memory this one uses."""
        return self._owners.get(slot, slot)

    def is_temporary(self, slot: int) -> bool:
        return slot in self.blocks and self.blocks[slot].last < self._count

    def bytes_alive(self, ignored: Container[int] = ()) -> list[int]:
        """During each instruction."""
        changes = [0] * (self._count + 2)
        for slot, (size, first, last) in self.blocks.items():
            if slot not in ignored:
                changes[first] += size
                changes[last + 1] -= size
        return list(itertools.accumulate(changes[: self._count]))
