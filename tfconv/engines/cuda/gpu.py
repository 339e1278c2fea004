"""A real GPU, through CuPy. Work goes to the calling thread's current CuPy stream."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfconv.engines.cuda.compiler import compiled
from tfconv.engines.cuda.device import Buffer, Device, Launch
from tfconv.engines.cuda.source import Code
from tfconv.engines.forking import no_fork
from tfconv.graph.errors import ArgumentTypeError, DeviceError, DTypeError, OutOfMemoryError
from tfconv.graph.extras import import_extra
from tfconv.graph.spec import Spec, known

_LEAST_CAPABILITY = 80
_OUT_OF_MEMORY = 2  # its status in both of CUDA's interfaces
_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13
# Triton adds two pointers to every kernel, for scratch that none of ours uses.
_NO_SCRATCH = (np.uint64(0),) * 2


def current() -> Device:
    """CuPy's current device."""
    cupy = import_extra("cupy", "cuda")
    import_extra("triton", "cuda")
    try:
        return _numbered(cupy.cuda.runtime.getDevice())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise DeviceError(
            f"Session: engine 'cuda' found no usable GPU ({error}); check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or use engine='cpu'"
        ) from None


@functools.cache
def _numbered(number: int) -> Gpu:
    return Gpu(number)


class Gpu:
    def __init__(self, number: int) -> None:
        self._cupy = import_extra("cupy", "cuda")
        self._number, self._process = number, os.getpid()
        self._capability = int(self._cupy.cuda.Device(number).compute_capability)
        if self._capability < _LEAST_CAPABILITY:
            raise DeviceError(
                f"Session: GPU {number} has compute capability {self._capability / 10}, but engine "
                f"'cuda' needs {_LEAST_CAPABILITY / 10} or more; use engine='cpu'"
            )
        self._kernels: dict[Code, tuple[Any, int]] = {}  # CuPy never unloads one

    def allocate(self, spec: Spec) -> Buffer:
        with self._selected():
            memory = self._cupy.cuda.alloc(max(spec.nbytes, 1))
        return Buffer(memory, memory.ptr, spec.dtype, known(spec.shape))

    def write(self, target: Buffer, source: Buffer | np.ndarray) -> None:
        address = source.address if isinstance(source, Buffer) else source.ctypes.data
        self._copy(target.address, address, source.nbytes)

    def read(self, source: Buffer) -> np.ndarray:
        array = np.empty(source.shape, source.dtype)
        self._copy(array.ctypes.data, source.address, source.nbytes)
        self.wait()
        return array

    def launch(self, launch: Launch) -> None:
        with self._selected():
            self._start(self._loaded(launch.code), launch)

    def capture(self, launches: Sequence[Launch]) -> Callable[[], object]:
        with self._selected():
            kernels = [self._loaded(launch.code) for launch in launches]
            with self._cupy.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture()
                try:
                    for kernel, launch in zip(kernels, launches, strict=True):
                        self._start(kernel, launch)
                finally:
                    graph = stream.end_capture()
        return functools.partial(self._replay, graph)

    def wait(self) -> None:
        with self._selected():
            self._cupy.cuda.get_current_stream().synchronize()

    def holds(self, value: object) -> bool:
        locate = getattr(value, "__dlpack_device__", None)
        return locate is not None and locate()[0] in (_DLPACK_CUDA, _DLPACK_MANAGED)

    def adopt(self, value: object, dtype: np.dtype | None, what: str) -> Buffer:
        with self._selected():
            try:
                # This makes the current stream wait for the one that fills the array.
                array = self._cupy.from_dlpack(value)
            except (BufferError, RuntimeError, TypeError) as error:
                raise ArgumentTypeError(f"{what} cannot be shared with CuPy: {error}") from None
            if array.device.id != self._number:
                raise DeviceError(f"{what} is on GPU {array.device.id}, not on {self._number}")
            if dtype is not None and not np.can_cast(array.dtype, dtype):
                raise DTypeError(
                    f"{what} is {array.dtype} on the GPU, and {dtype} may not hold its values; "
                    "convert it there first"
                )
            array = self._cupy.asarray(array, dtype, order="C")
        return Buffer(array, array.data.ptr, array.dtype, array.shape)

    def publish(self, buffer: Buffer) -> Any:
        memory: Any = buffer.owner
        return self._cupy.ndarray(
            buffer.shape, buffer.dtype, memory + (buffer.address - memory.ptr)
        )

    @contextlib.contextmanager
    def _selected(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise DeviceError(
                "CUDA cannot be used in a child that was forked after its parent used it; start "
                "the process with multiprocessing's 'spawn' method"
            )
        cuda = self._cupy.cuda
        try:
            with cuda.Device(self._number):
                yield
        except (MemoryError, cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
            if getattr(error, "status", _OUT_OF_MEMORY) != _OUT_OF_MEMORY:
                raise
            raise OutOfMemoryError(
                f"GPU {self._number} is full ({error}); use a smaller batch, or free other arrays"
            ) from None

    def _copy(self, target: int, source: int, count: int) -> None:
        cuda = self._cupy.cuda
        with self._selected():
            stream = cuda.get_current_stream().ptr
            if count:
                cuda.runtime.memcpyAsync(target, source, count, cuda.runtime.memcpyDefault, stream)

    def _loaded(self, code: Code) -> tuple[Any, int]:
        """The kernel, and the bytes of shared memory that it needs."""
        if found := self._kernels.get(code):
            return found
        with no_fork:
            binary = compiled(code, self._capability)
        module = self._cupy.RawModule(path=binary.metadata_group[f"{code.name}.cubin"])
        kernel = module.get_function(binary.metadata.name)
        kernel.max_dynamic_shared_size_bytes = binary.metadata.shared
        return self._kernels.setdefault(code, (kernel, binary.metadata.shared))

    def _start(self, loaded: tuple[Any, int], launch: Launch) -> None:
        kernel, shared = loaded
        arguments = [
            np.uint64(each.address) if isinstance(each, Buffer) else np.int32(each)
            for each in launch.arguments
        ]
        threads = 32 * launch.code.warps
        kernel((launch.programs,), (threads,), (*arguments, *_NO_SCRATCH), shared_mem=shared)

    def _replay(self, graph: Any) -> None:
        with self._selected():
            graph.launch()
