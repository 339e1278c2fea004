"""What the engines that compute in main memory share."""

from __future__ import annotations

import abc
import collections
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from tfconv.engines.protocol import Kernel
from tfconv.graph.memory import aligned
from tfconv.graph.op import Op
from tfconv.graph.snapshot import Snapshot
from tfconv.graph.spec import Spec, known
from tfconv.lowering.flow import Flow
from tfconv.lowering.program import Instruction
from tfconv.ops.geometry import Convolution

_SPARE_ARENAS = 4


class HostEngine(abc.ABC):
    """An engine whose buffers are the arrays themselves, so the interpreter may pass them as is."""

    cache_bytes = math.inf
    updates_in_place = False
    is_host = True
    # Touching fresh pages takes as long as many a kernel, so arenas are reused. One is out of this
    # stack while in use, which makes it safe from threads, signal handlers and forks with no lock.
    _spare_arenas: collections.deque[np.ndarray]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        engine = super().__new__(cls)
        engine._spare_arenas = collections.deque(maxlen=_SPARE_ARENAS)
        return engine

    def holds(self, value: object) -> bool:
        return False

    def adopt(self, value: object, dtype: np.dtype | None, what: str) -> None:
        return None

    def snapshot(self, buffer: np.ndarray) -> Snapshot:
        return Snapshot(buffer.copy())

    def import_array(self, array: np.ndarray) -> np.ndarray:
        return array

    def import_snapshot(self, snapshot: Snapshot) -> np.ndarray:
        return snapshot.array

    contents = import_snapshot

    def export_array(self, buffer: np.ndarray) -> np.ndarray:
        return buffer

    def reshape(self, buffer: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return buffer.reshape(shape)

    def borrow_arena(self, size: int) -> np.ndarray:
        try:
            if len(arena := self._spare_arenas.pop()) >= size:
                return arena
            del arena
        except IndexError:
            pass
        return aligned((size,), np.dtype(np.uint8))

    def place(self, arena: np.ndarray, offset: int, spec: Spec) -> np.ndarray:
        return np.ndarray(known(spec.shape), spec.dtype, arena, offset)

    def return_arena(self, arena: np.ndarray) -> None:
        self._spare_arenas.append(arena)

    def legalise(self, flow: Flow, instruction: Instruction) -> int | None:
        return None

    def operation(self, op: Op, operands: Sequence[Spec]) -> Kernel:
        return Kernel(op.evaluate, "numpy")

    @abc.abstractmethod
    def convolution(self, convolution: Convolution) -> Kernel:
        """The kernel for one primitive, at any valid sizes, empty ones included."""
