"""An LSTM as one product that projects all its steps, and then the time loop."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tfconv.lowering.flow import Flow
from tfconv.lowering.program import Instruction
from tfconv.ops.elementwise import Elementwise
from tfconv.ops.lstm import Lstm
from tfconv.ops.matmul import MatMul

_ALWAYS_GIVEN = 3  # results


def project_first(flow: Flow) -> None:
    if not flow.has(Lstm):
        return
    readers = flow.readers()

    def visit(instruction: Instruction) -> Mapping[int, int] | None:
        op, inputs, outputs = instruction
        if type(op) is not Lstm:
            return None
        x, weights, bias, *others = inputs
        (*outer, features), gates = flow.shape(x), flow.shape(bias)
        columns = math.prod(gates)
        z = flow.emit(MatMul(), x, flow.view(weights, (features, columns)))
        z = flow.emit(Elementwise("add"), z, flow.view(bias, (columns,)))
        saves = any(readers[slot] for slot in outputs[_ALWAYS_GIVEN:])
        first = flow.emit(op.recurrence(saves=saves), flow.view(z, (*outer, *gates)), *others)
        return {slot: first + n for n, slot in enumerate(outputs) if saves or n < _ALWAYS_GIVEN}

    flow.rebuild(visit)
