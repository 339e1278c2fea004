"""LSTM, always time first: ONNX Runtime has no other layout."""

from __future__ import annotations

import tfconv as tc
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.interop.errors import UnsupportedError
from tfconv.interop.onnx.exporters.emitting import OnnxOp, Rule
from tfconv.interop.onnx.gates import GATE_ORDER, PEEPHOLE_ORDER, reordered
from tfconv.ops.lstm import DIRECTIONS, Lstm


def _lstm(op: Lstm, node: Node) -> list[Tensor]:
    x, weights, bias, recurrent, h, c, lengths, peepholes = node.inputs
    directions, peeps, hidden = len(op.reversed), peepholes.spec.shape[1], recurrent.spec.shape[0]
    if hidden is None:
        raise UnsupportedError("an LSTM's number of hidden units must be known")
    if peeps == 4:
        raise UnsupportedError("ONNX's LSTM has no peephole on the cell gate; use three peepholes")

    def stacked(matrices: Tensor) -> Tensor:
        gates = reordered(tc.transpose(matrices, (1, 2, 3, 0)), GATE_ORDER, 1, back=True)
        return tc.reshape(gates, [directions, 4 * hidden, -1])

    bias = tc.reshape(reordered(bias, GATE_ORDER, 1, back=True), [directions, -1])
    inputs = [
        tc.transpose(x, (1, 0, 2)) if op.batch_first else x,
        *(stacked(weights), stacked(recurrent), tc.pad(bias, [(0, 0), (0, 4 * hidden)])),
        *(tc.cast(lengths, "int32"), h, c),
    ]
    if peeps:
        ordered = reordered(peepholes, PEEPHOLE_ORDER, 1, back=True)
        inputs.append(tc.reshape(ordered, [directions, -1]))
    direction = next(name for name, flags in DIRECTIONS.items() if flags == op.reversed)
    results = Spec(x.dtype, (None,) * 4), *node.specs[1:3]
    emitted = OnnxOp("LSTM", {"direction": direction, "hidden_size": hidden}, results)
    y, *finals = apply(emitted, inputs).outputs
    # Runtimes disagree on the final state of a sample with no steps.
    is_empty = tc.expand_dims(tc.equal(lengths, 0), -1)
    return [
        tc.transpose(y, (2, 0, 1, 3) if op.batch_first else (0, 2, 1, 3)),
        *(tc.where(is_empty, first, last) for first, last in zip((h, c), finals, strict=True)),
    ]


RULES: dict[type[Op], Rule] = {Lstm: _lstm}
