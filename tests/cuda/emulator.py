"""A stand-in for a GPU: NumPy's memory and Triton's interpreter, with a real one's pitfalls.

Fresh memory holds NaNs, an access outside its buffer fails, and TF32 products lose their low bits.
"""

import ctypes
import dataclasses
import functools
import os
import types

import numpy as np

from tfconv.engines.cuda.compiler import function_of
from tfconv.engines.cuda.device import Buffer
from tfconv.graph.errors import OutOfMemoryError
from tfconv.graph.memory import aligned
from tfconv.ops.functions import FUNCTIONS

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.

import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter

_LIBRARY = {
    **{name: getattr(np, name) for name in ("exp", "log", "log1p", "tanh", "floor", "ceil")},
    **{name: getattr(np, name) for name in ("rint", "fmod", "copysign")},
    **{name: FUNCTIONS[name] for name in ("erf", "erfc")},
    "pow": np.power,
    "sqrt_rn": np.sqrt,
    "div_rn": np.divide,
}


def _on_tiles(function, *tiles):
    tiles = tl.broadcast(*tiles) if len(tiles) == 2 else tiles
    data = np.asarray(function(*(tile.handle.data for tile in tiles)))
    return tl.tensor(interpreter.TensorHandle(data, tiles[0].dtype.scalar), tiles[0].type)


LIBDEVICE = types.SimpleNamespace(
    **{name: functools.partial(_on_tiles, function) for name, function in _LIBRARY.items()}
)


class DeviceArray:
    """What a user's library would hold."""

    def __init__(self, buffer):
        self.buffer, self.shape, self.dtype = buffer, buffer.shape, buffer.dtype
        self.ndim, self.nbytes = buffer.ndim, buffer.nbytes

    def __getitem__(self, index):
        cells = np.frombuffer(ctypes.string_at(self.buffer.address, self.nbytes), self.dtype)
        taken = cells.reshape(self.shape)[index].copy()
        return DeviceArray(Buffer(taken, taken.ctypes.data, taken.dtype, taken.shape))


class _Pointer:
    """What the interpreter asks of a tensor."""

    def __init__(self, address, kind):
        names = {"i": "int", "u": "uint", "fp": "float"}
        prefix = kind.strip("*0123456789")
        self.address, self.dtype = address, names[prefix] + kind.removeprefix(f"*{prefix}")

    def data_ptr(self):
        return self.address

    def _itself(self, *arguments, **keywords):
        return self

    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _itself


class _Builder(interpreter.InterpreterBuilder):
    buffers = ()

    def create_dot(self, a, b, total, precision, *others):
        if precision == ir.INPUT_PRECISION.TF32:
            a, b = (
                interpreter.TensorHandle((x.data.view("i4") & -1 << 13).view("f4"), x.dtype)
                for x in (a, b)
            )
        return super().create_dot(a, b, total, precision, *others)

    def create_splat(self, kind, scalar):
        # The interpreter would give a comparison its operands' dtype.
        return interpreter.TensorHandle(np.full(kind.shape, scalar.data.flat[0]), scalar.dtype)

    def create_masked_load(self, pointers, mask, *others):
        self._check(pointers, mask)
        return super().create_masked_load(pointers, mask, *others)

    def create_masked_store(self, pointers, value, mask, *others):
        self._check(pointers, mask)
        return super().create_masked_store(pointers, value, mask, *others)

    def _check(self, pointers, mask):
        used = pointers.data[mask.data.astype(bool)]
        assert not used.size or any(
            each.address <= used.min() and used.max() < each.address + each.nbytes
            for each in self.buffers
        ), "an access lies outside its buffer"


_builder = interpreter.interpreter_builder
_builder.__class__ = _Builder
# Those checks have no effect outside debugging, but take most of the time.
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)


class Emulator:
    def __init__(self):
        self.codes = {}  # every kernel that has run

    def allocate(self, spec):
        if spec.nbytes > 1 << 30:
            raise OutOfMemoryError("the emulator has no room")
        memory = aligned((max(spec.nbytes, 1),), np.dtype("uint8"))
        memory.fill(0xFF)
        return Buffer(memory, memory.ctypes.data, spec.dtype, spec.shape)

    def write(self, target, source):
        assert target.nbytes == source.nbytes
        address = source.address if isinstance(source, Buffer) else source.ctypes.data
        ctypes.memmove(target.address, address, source.nbytes)

    def read(self, source):
        array = np.empty(source.shape, source.dtype)
        ctypes.memmove(array.ctypes.data, source.address, source.nbytes)
        return array

    def launch(self, launch):
        code, programs, arguments = launch
        if code not in self.codes:
            self.codes[code] = function_of(code, LIBDEVICE)
        buffers = [each for each in arguments if isinstance(each, Buffer)]
        assert all(each.address % 16 == 0 for each in buffers)
        _builder.buffers = buffers
        pointers = map(_Pointer, [each.address for each in buffers], code.signature)
        with np.errstate(all="ignore"):
            self.codes[code][(programs,)](*pointers, *arguments[len(buffers) :])

    def capture(self, launches):
        return lambda: list(map(self.launch, launches))

    def wait(self):
        pass

    def holds(self, value):
        return isinstance(value, DeviceArray)

    def adopt(self, value, dtype, what):
        if dtype is None or dtype == value.dtype:
            return value.buffer
        converted = self.read(value.buffer).astype(dtype, casting="safe")
        return Buffer(converted, converted.ctypes.data, dtype, converted.shape)

    def publish(self, buffer):
        return DeviceArray(buffer)
