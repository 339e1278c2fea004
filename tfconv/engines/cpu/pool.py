"""The worker pool, in generated code.

The workers are native threads that never touch Python. They start on first need, spin briefly
after each batch of tasks, then sleep on a lock. Each thread drains a contiguous share of a batch,
which keeps neighbouring tasks in one core's cache, and then helps with the other shares. A caller
that finds the pool taken does its batch alone.
"""

from __future__ import annotations

import ctypes
import os
from typing import Generic, NamedTuple

import attrs
import numpy as np

from tfconv.engines.cpu.codegen import Function, Int, N, Pointer, Routine

MOST_THREADS = 256
NO_SECTION = -1
_SPINS = 8192  # 0.1 to 0.3 ms of pauses: enough to bridge the Python between two kernels
_NAP_MICROSECONDS = 20

# The pool is a row of slots, each on cache lines of its own. Slot 0 is the caller's.
_SLOT = 32
_STATE, _LOCK, _BATCH, _THREAD = range(4)  # a worker's mailbox
_TAKEN, _WORKERS = 0, 2  # the caller needs no mailbox, so the pool's own state goes there
_NEXT, _END = 16, 17  # a thread's share
_IDLE, _POSTED, _WORKING, _ASLEEP = range(4)

_state = np.zeros(MOST_THREADS * _SLOT, np.int64)
ADDRESS: int = _state.ctypes.data
# Workers may still spin on the state while the interpreter shuts down, so it is never freed.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_state))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _state.fill(0))


class Operand(NamedTuple):
    """A place in one of a job's buffers."""

    buffer: int
    byte: int = 0


# The scratch that a job's stages share, a thread's own, and the table of its arrays' addresses.
WORKSPACE, OWN, ARRAYS = map(Operand, range(3))
FIRST_ARRAY, MOST_ARRAYS = 3, 64


def array(number: int, byte: int = 0) -> Operand:
    """One of the arrays that a job is called with."""
    return Operand(FIRST_ARRAY + number, byte)


def buffer_table(k: Function, workspace: Int) -> Pointer:
    """What `Operand.buffer` indexes. The arrays' addresses are left to fill in."""
    addresses = k.local(FIRST_ARRAY + MOST_ARRAYS)
    addresses[WORKSPACE.buffer] = workspace
    addresses[ARRAYS.buffer] = (addresses + FIRST_ARRAY).address()
    return addresses


class Step(NamedTuple, Generic[N]):
    """Tasks to run, each as `task(parameters, index, own scratch, *three operands, ARRAYS)`."""

    task: N
    parameters: N
    operands: N
    tasks: N
    threads: N
    tasks_per_slice: N
    tasks_per_check: N  # for signals, or 0 for never
    # The tasks may fall in sections, each with a Prologue that a thread runs for itself first.
    prologues: N
    tasks_per_section: N  # or 0
    epilogue: N  # a step, or 0, whose tasks each follow the task of the same index


class Prologue(NamedTuple, Generic[N]):
    steps: N
    step_count: N


class Batch(NamedTuple):
    step: Int
    buffers: Int
    scratch: Int
    scratch_bytes: Int
    threads: Int
    pool: Int


@attrs.frozen
class RunTasks(Routine):
    """Runs a range of a batch's tasks. Takes and returns the section that the thread is set for."""

    def emit(
        self, k: Function, posted: Pointer, thread: Int, start: Int, stop: Int, ready: Int
    ) -> Int:
        batch = k.read(Batch, posted)
        own = batch.scratch + thread * batch.scratch_bytes

        def run(step: Step[Int], index: Int) -> None:
            places = (k.read(Operand, step.operands.pointer(), slot) for slot in range(3))
            operands = [
                k.int(buffer).equals(OWN.buffer).select(own, batch.buffers.pointer()[buffer]) + byte
                for buffer, byte in places
            ]
            arrays = batch.buffers.pointer()[ARRAYS.buffer]
            k.call(step.task, step.parameters, index, own, *operands, arrays)

        main = k.read(Step, batch.step.pointer())
        prepared = k.table([ready])
        with k.loop(stop, start=start) as index:
            with k.when(main.tasks_per_section > 0):
                section = index // main.tasks_per_section
                prologue = k.read(Prologue, main.prologues.pointer(), section)
                with k.when(~section.equals(prepared[0])), k.loop(prologue.step_count) as position:
                    step = k.read(Step, prologue.steps.pointer(), position)
                    with k.loop(step.tasks) as task:
                        run(step, task)
                prepared[0] = section
            run(main, index)
            with k.when(main.epilogue > 0):
                run(k.read(Step, main.epilogue.pointer()), index)
        return prepared[0]


def _drain(k: Function, posted: Pointer, thread: Int) -> None:
    batch, ready = k.read(Batch, posted), k.table([NO_SECTION])
    with k.loop(batch.threads) as turn:
        share = batch.pool.pointer() + (thread + turn) % batch.threads * _SLOT
        with k.repeat() as stop_if:
            index = (share + _NEXT).fetch_add(1)
            stop_if(index >= share[_END])
            ready[0] = k.call(RunTasks(), posted, thread, index, index + 1, ready[0])


@attrs.frozen
class Worker(Routine):
    run_tasks: RunTasks = attrs.Factory(RunTasks)

    hot = False

    def emit(self, k: Function, slot: Pointer) -> None:
        state = slot + _STATE
        with k.repeat():
            with k.repeat() as stop_if:
                with k.loop(_SPINS):
                    stop_if(state.atomic_load().equals(_POSTED))
                    k.pause()
                with k.when(state.replace(_IDLE, _ASLEEP)):
                    k.call("PyThread_acquire_lock", slot[_LOCK], 1)
            with k.when(state.replace(_POSTED, _WORKING)):
                _drain(k, slot[_BATCH].pointer(), slot[_THREAD])
                state.exchange(_IDLE)


def start_workers(k: Function, pool: Pointer, threads: Int, worker: Int) -> None:
    """Grow the pool as far as the system allows. Starting a thread needs the GIL."""
    with k.when(pool[_WORKERS] < threads - 1), k.when((pool + _TAKEN).replace(0, 1)):
        with k.repeat() as stop_if:
            thread = pool[_WORKERS] + 1
            stop_if(thread >= threads)
            slot = pool + thread * _SLOT
            lock = k.call("PyThread_allocate_lock")
            stop_if(lock.equals(0))
            k.call("PyThread_acquire_lock", lock, 1)  # held, so that acquiring it again sleeps
            slot[_LOCK], slot[_THREAD] = lock, thread
            failed = k.call("PyThread_start_new_thread", worker, slot).equals(-1)
            with k.when(failed):
                k.call("PyThread_free_lock", lock)
            stop_if(failed)
            pool[_WORKERS] = thread
        (pool + _TAKEN).exchange(0)


def run_batch(k: Function, batch: Batch, start: Int, stop: Int) -> None:
    """Run tasks `start` to `stop`, and return once no worker touches the batch."""
    pool = batch.pool.pointer()
    batch = batch._replace(threads=batch.threads.min(pool[_WORKERS] + 1).min(stop - start))
    shared = [batch.threads > 1]
    with k.when(shared[0], carry=shared):
        shared[0] = (pool + _TAKEN).replace(0, 1)

    posted = k.table(batch)
    with k.when(~shared[0]):
        k.call(RunTasks(), posted, 0, start, stop, NO_SECTION)

    with k.when(shared[0]):
        with k.loop(batch.threads) as thread:
            slot = pool + thread * _SLOT
            slot[_NEXT] = start + (stop - start) * thread // batch.threads
            slot[_END] = start + (stop - start) * (thread + 1) // batch.threads
        with k.loop(batch.threads, start=1) as thread:
            slot = pool + thread * _SLOT
            slot[_BATCH] = posted.address()
            with k.when((slot + _STATE).exchange(_POSTED).equals(_ASLEEP)):
                k.call("PyThread_release_lock", slot[_LOCK])
        _drain(k, posted, k.int(0))
        with k.loop(batch.threads, start=1) as thread:
            _dismiss(k, pool + thread * _SLOT)
        (pool + _TAKEN).exchange(0)


def _dismiss(k: Function, slot: Pointer) -> None:
    """Withdraw the batch from a worker that has not woken yet, or else wait for its last task."""
    state = slot + _STATE
    with k.when(~state.replace(_POSTED, _IDLE)), k.repeat() as stop_if:
        with k.loop(_SPINS):
            stop_if(~state.atomic_load().equals(_WORKING))
            k.pause()
        # The worker may be waiting for this very core. Its lock stays held, so this is a nap.
        k.call("PyThread_acquire_lock_timed", slot[_LOCK], _NAP_MICROSECONDS, 0)
