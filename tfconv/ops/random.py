"""Counter-based random numbers, and dropout."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

import attrs
import numpy as np

from tfconv.graph.arrays import as_fraction, as_integer
from tfconv.graph.op import Effect, Op
from tfconv.graph.spec import Spec
from tfconv.graph.tensor import Tensor, apply
from tfconv.ops.array import as_floating, shape
from tfconv.ops.elementwise import where
from tfconv.ops.folding import sizes_of
from tfconv.ops.shaping import identity
from tfconv.ops.sources import TensorLike, constant
from tfconv.ops.training import in_training

# The constants of SplitMix64: its increment, and the (shift, multiplier) rounds of its mixer.
INCREMENT = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
# A float32 holds this many random bits exactly.
UNIFORM_BITS = 24


def splitmix64(seed: int, counters: np.ndarray) -> np.ndarray:
    """The outputs with these uint64 numbers, from 0, of the generator that starts at `seed`."""
    state: np.ndarray = (counters + np.uint64(1)) * np.uint64(INCREMENT) + np.uint64(seed)
    for shift, multiplier in ROUNDS:
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return state


@attrs.frozen
class RandomUniform(Op):
    """float32 numbers in [0, 1) that depend only on the seed, the step and the cell's position.

    The operands are the result's sizes and two 0-d int64s: one is added to the step, and the other
    to each position. `evaluate` also takes the session's step, a third such.
    """

    seed: int

    effect = Effect.RANDOM
    size_operands = (0,)
    differentiable = False

    def key(self, step: int) -> int:
        """The seed of one step's generator, whose output i makes cell i."""
        return int(splitmix64(self.seed, np.array([step], np.uint64))[0])

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (Spec(np.dtype(np.float32), sizes_of(operands[0], "random_uniform: shape")),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        sizes, offset, first, step = (operand.tolist() for operand in operands)
        positions = np.arange(first, first + math.prod(sizes), dtype=np.uint64)
        bits = splitmix64(self.key((step + offset) % 2**64), positions)
        whole = (bits >> np.uint64(64 - UNIFORM_BITS)).astype(np.float32)
        return ((whole * 2.0**-UNIFORM_BITS).reshape(sizes),)


def dropout(
    x: TensorLike,
    rate: float,
    *,
    seed: int | None = None,
    training: bool = True,
    name: str | None = None,
) -> Tensor:
    """Zeroes each cell with probability `rate`, and divides the others by 1 - `rate`.

    The mask follows from `seed` and the session's step, so give each dropout its own seed. By
    default one is drawn when the op is built. Unless `training`, the result is `x`.
    """
    tensor = as_floating(x, "dropout: x")
    rate = as_fraction(rate, "dropout: rate")
    if not training or rate == 0:
        return tensor if name is None else identity(tensor, name)
    seed = int.from_bytes(os.urandom(8)) if seed is None else as_integer(seed, "dropout: seed")
    return dropped(tensor, rate, seed, name=name)


def dropped(
    x: Tensor, rate: float, seed: int, key: Tensor | None = None, name: str | None = None
) -> Tensor:
    zero = constant(np.int64(0))
    operands = [shape(x), zero if key is None else key, zero]
    uniform = apply(RandomUniform(seed % 2**64), operands).output()
    return in_training(where(uniform < rate, 0, x * (1 / (1 - rate))), x, name=name)
