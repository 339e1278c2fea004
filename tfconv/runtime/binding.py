"""Binding a program to the sizes of its arguments: rewrites, kernels and the memory plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from tfconv.engines.protocol import Buffer, Engine, Kernel, Preparation
from tfconv.graph.dtypes import is_floating
from tfconv.graph.memory import memory_limit, out_of_memory
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec
from tfconv.lowering import arena
from tfconv.lowering.bound import Convolve, Reinterpret, View
from tfconv.lowering.flow import Flow
from tfconv.lowering.lifetimes import Lifetimes
from tfconv.lowering.program import Instruction, Program
from tfconv.lowering.rewrites import rewrite
from tfconv.lowering.schedule import update_in_place
from tfconv.ops.geometry import Primitive


@attrs.frozen
class Prepare(Op):
    """Puts a fixed operand into the form that a kernel takes it in."""

    preparation: Preparation

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (operands[0],)

    def evaluate(self, *operands: Buffer) -> tuple[Buffer, ...]:
        return (self.preparation(operands[0]),)


class Step(NamedTuple):
    op: Op
    inputs: tuple[int, ...]
    outputs: range
    # Its `preparations` are those that are left for each run.
    kernel: Kernel


class Output(NamedTuple):
    slot: int
    # Whether its memory is that of an argument, a prepared value or an earlier output.
    shared: bool


class Binding(NamedTuple):
    """A program at one set of sizes. Like the program, it holds no user data."""

    program: Program
    specs: list[Spec]
    # What is computed once from constants and variables, and which of its slots each run needs.
    prelude: list[Step]
    prepared: list[int]
    steps: list[Step]
    # For each step, the slots that nothing reads after it.
    released: list[list[int]]
    # The next value of each assigned variable, and then the fetches.
    outputs: list[Output | None]
    # Where in the arena each intermediate lies, if its kernel can write into one.
    offsets: dict[int, int]
    arena_bytes: int
    # The most bytes of results and other intermediates that are alive at once.
    allocated_bytes: int
    # For each result of the last steps, which are `Update`s, the number of the update that it is.
    in_place: dict[int, int]


def bind(program: Program, arguments: Sequence[Spec], engine: Engine) -> Binding:
    flow = Flow(program, arguments, engine.cache_bytes)
    dtypes = {op.convolution.dtype for op, _, _ in flow.instructions if type(op) is Convolve}
    if not all(map(is_floating, dtypes)):
        flow.apply(engine.legalise, Convolve)
    rewrite(flow)
    in_place = update_in_place(flow, program) if program.updates and engine.updates_in_place else {}
    fixed = flow.prepared()
    each_run = [each for each in flow.instructions if fixed.isdisjoint(each.outputs)]
    lifetimes = Lifetimes(each_run, flow.outputs, flow.specs)
    if engine.is_host:  # a device refuses what it cannot hold by itself
        _check_memory(each_run, lifetimes, flow.specs)
    prelude, steps = _steps(flow, fixed, engine)

    in_arena = [
        slot
        for step in steps
        if step.kernel.write and all(map(lifetimes.is_temporary, step.outputs))
        for slot in step.outputs
    ]
    placed, arena_bytes = arena.pack([lifetimes.blocks[slot] for slot in in_arena])
    offsets = dict(zip(in_arena, placed, strict=True))
    read = {slot for step in steps for slot in step.inputs}.union(flow.outputs)
    return Binding(
        program,
        flow.specs,
        prelude,
        [slot for step in prelude for slot in step.outputs if slot in read],
        steps,
        lifetimes.released,
        _outputs(flow.outputs, lifetimes),
        offsets,
        arena_bytes,
        max(lifetimes.bytes_alive(ignored={*offsets, *in_place}), default=0),
        in_place,
    )


def _check_memory(
    instructions: list[Instruction], lifetimes: Lifetimes, specs: Sequence[Spec]
) -> None:
    for (op, _, outputs), count in zip(instructions, lifetimes.bytes_alive(), strict=True):
        if count > memory_limit():
            computing = ", ".join(str(specs[slot]) for slot in outputs)
            raise out_of_memory(f"{op.kind}: computing {computing}", count)


def _steps(flow: Flow, fixed: set[int], engine: Engine) -> tuple[list[Step], list[Step]]:
    """The steps that run once, and those of each run."""
    prelude: list[Step] = []
    steps: list[Step] = []
    kernels: dict[tuple[Op, tuple[Spec, ...]], Kernel] = {}
    prepared: dict[tuple[int, Preparation], int] = {}
    filters = {each.inputs[1] for each in flow.instructions if type(each.op) is Convolve}
    filter_bytes = sum(flow.specs[slot].nbytes for slot in filters & fixed)
    for instruction in flow.instructions:
        op, inputs, outputs = instruction
        if type(op) is Convolve and op.convolution.primitive is not Primitive.FILTER_GRADIENT:
            op = op.changed(constant_filter=inputs[1] in fixed, all_filter_bytes=filter_bytes)
        key = (op, tuple(flow.specs[slot] for slot in inputs))
        kernel = kernels.get(key) or kernels.setdefault(key, _kernel(*key, engine))
        if kernel.preparations:
            operands, remaining = list(inputs), {}
            for position, preparation in kernel.preparations.items():
                if (slot := inputs[position]) not in fixed:
                    remaining[position] = preparation
                    continue
                if (slot, preparation) not in prepared:
                    prelude.append(_preparing(flow.specs, slot, preparation))
                    prepared[slot, preparation] = prelude[-1].outputs.start
                operands[position] = prepared[slot, preparation]
            inputs, kernel = tuple(operands), attrs.evolve(kernel, preparations=remaining)
        (steps if fixed.isdisjoint(outputs) else prelude).append(Step(op, inputs, outputs, kernel))
    return prelude, steps


def _kernel(op: Op, operands: Sequence[Spec], engine: Engine) -> Kernel:
    if type(op) is Convolve:
        return engine.convolution(op.convolution)
    if type(op) is View:
        reshape, shape = engine.reshape, op.shape
        return Kernel(lambda buffer: (reshape(buffer, shape),), "shared memory")
    if type(op) is Reinterpret:
        place, (spec,) = engine.place, op.infer(operands)
        return Kernel(lambda buffer: (place(buffer, 0, spec),), "shared memory")
    return engine.operation(op, operands)


def _preparing(specs: list[Spec], slot: int, preparation: Preparation) -> Step:
    """The step that prepares a slot into a new one."""
    op = Prepare(preparation)
    specs.append(specs[slot])
    return Step(op, (slot,), range(len(specs) - 1, len(specs)), Kernel(op.evaluate, "packing"))


def _outputs(slots: Sequence[int | None], lifetimes: Lifetimes) -> list[Output | None]:
    unclaimed = set(lifetimes.blocks)
    outputs: list[Output | None] = []
    for slot in slots:
        if slot is None:
            outputs.append(None)
        else:
            outputs.append(Output(slot, shared=lifetimes.owner(slot) not in unclaimed))
            unclaimed.discard(lifetimes.owner(slot))
    return outputs
