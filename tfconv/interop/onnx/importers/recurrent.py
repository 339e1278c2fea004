"""LSTM."""

from __future__ import annotations

import tfconv as tc
from tfconv.graph.tensor import Tensor
from tfconv.interop.errors import UnsupportedError
from tfconv.interop.onnx.gates import GATE_ORDER, PEEPHOLE_ORDER, reordered
from tfconv.interop.onnx.importers.call import Call, Converter
from tfconv.ops.shaping import extents

_ACTIVATIONS = ["sigmoid", "tanh", "tanh"]


def _lstm(call: Call) -> list[Tensor]:
    named = [name.decode().lower() for name in call.get("activations", [])]
    if named not in (_ACTIVATIONS * n for n in range(3)) or call.get("input_forget"):
        raise UnsupportedError("it has other activations than the usual, or input_forget")
    if call.get("clip") is not None:
        raise UnsupportedError("it clips its gates")
    directions, _, hidden = extents(call[2])
    is_batch_first = bool(call.get("layout"))

    def by_gate(matrices: Tensor) -> Tensor:
        gates = tc.reshape(matrices, [directions, 4, hidden, extents(matrices)[-1]])
        return tc.transpose(reordered(gates, GATE_ORDER, 1), (3, 0, 1, 2))

    def relaid(state: Tensor) -> Tensor:
        return tc.transpose(state, (1, 0, 2)) if is_batch_first else state

    bias, lengths, h, c, peepholes = map(call.optional, range(3, 8))
    if bias is not None:
        both = tc.reshape(bias, [directions, 2, 4, hidden])
        bias = reordered(both[:, 0] + both[:, 1], GATE_ORDER, 1)
    if peepholes is not None:
        peepholes = reordered(tc.reshape(peepholes, [directions, 3, hidden]), PEEPHOLE_ORDER, 1)
    given = [state for state in (h, c) if state is not None]
    states = [relaid(tc.zeros_like(given[0]) if s is None else s) for s in (h, c) if given]
    y, *finals = tc.lstm(
        call[0], by_gate(call[1]), by_gate(call[2]), bias, peepholes=peepholes, lengths=lengths,
        initial_state=states or None, direction=call.get("direction"), batch_first=is_batch_first,
    )  # fmt: skip
    y = tc.reshape(y, [*extents(y)[:2], directions, hidden])
    return [y if is_batch_first else tc.transpose(y, (0, 2, 1, 3)), *map(relaid, finals)]


CONVERTERS: dict[str, Converter] = {"LSTM": _lstm}
