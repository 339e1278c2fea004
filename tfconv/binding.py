"""Binding a program to the sizes of its arguments: shapes, kernels and lifetimes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfconv.engines.protocol import Engine, Kernel
from tfconv.graph.errors import ShapeError
from tfconv.graph.memory import memory_limit, out_of_memory
from tfconv.graph.op import Effect, Op
from tfconv.graph.spec import Spec, is_known
from tfconv.lowering.program import Instruction, Program
from tfconv.ops.convolution import ConvolutionOp
from tfconv.ops.geometry import Convolution, Primitive


class Step(NamedTuple):
    op: Op
    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: range
    # The slots that nothing reads after this step.
    released: tuple[int, ...]
    convolution: Convolution | None


class Binding(NamedTuple):
    """A program at one set of sizes. Like the program, it holds no user data."""

    program: Program
    specs: list[Spec]
    steps: list[Step]
    # The most bytes of intermediates and results that are alive at once.
    peak_bytes: int


def bind(program: Program, arguments: Sequence[Spec], engine: Engine) -> Binding:
    specs = _infer(program, arguments)
    schedule, peak_bytes = _schedule(program, specs)
    steps = []
    for (op, inputs, outputs), reads, released in schedule:
        operands = [specs[slot] for slot in inputs]
        results = specs[outputs.start : outputs.stop]
        convolution = None
        if _is_folded(op, results):
            kernel = _literal_kernel(results, engine)
        elif isinstance(op, ConvolutionOp):
            has_filter = op.primitive is not Primitive.FILTER_GRADIENT
            constant_filter = has_filter and reads[1] in program.constants
            convolution = op.convolution(operands, results[0], constant_filter)
            kernel = engine.convolution(convolution)
        else:
            kernel = engine.operation(op, operands)
        steps.append(Step(op, kernel, reads, outputs, released, convolution))
    return Binding(program, specs, steps, peak_bytes)


def _infer(program: Program, arguments: Sequence[Spec]) -> list[Spec]:
    specs = list(arguments)
    for op, inputs, _ in program.instructions:
        results = op.infer([specs[slot] for slot in inputs])
        if not all(is_known(result.shape) for result in results):
            raise ShapeError(
                f"{op.kind}: its sizes depend on computed data; they must come from tc.shape, "
                "integer constants or integer feeds"
            )
        specs += results
    return specs


def _schedule(
    program: Program, specs: list[Spec]
) -> tuple[list[tuple[Instruction, tuple[int, ...], tuple[int, ...]]], int]:
    """The instructions that must run, each with the slots it reads and releases, and peak bytes.

    Walking backward, a slot comes alive at its last reader and dies at the step that writes it.
    """
    first_computed = program.constants.stop
    live = {slot for slot in program.results if slot is not None and slot >= first_computed}
    live_bytes = peak_bytes = sum(specs[slot].nbytes for slot in live)
    schedule = []
    for instruction in reversed(program.instructions):
        op, _, outputs = instruction
        if op.effect is Effect.PURE and live.isdisjoint(outputs):
            continue
        results = specs[outputs.start : outputs.stop]
        reads = _reads(instruction, results)
        released = tuple({slot for slot in (*reads, *outputs) if slot >= first_computed} - live)
        live.update(released)
        live_bytes += sum(specs[slot].nbytes for slot in released)
        if live_bytes > memory_limit():
            computing = ", ".join(map(str, results))
            raise out_of_memory(f"{op.kind}: computing {computing}", live_bytes)
        peak_bytes = max(peak_bytes, live_bytes)
        live.difference_update(outputs)
        live_bytes -= sum(result.nbytes for result in results)
        schedule.append((instruction, reads, released))
    return schedule[::-1], peak_bytes


def _reads(instruction: Instruction, results: list[Spec]) -> tuple[int, ...]:
    """The slots whose data the instruction's kernel takes."""
    op, inputs, _ = instruction
    if _is_folded(op, results):
        return ()
    if isinstance(op, ConvolutionOp):
        first, second = op.data_operands
        return inputs[first], inputs[second]
    return inputs


def _is_folded(op: Op, results: list[Spec]) -> bool:
    """Whether the shape rule has already worked out the results, as it does for `shape`."""
    return op.effect is Effect.PURE and all(is_known(result.values) for result in results)


def _literal_kernel(results: list[Spec], engine: Engine) -> Kernel:
    return Kernel(
        lambda: tuple(engine.import_array(np.array(spec.values, spec.dtype)) for spec in results),
        "folded",
    )
