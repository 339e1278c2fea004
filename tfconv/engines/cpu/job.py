"""A job is a list of stages, each a batch of tasks, that one native call runs in order."""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu import pool
from tfconv.engines.cpu.blocking import PARALLEL_CYCLES
from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine, compiler
from tfconv.engines.cpu.machine import CACHE_LINE, Machine
from tfconv.engines.cpu.pool import Operand, Step

_GIL_CYCLES = 30_000  # below this, letting go of the GIL costs more than other threads gain
STACK_SCRATCH_BYTES = 12 << 10  # a job that needs no more may be called without its scratch
_SLICE_CYCLES = 200_000_000  # Ctrl-C is looked for about this often


class Address(int):
    """An address that keeps what it points to alive."""

    owns: object

    @classmethod
    def of_code(cls, code: compiler.Code) -> Address:
        address = cls(code.address)
        address.owns = code
        return address


class Table(Address):
    """An array of integers, with all that they point to."""

    @classmethod
    def of_array(cls, integers: np.ndarray) -> Table:
        integers = np.ascontiguousarray(integers, np.int64)
        table = cls(integers.ctypes.data)
        table.owns = integers
        return table

    @classmethod
    def of(cls, *records: Iterable[int]) -> Table:
        fields = [*itertools.chain(*records)]
        integers = array.array("q", fields)  # NumPy takes five times as long to tell an address
        table = cls(integers.buffer_info()[0])
        table.owns = integers, fields
        return table


class Arena:
    """Hands out the byte offsets of the parts of a buffer."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, count: int, itemsize: int = 8) -> int:
        offset = self.size
        self.size += -(-count * itemsize // CACHE_LINE) * CACHE_LINE
        return offset


class Stage(NamedTuple):
    """Calls `routine(parameters, index, scratch, *operands)` for each index below `tasks`."""

    routine: Routine
    parameters: Table
    operands: tuple[Operand, ...]
    tasks: int
    cycles: float
    scratch_bytes: int = 0
    # For each equal section of the tasks, what a thread runs for itself before it takes any.
    prologues: Sequence[Sequence[Stage]] = ()
    epilogue: Stage | None = None  # its tasks each follow the task of the same index
    tasks_per_round: int = 0  # if any: a round starts only when the one before it has ended


class _Header(NamedTuple, Generic[N]):
    arrays: N
    stages: N
    stage_count: N
    threads: N
    first_share: N
    scratch_bytes: N
    holds_gil: N
    pool: N
    worker: N


@attrs.frozen
class _Entry(Routine):
    """A METH_FASTCALL function of arrays and then the scratch, whose `self` is the job.

    A call through ctypes, with the arrays' addresses fetched in Python, takes microseconds longer.
    """

    # An array's data pointer directly follows the object header: this is NumPy's stable ABI.
    data_offset: int = object.__basicsize__
    run_tasks: pool.RunTasks = attrs.Factory(pool.RunTasks)

    def emit(self, k: Function, job: Pointer, arrays: Pointer, count: Int) -> Int:
        def data(ndarray: Pointer) -> Int:
            return ndarray.at_byte(self.data_offset)[0]

        header = k.read(_Header, data(job).pointer())
        on_stack = k.local(STACK_SCRATCH_BYTES // 8).address()
        scratch = (count > header.arrays).select(data(arrays[count - 1].pointer()), on_stack)
        addresses = pool.buffer_table(k, scratch)
        with k.loop(header.arrays) as number:
            addresses[pool.FIRST_ARRAY + number] = data(arrays[number].pointer())
        pool.start_workers(k, header.pool.pointer(), header.threads, header.worker)
        python = [k.int(0)]
        with k.when(header.holds_gil.equals(0), carry=python):
            python[0] = k.call("PyEval_SaveThread")

        with k.loop(header.stage_count) as position:
            record = header.stages.pointer() + position * len(Step._fields)
            step, shares = k.read(Step, record), scratch + header.first_share
            batch = pool.Batch(
                record.address(), addresses.address(), shares, header.scratch_bytes,
                step.threads, header.pool,
            )  # fmt: skip
            with k.loop(step.tasks, step=step.tasks_per_slice) as start:
                stop = (start + step.tasks_per_slice).min(step.tasks)
                pool.run_batch(k, batch, start, stop)
                period = step.tasks_per_check
                with (
                    k.when(period > 0),
                    k.when(stop.equals(step.tasks) | (stop // period > start // period)),
                ):
                    k.call("PyEval_RestoreThread", python[0])
                    # It returns a C int, of which the low bit tells -1 from 0.
                    with k.when((k.call("PyErr_CheckSignals") % 2).equals(1)):
                        k.leave(0)
                    k.call("PyEval_SaveThread")

        with k.when(header.holds_gil.equals(0)):
            k.call("PyEval_RestoreThread", python[0])
        return k.call("PyLong_FromLongLong", 0)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_METH_FASTCALL = 0x80
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def _runtime(machine: Machine) -> tuple[_MethodDef, int]:
    """The entry point and the worker's address. Both outlive the interpreter, as workers do."""
    entry = compiler.load(_Entry(), machine)
    worker = compiler.load(pool.Worker(), machine)
    method = _MethodDef(b"tfconv_job", entry.address, _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((method, entry, worker)))
    return method, worker.address


class _JobArray(np.ndarray):
    """A job's header, holding on to all that the header points to."""

    owns: Any


class Job(NamedTuple):
    """`run(*arrays, scratch)`. The scratch is the workspace, then each thread's."""

    run: Callable[..., object]
    scratch_bytes: int


class Team(NamedTuple):
    """Where jobs run."""

    machine: Machine
    threads: int

    def steps(self, stages: Sequence[Stage]) -> Table:
        """For a task that runs stages itself."""
        return Table.of(*map(self._step, stages))

    def _step(self, stage: Stage, *, checks_signals: bool = False) -> Step[int]:
        team = max(min(self.threads, stage.tasks, int(2 * stage.cycles / PARALLEL_CYCLES)), 1)
        between_checks = team * math.ceil(stage.tasks * _SLICE_CYCLES / max(stage.cycles, 1))
        assert not stage.prologues or stage.tasks % len(stage.prologues) == 0
        prologues = [pool.Prologue(self.steps(each), len(each)) for each in stage.prologues]
        return Step(
            task=Address.of_code(compiler.load(stage.routine, self.machine)),
            parameters=stage.parameters,
            operands=Table.of(*stage.operands, *[pool.WORKSPACE] * (3 - len(stage.operands))),
            tasks=stage.tasks,
            threads=team,
            tasks_per_slice=stage.tasks_per_round or between_checks,
            tasks_per_check=checks_signals * between_checks,
            prologues=Table.of(*prologues) if prologues else 0,
            tasks_per_section=stage.tasks // len(prologues) if prologues else 0,
            epilogue=self.steps([stage.epilogue]) if stage.epilogue else 0,
        )

    def link(
        self, stages: Sequence[Stage], arrays: int, workspace_bytes: int, interruptible: bool
    ) -> Job:
        method, worker = _runtime(self.machine)
        ends = [0.0, *itertools.accumulate(stage.cycles for stage in stages)]
        steps = [
            self._step(
                stage,
                checks_signals=interruptible and start // _SLICE_CYCLES < end // _SLICE_CYCLES,
            )
            for stage, (start, end) in zip(stages, itertools.pairwise(ends), strict=True)
        ]
        team = max((step.threads for step in steps), default=1)
        scratch_bytes = max((stage.scratch_bytes for stage in stages), default=0)
        first_share = -(-workspace_bytes // CACHE_LINE) * CACHE_LINE
        header = _Header(
            arrays=arrays,
            stages=Table.of(*steps),
            stage_count=len(steps),
            threads=team,
            first_share=first_share,
            scratch_bytes=scratch_bytes,
            holds_gil=ends[-1] < _GIL_CYCLES,
            pool=pool.ADDRESS,
            worker=worker,
        )
        job = np.array(header, np.int64).view(_JobArray)
        job.owns = header
        return Job(_new_function(method, job, None), first_share + team * scratch_bytes)
