"""What the engine asks of a GPU, and the arrays that live there."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np

from tfconv.engines.cuda.source import Code
from tfconv.graph.snapshot import Snapshot
from tfconv.graph.spec import Spec, known

ALIGNMENT = 256


@attrs.frozen(eq=False)
class Buffer:
    """A C-ordered array in a device's memory."""

    owner: object  # keeps the memory alive
    address: int
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    def at(self, offset: int, spec: Spec) -> Buffer:
        """The array that lies `offset` bytes into this one."""
        return Buffer(self.owner, self.address + offset, spec.dtype, known(spec.shape))


class Launch(NamedTuple):
    code: Code
    programs: int
    arguments: Sequence[Buffer | int]


class Device(Protocol):
    """Its calls take effect in order, but may return before they have."""

    def __hash__(self) -> int: ...

    def allocate(self, spec: Spec) -> Buffer: ...

    def write(self, target: Buffer, source: Buffer | np.ndarray) -> None: ...

    def read(self, source: Buffer) -> np.ndarray:
        """A copy in main memory. It waits for that."""

    def launch(self, launch: Launch) -> None: ...

    def capture(self, launches: Sequence[Launch]) -> Callable[[], object]:
        """A function that makes all the launches at the cost of one."""

    def wait(self) -> None: ...

    def holds(self, value: object) -> bool:
        """Whether it is another library's array on a GPU."""

    def adopt(self, value: object, dtype: np.dtype | None, what: str) -> Buffer:
        """Such an array as one of `dtype`, or else its own."""

    def publish(self, buffer: Buffer) -> Any:
        """The same memory as an array for users."""


class DeviceSnapshot(Snapshot):
    """A variable's value that stays on the device until somebody looks at it."""

    __slots__ = ("buffer", "device")

    def __init__(self, device: Device, buffer: Buffer) -> None:
        super().__init__(np.empty(0))
        del self.array
        self.device, self.buffer = device, buffer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffer.shape

    def __getattr__(self, name: str) -> np.ndarray:
        if name != "array":
            raise AttributeError(name)
        array = self.device.read(self.buffer)
        array.setflags(write=False)
        self.array = array
        return array


def offsets_in_block(specs: Sequence[Spec]) -> tuple[list[int], Spec]:
    """Where arrays lie if they share one allocation, and its bytes."""
    offsets, size = [], 0
    for spec in specs:
        offsets.append(size)
        size += -(-spec.nbytes // ALIGNMENT) * ALIGNMENT
    return offsets, byte_block(size)


def byte_block(size: int) -> Spec:
    return Spec(np.dtype(np.uint8), (size,))
