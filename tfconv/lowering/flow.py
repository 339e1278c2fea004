"""A program at known sizes, in the form that rewrites work on."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tfconv.graph.errors import ShapeError
from tfconv.graph.op import Effect, Op
from tfconv.graph.spec import Spec, is_known, known
from tfconv.lowering.bound import Chain, Convolve, Literal, Repacking, View
from tfconv.lowering.program import Instruction, Program
from tfconv.ops.convolution import ConvolutionOp

# Gives the slot that stands in for an instruction's only output, or None to keep the instruction.
Rule = Callable[["Flow", Instruction], int | None]

# A fixed value may be this large even if its operands are smaller.
_FEW_CELLS = 4096


class Flow:
    """Instructions in order, each slot written once. Rewrites add slots and renumber none."""

    def __init__(self, program: Program, arguments: Sequence[Spec], cache_bytes: float) -> None:
        self.cache_bytes = cache_bytes
        self.specs = list(arguments)
        self.instructions: list[Instruction] = []
        self.producers: dict[int, Instruction] = {}
        # The next value of each assigned variable, and then the fetches.
        self.outputs = [*(value for _, value in program.updates), *program.results]
        # The slots that are worth computing once, as they are alike in every run.
        assigned = {variable for variable, _ in program.updates}
        self.fixed = {*program.constants, *program.variables} - assigned
        self._emitted: dict[tuple[Op, tuple[int, ...]], int] = {}
        for instruction in program.instructions:
            self.specs += self._infer(instruction)
            self.append(self._resolved(instruction))
        self.prune()

    def shape(self, slot: int) -> tuple[int, ...]:
        return known(self.specs[slot].shape)

    def cells(self, slot: int) -> int:
        return math.prod(self.shape(slot))

    def op(self, slot: int) -> Op | None:
        """What computes the slot, unless it is an argument."""
        producer = self.producers.get(slot)
        return producer.op if producer else None

    def source(self, slot: int) -> int:
        """The first operand of what computes the slot."""
        return self.producers[slot].inputs[0]

    def emit(self, op: Op, *inputs: int) -> int:
        """Appends a pure op, unless this pass has emitted it before, and gives its first slot."""
        first = self._emitted.setdefault((op, inputs), len(self.specs))
        return self.emit_anew(op, *inputs) if first == len(self.specs) else first

    def emit_anew(self, op: Op, *inputs: int) -> int:
        first = len(self.specs)
        self.specs += op.infer([self.specs[slot] for slot in inputs])
        self.append(Instruction(op, inputs, range(first, len(self.specs))))
        return first

    def view(self, slot: int, shape: Iterable[int]) -> int:
        shape = tuple(shape)
        if self.shape(slot) != shape and type(self.op(slot)) is View:
            slot = self.source(slot)
        return slot if self.shape(slot) == shape else self.emit(View(shape), slot)

    def sizes(self, values: ArrayLike) -> int:
        return self.emit(Literal(Spec.of(np.array(values, np.int64))))

    def readers(self) -> collections.Counter[int]:
        """How often each slot is read or fetched."""
        counts = collections.Counter(slot for each in self.instructions for slot in each.inputs)
        counts.update(slot for slot in self.outputs if slot is not None)
        return counts

    def has(self, *kinds: type[Op]) -> bool:
        return any(type(each.op) in kinds for each in self.instructions)

    def append(self, instruction: Instruction) -> None:
        self.instructions.append(instruction)
        for slot in instruction.outputs:
            self.producers[slot] = instruction
        if self._is_fixed(instruction):
            self.fixed.update(instruction.outputs)
        else:
            self.fixed.difference_update(instruction.outputs)

    def apply(self, rule: Rule, *kinds: type[Op]) -> None:
        """One pass of a rule over the ops of the given kinds, or else over all."""

        def visit(instruction: Instruction) -> Mapping[int, int] | None:
            slot = rule(self, instruction) if not kinds or type(instruction.op) in kinds else None
            return None if slot is None else {instruction.outputs.start: slot}

        if not kinds or self.has(*kinds):
            self.rebuild(visit)

    def rebuild(self, visit: Callable[[Instruction], Mapping[int, int] | None]) -> None:
        """Keeps each instruction, unless `visit` maps its outputs to slots that replace them."""
        old, self.instructions, self._emitted = self.instructions, [], {}
        renamed: dict[int, int] = {}
        for instruction in old:
            op, inputs, outputs = instruction
            if not renamed.keys().isdisjoint(inputs):
                inputs = tuple(renamed.get(slot, slot) for slot in inputs)
            current = Instruction(op, inputs, outputs)
            slots = visit(current)
            if slots is None:
                self.append(current)
            else:
                renamed.update(slots)
        self.outputs = [slot if slot is None else renamed.get(slot, slot) for slot in self.outputs]
        self.prune()

    def prune(self) -> None:
        live = set(self.outputs)
        kept = []
        for instruction in reversed(self.instructions):
            if instruction.op.effect is Effect.STATEFUL or not live.isdisjoint(instruction.outputs):
                live.update(instruction.inputs)
                kept.append(instruction)
        self.instructions = kept[::-1]

    def prepared(self) -> set[int]:
        """The fixed slots that other work reads, as against those that only lead to a fetch.

        Keeping the latter would spare one evaluation, and cost its memory and a copy in each run.
        """
        wanted: set[int] = set()
        for _, inputs, outputs in reversed(self.instructions):
            if self.fixed.isdisjoint(outputs):
                wanted.update(inputs)
            elif not wanted.isdisjoint(outputs):
                wanted.update(inputs, outputs)
        return wanted & self.fixed

    def _infer(self, instruction: Instruction) -> tuple[Spec, ...]:
        op, inputs, _ = instruction
        results = op.infer([self.specs[slot] for slot in inputs])
        if not all(is_known(result.shape) for result in results):
            raise ShapeError(
                f"{op.kind}: its sizes depend on computed data; they must come from tc.shape, "
                "integer constants or integer feeds"
            )
        return results

    def _resolved(self, instruction: Instruction) -> Instruction:
        """The instruction without the operands that only its shape rule needed."""
        op, inputs, outputs = instruction
        if len(outputs) != 1 or op.effect is not Effect.PURE:
            return instruction
        result = self.specs[outputs.start]
        if is_known(result.values):
            return Instruction(Literal(result), (), outputs)
        # One with another boundary has a stand-in, and is about to be pruned.
        if isinstance(op, ConvolutionOp) and op.boundary == "constant":
            convolution = op.convolution([self.specs[slot] for slot in inputs], result)
            operands = tuple(inputs[index] for index in op.data_operands)
            return Instruction(Convolve(convolution, op.kind), operands, outputs)
        return instruction

    def _is_fixed(self, instruction: Instruction) -> bool:
        op, inputs, outputs = instruction
        return (
            self.fixed.issuperset(inputs)
            and op.effect is Effect.PURE
            and not isinstance(op, Chain | Convolve)
            and (
                isinstance(op, Repacking | View)
                or sum(map(self.cells, outputs)) <= max(sum(map(self.cells, inputs)), _FEW_CELLS)
            )
        )
