"""The GPU engine: from an op, by way of the planner, to a kernel."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Protocol

import attrs
import numpy as np

from tfconv.engines.cuda import planner, recording
from tfconv.engines.cuda.device import Buffer, Device, DeviceSnapshot, byte_block
from tfconv.engines.cuda.source import POINTER_ALIGNMENT, check_dtype, lacking
from tfconv.engines.cuda.work import Check, Work
from tfconv.engines.protocol import Kernel, Preparation
from tfconv.graph.dtypes import is_floating
from tfconv.graph.op import Op
from tfconv.graph.snapshot import Snapshot
from tfconv.graph.spec import Spec
from tfconv.lowering.flow import Flow
from tfconv.lowering.program import Instruction
from tfconv.ops.geometry import Convolution
from tfconv.ops.tables import Table

_RESIDENT_PROGRAMS = 8


class Resident(Protocol):
    def evict(self) -> None:
        """Gives up its memory on the device."""


@attrs.frozen
class _Checking:
    device: Device
    check: Check

    def __call__(self, operand: Buffer, /) -> Buffer:
        recording.check(self.device, self.check, operand)
        return operand


@attrs.frozen
class _Packing:
    device: Device
    launches: Hashable
    work: Work = attrs.field(eq=False)

    def __call__(self, operand: Buffer, /) -> Buffer:
        return _run(self.device, self.work, operand)[0]


class CudaEngine:
    cache_bytes = math.inf
    updates_in_place = False
    is_host = False

    def __init__(self, device: Device, algorithm: str = "auto") -> None:
        self.device, self._is_exact = device, algorithm == "direct"
        self._residents: dict[type, weakref.WeakKeyDictionary[Resident, None]] = defaultdict(
            weakref.WeakKeyDictionary
        )
        self._lock = threading.RLock()

    def holds(self, value: object) -> bool:
        return isinstance(value, Buffer) or self.device.holds(value)

    def adopt(self, value: object, dtype: np.dtype | None, what: str) -> Buffer | None:
        if dtype is not None:
            check_dtype(dtype, what)
        if isinstance(value, Buffer):
            return value
        return self.device.adopt(value, dtype, what) if self.device.holds(value) else None

    def snapshot(self, buffer: Buffer) -> Snapshot:
        return DeviceSnapshot(self.device, self._copy(buffer))

    def import_array(self, array: np.ndarray | Buffer) -> Buffer:
        if isinstance(array, Buffer) and array.address % POINTER_ALIGNMENT == 0:
            return array
        return self._copy(array)

    def _copy(self, array: np.ndarray | Buffer) -> Buffer:
        buffer = self.device.allocate(Spec(array.dtype, array.shape))
        self.device.write(buffer, array)
        self.device.wait()
        return buffer

    def import_snapshot(self, snapshot: Snapshot) -> Buffer:
        if isinstance(found := self.contents(snapshot), Buffer):
            return found
        buffer: Buffer | None = snapshot.prepared.get(self.device)
        return buffer or snapshot.prepared.put(self.device, self.import_array(snapshot.array))

    def contents(self, snapshot: Snapshot) -> Buffer | np.ndarray:
        if isinstance(snapshot, DeviceSnapshot) and snapshot.device is self.device:
            return snapshot.buffer
        return snapshot.array

    def export_array(self, buffer: Buffer) -> np.ndarray:
        return self.device.read(buffer)

    def reshape(self, buffer: Buffer, shape: tuple[int, ...]) -> Buffer:
        return buffer.at(0, Spec(buffer.dtype, shape))

    def borrow_arena(self, size: int) -> Buffer:
        return self.device.allocate(byte_block(size))

    def place(self, arena: Buffer, offset: int, spec: Spec) -> Buffer:
        return arena.at(offset, spec)

    def return_arena(self, arena: Buffer) -> None:
        """The device has a pool of its own."""

    def admit(self, resident: Resident, kind: type) -> None:
        """Recorded programs hold memory, so only the last few of each kind to run are kept."""
        with self._lock:
            residents = self._residents[kind]
            residents.pop(resident, None)
            residents[resident] = None
            if len(residents) > _RESIDENT_PROGRAMS:
                del residents[oldest := next(iter(residents))]
                oldest.evict()

    def evict(self) -> None:
        with self._lock:
            for residents in self._residents.values():
                while residents:
                    residents.popitem()[0].evict()

    def legalise(self, flow: Flow, instruction: Instruction) -> None:
        if not is_floating(dtype := flow.specs[instruction.inputs[0]].dtype):
            raise lacking(f"{dtype} convolutions", instruction.op.kind)

    def convolution(self, convolution: Convolution) -> Kernel:
        return self._kernel(planner.convolution(convolution, is_exact=self._is_exact))

    def operation(self, op: Op, operands: Sequence[Spec]) -> Kernel:
        if isinstance(op, Table) or not operands:
            return self._from_sizes(op, operands)
        return self._kernel(planner.operation(op, operands, is_exact=self._is_exact))

    def _from_sizes(self, op: Op, operands: Sequence[Spec]) -> Kernel:
        """It reads no data: a table, a shape or the first weights of a layer."""
        sizes = [np.array(spec.values, spec.dtype) for spec in operands]

        def run(*_: Buffer) -> tuple[Buffer, ...]:
            return tuple(map(self.import_array, op.evaluate(*sizes)))

        return Kernel(run, "known from the sizes")

    def _kernel(self, work: Work) -> Kernel:
        device = self.device
        preparations: dict[int, Preparation] = {
            number: _Checking(device, each)
            if isinstance(each, Check)
            else _Packing(device, tuple(each.planned), each)
            for number, each in work.preparations.items()
        }
        write = functools.partial(recording.submit, device, work)
        return Kernel(functools.partial(_run, device, work), work.name, preparations, write)


def _run(device: Device, work: Work, *operands: Buffer) -> tuple[Buffer, ...]:
    results = tuple(device.allocate(array.spec) for array in work.results)
    recording.submit(device, work, *operands, *results)
    return results
