"""A binding as text, and the memory that it takes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tfconv.graph.memory import format_bytes
from tfconv.lowering.bound import Chain, Convolve, FusedSum, Update, View
from tfconv.ops.expression import Expression
from tfconv.ops.fused import Fused
from tfconv.runtime.binding import Binding, Step
from tfconv.runtime.interpreter import Interpreter

_HEADINGS = ("step", "op", "operands", "result", "algorithm", "FLOPs", "bytes")
_FUNCTIONS_SHOWN = 8
_FUSED_KINDS = {Fused: "fused", FusedSum: "sum of", Update: "update in place"}


class MemoryUse(NamedTuple):
    """The bytes that a run needs beside its feeds, constants, variables and kernels' scratch."""

    # The arena, and the most that results and the intermediates outside it take at once.
    activations: int
    arena: int
    # Packed filters and whatever else is computed once from constants and variables.
    prepared_weights: int


def memory_use(interpreter: Interpreter) -> MemoryUse:
    binding, buffers = interpreter.binding, interpreter.weights().buffers
    distinct = {id(buffers[slot]): buffers[slot].nbytes for slot in binding.prepared}
    activations = binding.arena_bytes + binding.allocated_bytes
    return MemoryUse(activations, binding.arena_bytes, sum(distinct.values()))


def describe(binding: Binding, memory: MemoryUse) -> str:
    """A table of the steps. FLOPs are those of the plain sum; bytes are those read and written."""
    labels = _labels(binding)

    def listed(slots: Iterable[int]) -> str:
        return ", ".join(f"{labels[slot]}: {binding.specs[slot]}" for slot in slots)

    rows = [
        (
            str(number),
            title(step),
            listed(step.inputs),
            listed(step.outputs),
            step.kernel.algorithm,
            f"{flops(step):,}",
            f"{_bytes(binding, step):,}",
        )
        for number, step in enumerate(binding.steps, start=1)
    ]
    moved = sum(_bytes(binding, step) for step in binding.steps)
    return (
        f"{table([_HEADINGS, *rows])}\n"
        f"total: {sum(map(flops, binding.steps)):,} FLOPs, {moved:,} bytes read and written\n"
        f"memory: {format_bytes(memory.activations)} of activations "
        f"(arena: {format_bytes(memory.arena)}), "
        f"{format_bytes(memory.prepared_weights)} of prepared weights"
    )


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def title(step: Step) -> str:
    """The step's op, with all that is fused into it."""
    op = step.op
    if isinstance(op, Chain | Convolve):
        return "; ".join(map(_link_title, op.links))
    if isinstance(op, Fused | FusedSum):
        return f"{_FUSED_KINDS[type(op)]}: {_functions(op.expression)}"
    return op.kind


def flops(step: Step) -> int:
    links = step.op.links if isinstance(step.op, Chain | Convolve) else ()
    return sum(link.convolution.geometry.flops for link in links)


def _link_title(op: Convolve) -> str:
    epilogue = op.convolution.epilogue
    fused = f" + {_functions(epilogue)}" if epilogue else ""
    return f"{op.kind} ({op.convolution.primitive.value}){fused}"


def _functions(expression: Expression) -> str:
    names = [term.function for term in expression.terms]
    hidden = len(names) - _FUNCTIONS_SHOWN
    return ", ".join(names[:_FUNCTIONS_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def _labels(binding: Binding) -> dict[int, str]:
    program = binding.program
    computed = [slot for step in binding.steps for slot in step.outputs]
    kinds = {
        "feed": program.feeds,
        "const": program.constants,
        "var": program.variables,
        "step": program.step,
        "prepared": binding.prepared,
        "t": computed,
    }
    return {slot: f"{kind}{n}" for kind, slots in kinds.items() for n, slot in enumerate(slots)}


def _bytes(binding: Binding, step: Step) -> int:
    if isinstance(step.op, View):
        return 0
    return sum(binding.specs[slot].nbytes for slot in (*step.inputs, *step.outputs))
