"""The time loop of an LSTM and its adjoint, on inputs that have already been projected.

With z the projected input of a step, and gates in the order i, f, g, o:

    i, f = sigmoid(z + h @ u + p * c)      g = tanh(z + h @ u + p * c)
    c' = f * c + i * g                     o = sigmoid(z + h @ u + p * c')      h' = o * tanh(c')

A sequence has the axes of time and batch, in either order, and then [direction, (gate,) hidden].
A state is [direction, batch, hidden]. A reversed direction starts at each sample's last real step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from tfconv.graph.errors import ArgumentError
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec, known
from tfconv.ops.functions import FUNCTIONS

GATES = ("input", "forget", "cell", "output")
# By the number of peepholes, the gates that have one.
PEEPING = {0: (), 3: (0, 1, 3), 4: (0, 1, 2, 3)}

_sigmoid = FUNCTIONS["sigmoid"]


def checked_lengths(lengths: np.ndarray, steps: int) -> np.ndarray:
    if (outside := lengths[(lengths < 0) | (lengths > steps)]).size:
        raise ArgumentError(f"lstm: lengths hold {outside[0]}, but x has {steps} steps")
    return lengths


@attrs.frozen
class Recurrent(Op):
    """How sequences are laid out and walked."""

    reversed: tuple[bool, ...]  # for each direction
    batch_first: bool

    def time_first(self, sequence: np.ndarray) -> np.ndarray:
        return sequence.swapaxes(0, 1) if self.batch_first else sequence

    def _visits(
        self, sequence: np.ndarray, lengths: np.ndarray
    ) -> Iterator[tuple[tuple[int, np.ndarray], tuple[np.ndarray, np.ndarray, int]]]:
        """For each direction and step, the index of its samples in a state and in a sequence."""
        checked_lengths(lengths, len(sequence))
        for direction, is_reversed in enumerate(self.reversed):
            for step in range(lengths.max(initial=0)):
                (rows,) = np.nonzero(step < lengths)
                times = lengths[rows] - 1 - step if is_reversed else np.full_like(rows, step)
                yield (direction, rows), (times, rows, direction)


@attrs.frozen
class Recurrence(Recurrent):
    """(z, u, h, c, lengths, p) -> (outputs, final h, final c), with zeros past each length.

    With `saves` it also gives each step's gates, and its h and c from before it.
    """

    saves: bool

    differentiable = False  # `Lstm` is differentiated as a whole

    @property
    def kind(self) -> str:
        return "lstm_recurrence"

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        z, h = operands[0], operands[2]
        *outer, directions, _, hidden = z.shape
        sequence, state = Spec(z.dtype, (*outer, directions, hidden)), Spec(h.dtype, h.shape)
        saved = Spec(z.dtype, z.shape), sequence, sequence
        return (sequence, state, state, *(saved if self.saves else ()))

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        z, u, h, c, lengths, peepholes = operands
        results = [
            np.zeros(known(spec.shape), z.dtype) for spec in self.infer([*map(Spec.of, operands)])
        ]
        results[1:3] = h, c = h.copy(), c.copy()
        z, y, *saved = map(self.time_first, (z, results[0], *results[3:]))
        p = _for_every_gate(peepholes)
        with np.errstate(all="ignore"):
            for state, cell in self._visits(z, lengths):
                before, direction = (h[state], c[state]), state[0]
                sums = (z[cell] + np.tensordot(h[state], u[:, direction], 1)).swapaxes(0, 1)
                i, f, g = (_peeping(sums[n], p[direction][n], c[state]) for n in range(3))
                i, f, g = _sigmoid(i), _sigmoid(f), np.tanh(g)
                c[state] = f * c[state] + i * g
                o = _sigmoid(_peeping(sums[3], p[direction][3], c[state]))
                h[state] = y[cell] = o * np.tanh(c[state])
                for array, value in zip(saved, (np.stack([i, f, g, o], 1), *before), strict=False):
                    array[cell] = value
        return tuple(results)


@attrs.frozen
class LstmBackprop(Recurrent):
    """(gates, u, final dh, final dc, lengths, p, each step's earlier c, dy) -> (dz, dh, dc)."""

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        gates, _, dh, dc = operands[:4]
        return tuple(Spec(each.dtype, each.shape) for each in (gates, dh, dc))

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        gates, u, dh, dc, lengths, peepholes, cells, dy = operands
        results = _, dh, dc = np.zeros_like(gates), dh.copy(), dc.copy()
        gates, cells, dy, dz = map(self.time_first, (gates, cells, dy, results[0]))
        p = _for_every_gate(peepholes)
        with np.errstate(all="ignore"):
            for state, cell in reversed(list(self._visits(gates, lengths))):
                i, f, g, o = gates[cell].swapaxes(0, 1)
                c = cells[cell]
                peeps = p[state[0]]
                squashed, total = np.tanh(f * c + i * g), dh[state] + dy[cell]
                do = total * squashed * (o * (1 - o))
                after = _peeping(dc[state] + total * o * (1 - squashed * squashed), peeps[3], do)
                others = (
                    after * g * (i * (1 - i)),
                    after * c * (f * (1 - f)),
                    after * i * (1 - g * g),
                )
                dc[state] = after * f
                for peep, gradient in zip(peeps, others, strict=False):
                    dc[state] = _peeping(dc[state], peep, gradient)
                dz[cell] = np.stack([*others, do], 1)
                dh[state] = np.tensordot(dz[cell], u[:, state[0]], ((1, 2), (1, 2)))
        return results


def _for_every_gate(peepholes: np.ndarray) -> list[list[np.ndarray | None]]:
    by_gate = (dict(zip(PEEPING[len(each)], each, strict=True)) for each in peepholes)
    return [[found.get(gate) for gate in range(len(GATES))] for found in by_gate]


def _peeping(total: np.ndarray, peephole: np.ndarray | None, value: np.ndarray) -> np.ndarray:
    return total if peephole is None else total + peephole * value
