"""Running a step sooner where that frees memory, and later where it overwrites a variable."""

from __future__ import annotations

import collections

from tfconv.graph.op import Effect
from tfconv.lowering.bound import Update, View
from tfconv.lowering.flow import Flow
from tfconv.lowering.lifetimes import view_owners
from tfconv.lowering.program import Instruction, Program
from tfconv.ops.fused import Fused

# A smaller variable takes longer to claim for writing than to replace.
_FEWEST_BYTES_IN_PLACE = 32 << 10


def free_early(flow: Flow) -> None:
    """A step that gives back what it takes, or takes little, runs as soon as it can.

    So a layer's gradients for its weights come while their operands are still in the cache, and
    the backward pass does not keep every layer's until its end.
    """
    instructions, owners = flow.instructions, view_owners(flow.instructions)
    kept = {owners.get(slot, slot) for slot in flow.outputs if slot is not None}
    computed = {slot for each in instructions for slot in each.outputs} - flow.fixed
    reads = [{owners.get(n, n) for n in each.inputs} & computed for each in instructions]
    missing = [computed.intersection(each.inputs) for each in instructions]
    readers: dict[int, set[int]] = collections.defaultdict(set)
    waiting: dict[int, list[int]] = collections.defaultdict(list)
    for index in range(len(instructions)):
        for slot in reads[index]:
            readers[slot].add(index)
        for slot in missing[index]:
            waiting[slot].append(index)

    def pays(index: int) -> bool:
        op = instructions[index].op
        if missing[index] or op.effect is not Effect.PURE:
            return False
        gain = sum(
            flow.specs[slot].nbytes * (1 if len(readers[slot]) == 1 and slot not in kept else 1 / 8)
            for slot in reads[index]
        )
        cost = 0 if isinstance(op, View) else _bytes(flow, instructions[index])
        return cost <= gain

    is_fixed = [not flow.fixed.isdisjoint(each.outputs) for each in instructions]
    order = dict.fromkeys(index for index, fixed in enumerate(is_fixed) if fixed)
    for due in range(len(instructions)):
        stack = [due]
        while stack:
            if (index := stack.pop()) in order or not (index == due or pays(index)):
                continue
            order[index] = None
            for slot in reads[index]:
                readers[slot].discard(index)
                if len(readers[slot]) == 1:
                    stack += readers[slot]
            for slot in instructions[index].outputs:
                for reader in waiting[slot]:
                    missing[reader].discard(slot)
                # The smallest results go first: the others lead on, away from this slot.
                ready = (reader for reader in waiting[slot] if not missing[reader])
                stack += sorted(ready, key=lambda n: -_bytes(flow, instructions[n]))
    flow.instructions = [instructions[index] for index in order]


def update_in_place(flow: Flow, program: Program) -> dict[int, int]:
    """Moves the steps that compute nothing but variables' next values to the end, as `Update`s.

    Returns, for each of their results, the number of its variable among the program's updates.
    """
    owners, readers = view_owners(flow.instructions), flow.readers()
    large = {
        variable: number
        for number, (variable, _) in enumerate(program.updates)
        if flow.specs[variable].nbytes >= _FEWEST_BYTES_IN_PLACE
    }
    variables = {flow.outputs[number]: variable for variable, number in large.items()}
    earlier, last = [], []
    numbers: dict[int, int] = {}
    for instruction in flow.instructions:
        op, inputs, outputs = instruction
        own = {variables.get(slot) for slot in outputs}
        if (
            type(op) is Fused
            and all(slot in variables and readers[slot] == 1 for slot in outputs)
            and flow.fixed.isdisjoint(outputs)
            # Another update might overwrite what this one reads.
            and all(slot in own or owners.get(slot, slot) not in large for slot in inputs)
        ):
            last.append(instruction._replace(op=Update(op.expression)))
            numbers.update((slot, large[variables[slot]]) for slot in outputs)
        else:
            earlier.append(instruction)
    flow.instructions = earlier + last
    return numbers


def _bytes(flow: Flow, instruction: Instruction) -> int:
    return sum(flow.specs[slot].nbytes for slot in instruction.outputs)
