"""From a routine to code in memory, by way of the caches."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import hashlib
import itertools
import uuid
import weakref
from pathlib import Path

import attrs
import llvmlite
import llvmlite.binding as llvm

from tfconv.engines.cpu.codegen import store
from tfconv.engines.cpu.codegen.function import Function, Routine, callee_symbol
from tfconv.engines.cpu.machine import Machine
from tfconv.engines.forking import no_fork
from tfconv.engines.provenance import IMPORTED_AT

PYTHON_API = (
    "PyErr_CheckSignals",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_FromLongLong",
    "PyThread_acquire_lock",
    "PyThread_acquire_lock_timed",
    "PyThread_allocate_lock",
    "PyThread_free_lock",
    "PyThread_release_lock",
    "PyThread_start_new_thread",
)

# Libraries whose Code has died. A finalizer may run at any time, so it only queues them.
_unused: collections.deque[llvm.ResourceTracker] = collections.deque()
_serial = itertools.count()


@attrs.frozen(eq=False)
class Code:
    """A loaded routine. Its address is valid for as long as this object lives."""

    address: int
    callees: tuple[Code, ...]


@functools.lru_cache(maxsize=1024)
def load(routine: Routine, machine: Machine) -> Code:
    callees = tuple(load(callee, machine) for callee in routine.callees)
    identity = (type(routine), routine, machine, machine.features, _generator_version())
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    object_code = store.read(key)
    if object_code is None:
        object_code = compile_routine(routine, machine)
        store.write(key, object_code)
    return _link(object_code, callees)


def compile_routine(routine: Routine, machine: Machine) -> bytes:
    """Object code for any target, whether or not this process could run it."""
    source = str(Function(routine, machine).module)
    # A private context, as numba shares the global one; verified, as bad IR aborts the process.
    with no_fork, llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.verify()
        return bytes(_target_machine(machine, optimised=routine.hot).emit_object(module))


@functools.lru_cache(maxsize=8)
def _target_machine(machine: Machine, *, optimised: bool) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=int(optimised)
    )


def _link(object_code: bytes, callees: tuple[Code, ...]) -> Code:
    library = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for position, callee in enumerate(callees):
        library.import_symbol(callee_symbol(position), callee.address)
    for name, address in _python_api().items():
        library.import_symbol(name, address)
    with no_fork:
        while _unused:
            _unused.pop().close()
        tracker = library.export_symbol(Function.SYMBOL).link(_linker(), f"tfconv{next(_serial)}")
        code = Code(tracker[Function.SYMBOL], callees)
        weakref.finalize(code, _unused.append, tracker)
    return code


@functools.cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


@functools.cache
def _python_api() -> dict[str, int | None]:
    return {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in PYTHON_API}


@functools.cache
def _generator_version() -> str:
    """Changes with LLVM and with any edit to the package, so stored code is never stale.

    Where the files are not what was imported, as in a zip or after an upgrade, it matches no other.
    """
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.llvm_version_info}".encode())
    sources = sorted(Path(__file__).parents[3].rglob("[!.]*.py"))
    with contextlib.suppress(OSError):
        for source in sources:
            digest.update(source.read_bytes())
        if sources and all(source.stat().st_ctime < IMPORTED_AT for source in sources):
            return digest.hexdigest()
    return uuid.uuid4().hex
