"""One layer of an LSTM, in one or both directions, as a single op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from tfconv.graph.arrays import as_choice
from tfconv.graph.errors import DTypeError, ShapeError
from tfconv.graph.spec import Shape, Spec, compatible
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.ops.array import (
    SIZE_DTYPE,
    as_floating,
    as_tensor,
    as_type,
    of_one_dtype,
    shape,
    widened,
)
from tfconv.ops.broadcasting import broadcast_to
from tfconv.ops.builders import conv_backprop_filter
from tfconv.ops.elementwise import where
from tfconv.ops.matmul import matmul
from tfconv.ops.recurrence import PEEPING, LstmBackprop, Recurrence, Recurrent
from tfconv.ops.reduction import reduce_sum
from tfconv.ops.shaping import expand_dims, extents, reshape, stack
from tfconv.ops.sources import TensorLike
from tfconv.ops.tables import Range

DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_OPERANDS = (
    *("x", "weights", "bias", "recurrent_weights"),
    *("the initial h", "the initial c", "lengths", "peepholes"),
)


class LstmResult(NamedTuple):
    output: Tensor
    h: Tensor
    c: Tensor


@attrs.frozen
class Lstm(Recurrent):
    """Its operands are x, the weights and the bias that project it, and the rest of `Recurrence`'s.

    It has all of that op's results. Lowering drops those that only a gradient would read.
    """

    def recurrence(self, *, saves: bool) -> Recurrence:
        return Recurrence(self.reversed, self.batch_first, saves)

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        x, _, _, u, *_, peepholes = operands
        *outer, inputs = _checked_rank(x, "x", "[batch, time, features]", 3)
        hidden = _checked_rank(u, "recurrent_weights", "[hidden, directions, 4, hidden]", 4)[0]
        batch, directions = outer[0 if self.batch_first else 1], len(self.reversed)
        gates, state = (directions, 4, hidden), (directions, batch, hidden)
        peeps = peepholes.shape[1] if len(peepholes.shape) == 3 else 4
        expected = [x.shape, (inputs, *gates), gates, (hidden, *gates), state, state, (batch,)]
        expected.append((directions, peeps if peeps in PEEPING else 4, hidden))
        for name, operand, wanted in zip(_OPERANDS, operands, expected, strict=True):
            if not compatible(operand.shape, wanted):
                raise ShapeError(
                    f"lstm: {name} has shape {list(operand.shape)}, but must be {list(wanted)} for "
                    f"x {list(x.shape)} with batch_first={self.batch_first}, {directions} "
                    f"directions and {hidden} hidden units"
                )
        z, h = Spec(x.dtype, (*outer, *gates)), Spec(x.dtype, state)
        return self.recurrence(saves=True).infer([z, u, h])

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        x, weights, bias, *others = operands
        with np.errstate(all="ignore"):
            return self.recurrence(saves=True).evaluate(np.tensordot(x, weights, 1) + bias, *others)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        """Lowering merges the backprop ops that each operand's gradient builds."""
        x, weights, _, u, _, _, lengths, peepholes = node.inputs
        gates, earlier_h, earlier_c = node.outputs[3:]
        dy, dh, dc = upstream[:3]
        operands = [gates, u, dh, dc, lengths, peepholes, earlier_c, dy]
        dz, dh, dc = apply(LstmBackprop(self.reversed, self.batch_first), operands).outputs
        *outer, directions, _, hidden = extents(dz)
        positions, columns = outer[0] * outer[1], directions * 4 * hidden
        rows, inputs = reshape(dz, [positions, columns]), extents(x)[-1]
        match _OPERANDS[index]:
            case "x":
                return reshape(
                    matmul(rows, reshape(weights, [inputs, columns]), False, True), shape(x)
                )
            case "weights":
                real = reshape(self._without_padding(x, lengths), [positions, inputs])
                return reshape(matmul(real, rows, True), shape(weights))
            case "bias":
                return reduce_sum(dz, (0, 1))
            case "recurrent_weights":  # a product for each direction, as the groups of one tap
                h = reshape(earlier_h, [1, positions, directions * hidden])
                du = conv_backprop_filter(h, [1, hidden, columns], expand_dims(rows, 0))
                return reshape(du, shape(u))
            case "peepholes":
                return _for_peepholes(peepholes, dz, gates, earlier_c)
        return {"the initial h": dh, "the initial c": dc}[_OPERANDS[index]]

    def _without_padding(self, x: Tensor, lengths: Tensor) -> Tensor:
        """What lies past a length meets a zero gradient, but may be NaN."""
        times = Range().of(extents(x)[1 if self.batch_first else 0])
        real = times < lengths[:, None] if self.batch_first else times[:, None] < lengths
        return where(expand_dims(real, -1), x, 0)


def _for_peepholes(peepholes: Tensor, dz: Tensor, gates: Tensor, c: Tensor) -> Tensor:
    if not (peeping := PEEPING[peepholes.spec.shape[1] or 0]):
        return peepholes
    i, f, g = (gates[..., gate, :] for gate in range(3))
    seen = c, c, c, f * c + i * g
    return stack([reduce_sum(dz[..., n, :] * seen[n], (0, 1)) for n in peeping], 1)


def _checked_rank(operand: Spec, name: str, meaning: str, rank: int) -> Shape:
    if len(operand.shape) != rank:
        raise ShapeError(f"lstm: {name} has shape {list(operand.shape)}, but must be {meaning}")
    return operand.shape


def lstm(
    x: TensorLike,
    weights: TensorLike,
    recurrent_weights: TensorLike,
    bias: TensorLike | None = None,
    *,
    peepholes: TensorLike | None = None,
    initial_state: Sequence[TensorLike] | None = None,
    lengths: TensorLike | None = None,
    direction: str = "forward",
    batch_first: bool = True,
    name: str | None = None,
) -> LstmResult:
    """One layer. Its gates are input, forget, cell and output, in that order.

    Args:
        x: [batch, time, features], or [time, batch, features] unless `batch_first`.
        weights: [features, directions, 4, hidden].
        recurrent_weights: [hidden, directions, 4, hidden].
        bias: [directions, 4, hidden].
        peepholes: [directions, 4, hidden], or [directions, 3, hidden] without the cell gate's.
        initial_state: h and c, each [directions, batch, hidden]. By default, zeros.
        lengths: each sample's real steps. Its output after them is zero, whatever x holds there.
        direction: "forward", "reverse" or "bidirectional".

    Returns:
        The output, shaped like x with directions * hidden features, and the final h and c.
    """
    op = Lstm(DIRECTIONS[as_choice(direction, DIRECTIONS, "lstm: direction")], bool(batch_first))
    given: dict[str, Any] = {"x": x, "weights": weights, "recurrent_weights": recurrent_weights}
    given |= {"bias": bias, "peepholes": peepholes} | _state(initial_state)
    given = {key: value for key, value in given.items() if value is not None}
    narrow = dict(zip(given, of_one_dtype("lstm", given), strict=True))
    dtype = as_floating(narrow["x"], "lstm: x").dtype
    tensors = {key: widened(tensor) for key, tensor in narrow.items()}
    _checked_rank(tensors["x"].spec, "x", "[batch, time, features]", 3)
    u = tensors["recurrent_weights"]
    _checked_rank(u.spec, "recurrent_weights", "[hidden, directions, 4, hidden]", 4)

    outer = extents(tensors["x"])[:2]
    batch, steps = outer if batch_first else outer[::-1]
    hidden = extents(u)[0]
    for key, rows in (
        ("bias", 4),
        ("peepholes", 0),
        ("the initial h", batch),
        ("the initial c", batch),
    ):
        if key not in tensors:
            tensors[key] = broadcast_to(np.zeros((), u.dtype), [len(op.reversed), rows, hidden])
    if tensors["peepholes"].spec.shape[1:2] == (None,):
        raise ShapeError("lstm: the number of peepholes, on their axis 1, must be known")
    counts = (
        broadcast_to(steps, [batch]) if lengths is None else as_tensor(lengths, "lstm: lengths")
    )
    if counts.dtype.kind not in "iu" and counts.spec.shape != (0,):  # NumPy takes [] for floats
        raise DTypeError(f"lstm: lengths must be whole numbers, not {counts.dtype}")
    tensors["lengths"] = as_type(counts, SIZE_DTYPE)

    y, h, c, *_ = apply(op, [tensors[key] for key in _OPERANDS]).outputs
    output = as_type(reshape(y, [*outer, len(op.reversed) * hidden]), dtype, name)
    return LstmResult(output, as_type(h, dtype), as_type(c, dtype))


def _state(initial: Sequence[TensorLike] | None) -> dict[str, TensorLike]:
    if initial is None:
        return {}
    if not isinstance(initial, list | tuple) or len(initial) != 2:
        raise ShapeError("lstm: initial_state must be a pair, (h, c)")
    return {"the initial h": initial[0], "the initial c": initial[1]}
