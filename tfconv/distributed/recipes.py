"""A tile's computation without its position, and the function that is compiled from that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

import tfconv as tc
from tfconv.distributed.boxes import Box, as_index
from tfconv.distributed.fixed import fixed_value
from tfconv.graph.tensor import Tensor
from tfconv.ops.sources import Constant


class Blank(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]


class Crop(NamedTuple):
    slot: int  # among the arguments and then the steps
    box: Box | None  # None for all of it


# A tensor stands for all of a fixed one, and a blank for an array without cells.
Operand = Crop | Tensor | Blank


class Step(NamedTuple):
    result: Tensor
    build: Callable[..., Tensor]
    settings: tuple[Hashable, ...]
    operands: tuple[Operand, ...]


class Recipe(NamedTuple):
    """Tiles that differ only in where they lie have equal recipes."""

    arguments: tuple[Blank, ...]
    steps: tuple[Step, ...]
    results: tuple[Operand, ...]

    def compile(self, engine: str, algorithm: str) -> Callable[..., list[np.ndarray]]:
        feeds = [tc.placeholder(dtype, shape, "a tile") for dtype, shape in self.arguments]
        slots = list(feeds)

        def tensor_for(operand: Operand) -> Tensor:
            if isinstance(operand, Crop):
                held = slots[operand.slot]
                return held if operand.box is None else held[as_index(operand.box)]
            if isinstance(operand, Blank):
                return tc.constant(np.zeros(operand.shape, operand.dtype))
            return operand if type(operand.op) is Constant else tc.constant(fixed_value(operand))

        for result, build, settings, operands in self.steps:
            slots.append(build(result, list(map(tensor_for, operands)), *settings))
        return _session(engine, algorithm).compile(list(map(tensor_for, self.results)), feeds)


@functools.cache
def _session(engine: str, algorithm: str) -> tc.Session:
    """Dask already runs a task on each core."""
    return tc.Session(engine, threads=1, algorithm=algorithm)
