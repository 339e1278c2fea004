"""From a file to a model message, and from its messages to dtypes and arrays."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from tfconv.graph.errors import ArgumentTypeError
from tfconv.graph.memory import memory_limit, out_of_memory
from tfconv.interop.errors import InvalidModelError, UnsupportedError
from tfconv.interop.onnx.outline import parse_outline

# Protocol buffers cannot be larger; bigger models keep their weights in other files.
LARGEST_MESSAGE = 2**31 - 1

_DTYPES: dict[int, np.dtype] = {
    helper.np_dtype_to_tensor_dtype(dtype): dtype
    for dtype in map(
        np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
    )
}

Source = str | os.PathLike[str] | bytes | onnx.ModelProto


def read_model(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and its file if it has one."""
    if isinstance(source, onnx.ModelProto):
        return _complete(source, "the ModelProto"), None
    if isinstance(source, bytes):
        return _parse(source, "the data"), None
    if not isinstance(source, str | os.PathLike):
        raise ArgumentTypeError(
            f"onnx.load takes a path, bytes or an onnx.ModelProto, not a {type(source).__name__}"
        )
    path = Path(source)
    if (size := path.stat().st_size) > LARGEST_MESSAGE:
        raise InvalidModelError(f"{path} is not an ONNX model: those are smaller than 2 GiB")
    if not size:  # Empty files and pipes cannot be mapped.
        return _parse(path.read_bytes(), str(path)), path
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _parse(data, str(path)), path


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


def read_array(tensor: onnx.TensorProto, model_path: Path | None) -> np.ndarray:
    """The tensor's values, C-ordered, in memory that no one else can write."""
    what = f"tensor {tensor.name!r}"
    dtype = dtype_of(tensor.data_type, what)
    if any(extent < 0 for extent in tensor.dims):
        raise InvalidModelError(f"{what} has a negative extent: {list(tensor.dims)}")
    if (count := math.prod(tensor.dims) * dtype.itemsize) > memory_limit():
        raise out_of_memory(f"{what} has shape {list(tensor.dims)}, and", count)
    try:
        if external_data_helper.uses_external_data(tensor):
            return _read_external(tensor, dtype, model_path)
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, OSError) as error:
        raise InvalidModelError(f"{what} {list(tensor.dims)} cannot be read: {error}") from None


def _read_external(
    tensor: onnx.TensorProto, dtype: np.dtype, model_path: Path | None
) -> np.ndarray:
    """Unlike onnx's reader, it checks sizes before reading and fills the array directly."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if model_path is None:
        raise ValueError(f"its data is in the file {location!r}; load the model by its path")
    path = _data_file(model_path.parent, location) if location else model_path
    count = math.prod(tensor.dims)
    offset, needed = int(entries.get("offset", 0)), count * dtype.itemsize
    if int(entries.get("length", needed)) != needed:
        raise ValueError(f"it takes {needed} bytes, but claims {entries['length']}")
    if not 0 <= offset <= path.stat().st_size - needed:
        raise ValueError(f"{path.name} has no {needed} bytes at offset {offset}; is it truncated?")
    stored = np.fromfile(path, dtype.newbyteorder("<"), count, offset=offset)
    return stored.astype(dtype, copy=False).reshape(tensor.dims)


def _data_file(folder: Path, location: str) -> Path:
    path = Path(os.path.realpath(folder / location))
    if not path.is_relative_to(folder.resolve()):
        raise ValueError(f"its data file {location!r} lies outside the model's folder")
    if not path.is_file():
        raise ValueError(f"its data file {location!r} is missing from {folder}")
    return path


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Those of nested graphs too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g) if attribute.HasField("g") else ()


def _names(model: onnx.ModelProto) -> Iterator[object]:
    """Protobuf gives bytes for any that it cannot decode."""
    graph = model.graph
    yield from (each.domain for each in model.opset_import)
    for values in (graph.input, graph.output, graph.initializer):
        yield from (each.name for each in values)
    for node in all_nodes(graph):
        yield from (node.name, node.domain, node.op_type, *node.input, *node.output)
        yield from (each.name for each in node.attribute)


def _parse(data: bytes | mmap.mmap, what: str) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(data) if isinstance(data, bytes) else parse_outline(data)
    except (DecodeError, UnicodeDecodeError):
        hint = " (it is a Git LFS pointer)" if b"git-lfs" in data[:40] else ""
        raise InvalidModelError(f"{what} is truncated or is not an ONNX model{hint}") from None
    return _complete(model, what)


def _complete(model: onnx.ModelProto, what: str) -> onnx.ModelProto:
    # A file cut between two fields still parses, as do some files of other formats.
    if not model.graph.output or not model.opset_import:
        missing = "operator set" if model.graph.output else "graph outputs"
        raise InvalidModelError(f"{what} is truncated or is not an ONNX model: it has no {missing}")
    if not all(isinstance(name, str) for name in _names(model)):
        raise InvalidModelError(f"{what} is damaged: a name in it is not UTF-8")
    return model
