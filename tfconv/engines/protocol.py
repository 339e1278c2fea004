"""What the interpreter asks of an engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from tfconv.graph.op import Op
from tfconv.graph.snapshot import Snapshot
from tfconv.graph.spec import Spec
from tfconv.lowering.flow import Flow
from tfconv.lowering.program import Instruction
from tfconv.ops.geometry import Convolution

# A value in the form that its engine keeps it in. Only that engine looks inside, bar `nbytes`.
Buffer = Any


class Preparation(Protocol):
    """Rearranges an operand for a kernel, such as packing a filter.

    Equal preparations give equal results, so the result for a constant is kept under this key.
    """

    def __call__(self, operand: Buffer, /) -> Buffer: ...

    def __hash__(self) -> int: ...


@attrs.frozen(eq=False)
class Kernel:
    """One step, bound to its sizes. It holds no user data and may run on many threads at once."""

    # Takes the operands, prepared where `preparations` says so, and returns fresh buffers.
    run: Callable[..., tuple[Buffer, ...]]
    algorithm: str
    preparations: Mapping[int, Preparation] = attrs.field(factory=dict)
    # Where the engine offers it: the same as `run`, but it takes the operands and then a buffer to
    # write each result into. Those hold anything, and overlap no operand.
    write: Callable[..., object] | None = None


class Engine(Protocol):
    # What its cores' own caches hold between them. Infinite if it gains nothing from chains.
    cache_bytes: float
    # Whether it has kernels for `Update`.
    updates_in_place: bool
    # Whether its buffers are NumPy's arrays themselves.
    is_host: bool

    def holds(self, value: object) -> bool:
        """Whether it is an array that lies outside main memory."""

    def adopt(self, value: object, dtype: np.dtype | None, what: str) -> Buffer | None:
        """A buffer in `dtype`, or else its own, for an array that it `holds`."""

    def snapshot(self, buffer: Buffer) -> Snapshot:
        """A copy that never changes."""

    def contents(self, snapshot: Snapshot) -> Buffer | np.ndarray:
        """Its value as a feed, wherever that lies."""

    def import_array(self, array: np.ndarray) -> Buffer:
        """A buffer for a C-ordered, aligned, native array. It may share the array's memory."""

    def import_snapshot(self, snapshot: Snapshot) -> Buffer:
        """A buffer for a constant or a variable's value, which must not be written."""

    def export_array(self, buffer: Buffer) -> np.ndarray:
        """An array for a buffer. It may share the buffer's memory."""

    def reshape(self, buffer: Buffer, shape: tuple[int, ...]) -> Buffer:
        """The same memory under another shape."""

    def borrow_arena(self, size: int) -> Buffer:
        """At least `size` bytes on a 64-byte boundary, holding anything, for one run's sole use."""

    def place(self, arena: Buffer, offset: int, spec: Spec) -> Buffer:
        """A buffer that lies `offset` bytes into an arena."""

    def return_arena(self, arena: Buffer) -> None:
        """Offers an arena to later runs. One that is never returned is simply freed."""

    def legalise(self, flow: Flow, instruction: Instruction) -> int | None:
        """The rewrite of a `Convolve` whose dtype it has no kernels for."""

    def convolution(self, convolution: Convolution) -> Kernel:
        """The kernel for one primitive, at any valid sizes, empty ones included."""

    def operation(self, op: Op, operands: Sequence[Spec]) -> Kernel:
        """The kernel for any op other than a convolution, at known sizes."""
