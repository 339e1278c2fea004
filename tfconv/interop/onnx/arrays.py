"""From a model's messages to dtypes and arrays."""

from __future__ import annotations

import collections
import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from tfconv.graph.memory import memory_limit, out_of_memory
from tfconv.graph.spec import Spec, known
from tfconv.interop.errors import InvalidModelError, UnsupportedError
from tfconv.interop.limits import check_storable
from tfconv.interop.onnx.outline import MODEL_FILE

# Overlapping weights would let a small file fill the memory.
_MOST_READS_OF_A_FILE = 4

_DTYPES: dict[int, np.dtype] = {
    helper.np_dtype_to_tensor_dtype(dtype): dtype
    for dtype in map(
        np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
    )
}


def dtype_of(element_type: int, what: str) -> np.dtype:
    if element_type in _DTYPES:
        return _DTYPES[element_type]
    if not element_type or element_type not in onnx.TensorProto.DataType.values():
        raise InvalidModelError(f"{what} has no valid element type")
    name = onnx.TensorProto.DataType.Name(element_type).lower()
    raise UnsupportedError(f"{what} is {name}; tfconv has bool, integers and float16, 32 and 64")


def element_type_of(dtype: np.dtype) -> int:
    if dtype not in _DTYPES.values():
        raise UnsupportedError(f"ONNX has no arithmetic on {dtype}")
    return helper.np_dtype_to_tensor_dtype(dtype)


def type_name(dtype: np.dtype) -> str:
    """As schemas spell it."""
    return f"tensor({onnx.TensorProto.DataType.Name(element_type_of(dtype)).lower()})"


class ArrayReader:
    """Reads the tensors of one model, from its messages or from the files that they name."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._external: dict[tuple[Path, int, Spec], np.ndarray] = {}
        self._bytes_read: collections.Counter[Path] = collections.Counter()

    def read(self, tensor: onnx.TensorProto) -> np.ndarray:
        """The tensor's values, C-ordered, in memory that no one else can write."""
        what = f"tensor {tensor.name!r}"
        spec = Spec(dtype_of(tensor.data_type, what), tuple(tensor.dims))
        check_storable(spec, what)
        try:
            if external_data_helper.uses_external_data(tensor):
                array = self._read_external(tensor, spec)
            else:
                array = numpy_helper.to_array(tensor)
        except (ValueError, TypeError, OSError) as error:
            raise InvalidModelError(f"{what} {list(tensor.dims)} cannot be read: {error}") from None
        # Kernels take every bool to be 0 or 1.
        return array.view(np.uint8).astype(bool) if spec.dtype.kind == "b" else array

    def _read_external(self, tensor: onnx.TensorProto, spec: Spec) -> np.ndarray:
        """Unlike onnx's reader, it checks sizes before reading and fills the array directly."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path = self._data_file(entries.get("location", ""))
        offset, needed, size = int(entries.get("offset", 0)), spec.nbytes, path.stat().st_size
        if int(entries.get("length", needed)) != needed:
            raise ValueError(f"it takes {needed} bytes, but claims {entries['length']}")
        if not 0 <= offset <= size - needed:
            raise ValueError(
                f"{path.name} has no {needed} bytes at offset {offset}; is it truncated?"
            )
        if (key := (path, offset, spec)) not in self._external:
            self._bytes_read[path] += needed
            if self._bytes_read[path] > _MOST_READS_OF_A_FILE * size:
                raise ValueError(f"the weights in {path.name} overlap each other many times")
            if (total := self._bytes_read.total()) > memory_limit():
                raise out_of_memory("the model's external data", total)
            shape = known(spec.shape)
            cells = np.fromfile(path, spec.dtype.newbyteorder("<"), math.prod(shape), offset=offset)
            self._external[key] = cells.astype(spec.dtype, copy=False).reshape(shape)
        return self._external[key]

    def _data_file(self, location: str) -> Path:
        if self._model_path is None:
            raise ValueError(f"its data is in the file {location!r}; load the model by its path")
        if location == MODEL_FILE:
            return self._model_path
        folder = self._model_path.parent
        path = Path(os.path.realpath(folder / location))
        if not path.is_relative_to(folder.resolve()):
            raise ValueError(f"its data file {location!r} lies outside the model's folder")
        if not path.is_file():
            raise ValueError(f"its data file {location!r} is missing from {folder}")
        return path
