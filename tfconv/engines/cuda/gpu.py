"""A real GPU, through CuPy. Work goes to the calling thread's current CuPy stream."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from tfconv.engines.cuda.compiler import all_compiled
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
_NO_SCRATCH = 0, 0

P = ParamSpec("P")
T = TypeVar("T")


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


def _on_device(method: Callable[Concatenate[Gpu, P], T]) -> Callable[Concatenate[Gpu, P], T]:
    """Runs it with the GPU current. A context manager would cost as much as a launch."""

    def selecting(gpu: Gpu, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        if os.getpid() != gpu._process:
            raise DeviceError(
                "CUDA cannot be used in a child that was forked after its parent used it; start "
                "the process with multiprocessing's 'spawn' method"
            )
        cuda = gpu._cupy.cuda
        try:
            if cuda.runtime.getDevice() == gpu._number:
                return method(gpu, *arguments, **keywords)
            with cuda.Device(gpu._number):
                return method(gpu, *arguments, **keywords)
        except (MemoryError, cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
            if getattr(error, "status", _OUT_OF_MEMORY) != _OUT_OF_MEMORY:
                raise
            raise OutOfMemoryError(
                f"GPU {gpu._number} is full ({error}); use a smaller batch, or free other arrays"
            ) from None

    return selecting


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
        # Each with the bytes of shared memory that it needs. CuPy never unloads one.
        self._kernels: dict[Code, tuple[Any, int]] = {}

    @_on_device
    def allocate(self, spec: Spec) -> Buffer:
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

    @_on_device
    def launch(self, launch: Launch) -> None:
        if launch.code not in self._kernels:
            self._load({launch.code})
        kernel, shared = self._kernels[launch.code]
        # CuPy passes a Python int as 64 bits.
        arguments = [each if isinstance(each, int) else each.address for each in launch.arguments]
        threads = 32 * launch.code.warps
        kernel((launch.programs,), (threads,), (*arguments, *_NO_SCRATCH), shared_mem=shared)

    @_on_device
    def capture(self, launches: Sequence[Launch]) -> Callable[[], object]:
        self._load({launch.code for launch in launches})
        with self._cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                for launch in launches:
                    self.launch(launch)
            finally:
                graph = stream.end_capture()
        return functools.partial(self._replay, graph)

    @_on_device
    def wait(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()

    def holds(self, value: object) -> bool:
        if isinstance(value, self._cupy.ndarray):
            return True
        locate = getattr(value, "__dlpack_device__", None)
        return locate is not None and locate()[0] in (_DLPACK_CUDA, _DLPACK_MANAGED)

    def adopt(self, value: Any, dtype: np.dtype | None, what: str) -> Buffer:
        is_ready = (
            isinstance(value, self._cupy.ndarray)
            and value.dtype is dtype
            and value.flags.c_contiguous
            and value.data.device_id == self._number
        )
        array = value if is_ready else self._converted(value, dtype, what)
        return Buffer(array, array.data.ptr, array.dtype, array.shape)

    def publish(self, buffer: Buffer) -> Any:
        memory: Any = buffer.owner
        return self._cupy.ndarray(
            buffer.shape, buffer.dtype, memory + (buffer.address - memory.ptr)
        )

    @_on_device
    def _converted(self, value: object, dtype: np.dtype | None, what: str) -> Any:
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
        return self._cupy.asarray(array, dtype, order="C")

    @_on_device
    def _copy(self, target: int, source: int, count: int) -> None:
        cuda = self._cupy.cuda
        if count:
            stream = cuda.get_current_stream().ptr
            cuda.runtime.memcpyAsync(target, source, count, cuda.runtime.memcpyDefault, stream)

    def _load(self, codes: set[Code]) -> None:
        missing = list(codes - self._kernels.keys())
        with no_fork:
            binaries = all_compiled(missing, self._capability)
        for code, binary in zip(missing, binaries, strict=True):
            module = self._cupy.RawModule(path=binary.metadata_group[f"{code.name}.cubin"])
            kernel = module.get_function(binary.metadata.name)
            kernel.max_dynamic_shared_size_bytes = binary.metadata.shared
            self._kernels.setdefault(code, (kernel, binary.metadata.shared))

    @_on_device
    def _replay(self, graph: Any) -> None:
        graph.launch()
