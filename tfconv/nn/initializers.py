"""Seeded first values for weights, which are drawn in each session and never kept in the graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np
from numpy.typing import ArrayLike

from tfconv.graph.arrays import as_array, as_choice, conform
from tfconv.graph.errors import ShapeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec

Shape = tuple[int, ...]
# A name from `NAMED`, or a function of a generator and a shape.
Initializer = str | Callable[[np.random.Generator, Shape], ArrayLike]

# Each variance, from the numbers of inputs that reach an output and of outputs that an input does.
_VARIANCES: dict[str, Callable[[float, float], float]] = {
    "glorot": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "he": lambda fan_in, fan_out: 2 / fan_in,
    "lecun": lambda fan_in, fan_out: 1 / fan_in,
}
_FILLS = {"zeros": 0, "ones": 1}
NAMED = (*(f"{rule}_{kind}" for rule in _VARIANCES for kind in ("uniform", "normal")), *_FILLS)


def as_initializer(value: Initializer) -> Initializer:
    return value if callable(value) else as_choice(value, NAMED, "initializer")


@attrs.frozen
class Draw(Op):
    initializer: Initializer
    seed: int
    shape: Shape
    dtype: np.dtype
    fans: tuple[float, float]

    differentiable = False

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (Spec(self.dtype, self.shape),)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        drawn = as_array(self._draw(np.random.default_rng(self.seed)), "an initializer's result")
        if drawn.shape != self.shape:
            raise ShapeError(
                f"an initializer returned shape {list(drawn.shape)} for {list(self.shape)}"
            )
        return (conform(drawn, self.dtype, "an initializer's result", copy=True),)

    def _draw(self, random: np.random.Generator) -> ArrayLike:
        if callable(self.initializer):
            return self.initializer(random, self.shape)
        if self.initializer in _FILLS:
            return np.full(self.shape, _FILLS[self.initializer], self.dtype)
        rule, kind = self.initializer.split("_")
        deviation = math.sqrt(_VARIANCES[rule](*self.fans))
        if kind == "normal":
            return random.standard_normal(self.shape, np.float32) * deviation
        return (random.random(self.shape, np.float32) - 0.5) * (math.sqrt(12) * deviation)
