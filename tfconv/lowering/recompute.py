"""Computing a cheap function of a stored array again for each reader, instead of storing it too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tfconv.lowering.flow import Flow
from tfconv.lowering.fusion import is_fusible
from tfconv.lowering.program import Instruction
from tfconv.ops.elementwise import Elementwise

_CHEAP = frozenset(("add", "subtract", "multiply", "negative"))
_MOST_OPERATIONS = 6


class _Recipe(NamedTuple):
    source: int  # its only full-size ingredient
    operations: int


def recompute_cheap_values(flow: Flow) -> None:
    """Each copy then fuses with its reader. A normalisation's x - mean is the case in point."""
    recipes, readers = _recipes(flow), flow.readers()
    if all(readers[slot] == 1 for slot in recipes):
        return
    instructions: dict[int, Instruction] = {}

    def copied(instruction: Instruction) -> Instruction:
        return instruction._replace(inputs=tuple(map(fresh, instruction.inputs)))

    def fresh(slot: int) -> int:
        if slot not in instructions:
            return slot
        op, inputs, _ = copied(instructions[slot])
        return flow.emit_anew(op, *inputs)

    def visit(instruction: Instruction) -> Mapping[int, int] | None:
        if not instruction.outputs or instruction.outputs.start not in recipes:
            flow.append(copied(instruction))
        else:
            instructions[instruction.outputs.start] = instruction
        return {}

    flow.rebuild(visit)


def _recipes(flow: Flow) -> dict[int, _Recipe]:
    stored = {slot for slot in flow.outputs if slot is not None}
    fused = set()
    for instruction in flow.instructions:
        if is_fusible(flow, instruction):
            fused.add(instruction.outputs.start)
            # What is broadcast is computed outside its reader's loop.
            shape = flow.shape(instruction.outputs.start)
            stored.update(slot for slot in instruction.inputs if flow.shape(slot) != shape)
        else:
            stored.update(instruction.inputs)
    fused -= stored | flow.fixed
    recipes: dict[int, _Recipe] = {}
    for op, inputs, outputs in flow.instructions:
        if type(op) is not Elementwise or op.function not in _CHEAP or outputs.start not in fused:
            continue
        full = [slot for slot in inputs if flow.shape(slot) == flow.shape(outputs.start)]
        parts = [recipes.get(slot, _Recipe(slot, 0)) for slot in full]
        sources = {p.source for p in parts}
        operations = 1 + sum(p.operations for p in parts)
        if len(sources) == 1 and fused.isdisjoint(sources) and operations <= _MOST_OPERATIONS:
            recipes[outputs.start] = _Recipe(sources.pop(), operations)
    return recipes
