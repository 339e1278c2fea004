"""One step as a list of launches on its operands, its results and its scratch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from tfconv.engines.cuda.device import Buffer, Launch
from tfconv.engines.cuda.source import Array, Code, Source
from tfconv.graph.spec import Spec, known


class Planned(NamedTuple):
    code: Code
    programs: int
    arrays: tuple[Array, ...]
    turn: tuple[int, ...] = ()


@attrs.frozen(init=False)
class Check:
    """A function that looks at an operand's values in main memory, and raises if one is bad.

    It may run after the kernels, so those must survive any values.
    """

    function: Callable[..., object]
    settings: tuple[Hashable, ...]

    def __init__(self, function: Callable[..., object], *settings: Hashable) -> None:
        self.__attrs_init__(function, settings)

    def __call__(self, operand: np.ndarray) -> None:
        self.function(operand, *self.settings)


class Work:
    def __init__(self, operands: Sequence[Spec], results: Sequence[Spec]) -> None:
        arrays = [Array(n, s.dtype, known(s.shape)) for n, s in enumerate([*operands, *results])]
        self.arrays = arrays
        self.operands, self.results = arrays[: len(operands)], arrays[len(operands) :]
        self.planned: list[Planned] = []
        # By operand: what is asked of its values, or the work that rearranges it first.
        self.preparations: dict[int, Check | Work] = {}

    @property
    def name(self) -> str:
        names = dict.fromkeys(each.code.name.replace("_", " ") for each in self.planned)
        return ", ".join(names) or "nothing"

    @property
    def scratch_specs(self) -> list[Spec]:
        return [array.spec for array in self.arrays[len(self.operands) + len(self.results) :]]

    def scratch(self, dtype: np.dtype, *shape: int) -> Array:
        self.arrays.append(Array(len(self.arrays), dtype, shape))
        return self.arrays[-1]

    @contextlib.contextmanager
    def kernel(
        self, name: str, programs: int, *, warps: int = 4, stages: int = 1,
        turns: Sequence[int] = (0,),
    ) -> Iterator[Source]:  # fmt: skip
        """The block writes a kernel, which is launched once for each of `turns`."""
        yield (source := Source())
        if programs:
            code, arrays = source.finished(name, warps, stages), tuple(source.arrays)
            self.planned += (
                Planned(code, programs, arrays, (turn,) * source.takes_turn) for turn in turns
            )

    def launches(self, buffers: Sequence[Buffer]) -> Iterator[Launch]:
        for code, programs, arrays, turn in self.planned:
            yield Launch(code, programs, [*(buffers[array.number] for array in arrays), *turn])
