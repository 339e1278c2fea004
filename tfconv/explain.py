"""A binding as text."""

from __future__ import annotations

from collections.abc import Iterable

from tfconv.binding import Binding, Step
from tfconv.graph.memory import format_bytes

_HEADINGS = ("step", "op", "operands", "result", "algorithm", "FLOPs", "bytes")


def describe(binding: Binding) -> str:
    """A table of the steps. FLOPs are those of the plain sum; bytes are those read and written."""
    rows = [_HEADINGS, *(_row(binding, n, step) for n, step in enumerate(binding.steps, start=1))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    flops = sum(map(_flops, binding.steps))
    moved = sum(_bytes(binding, step) for step in binding.steps)
    lines.append(
        f"total: {flops:,} FLOPs, {moved:,} bytes read and written, "
        f"at most {format_bytes(binding.peak_bytes)} of results alive at once"
    )
    return "\n".join(lines)


def _row(binding: Binding, number: int, step: Step) -> tuple[str, ...]:
    primitive = f" ({step.convolution.primitive.value})" if step.convolution else ""
    return (
        str(number),
        step.op.kind + primitive,
        _slots(binding, step.inputs),
        _slots(binding, step.outputs),
        step.kernel.algorithm,
        f"{_flops(step):,}",
        f"{_bytes(binding, step):,}",
    )


def _slots(binding: Binding, slots: Iterable[int]) -> str:
    program = binding.program

    def label(slot: int) -> str:
        if slot in program.feeds:
            return f"feed{slot}"
        if slot in program.constants:
            return f"const{slot - program.constants.start}"
        return f"t{slot - program.constants.stop}"

    return ", ".join(f"{label(slot)}: {binding.specs[slot]}" for slot in slots)


def _flops(step: Step) -> int:
    return step.convolution.geometry.flops if step.convolution else 0


def _bytes(binding: Binding, step: Step) -> int:
    return sum(binding.specs[slot].nbytes for slot in (*step.inputs, *step.outputs))
