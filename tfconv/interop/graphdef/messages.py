"""Between Python values and the messages inside a GraphDef: dtypes, shapes, arrays, attributes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tensorboard.compat.proto import attr_value_pb2, tensor_pb2, tensor_shape_pb2, types_pb2

from tfconv.graph.spec import Shape, Spec, is_known
from tfconv.interop.errors import InvalidModelError, UnsupportedError
from tfconv.interop.limits import check_storable

# For each dtype, its code and the field that lists its values when they are not stored as bytes.
_STORAGE = {
    np.dtype("bool"): (types_pb2.DT_BOOL, "bool_val"),
    np.dtype("int8"): (types_pb2.DT_INT8, "int_val"),
    np.dtype("int16"): (types_pb2.DT_INT16, "int_val"),
    np.dtype("int32"): (types_pb2.DT_INT32, "int_val"),
    np.dtype("int64"): (types_pb2.DT_INT64, "int64_val"),
    np.dtype("uint8"): (types_pb2.DT_UINT8, "int_val"),
    np.dtype("uint16"): (types_pb2.DT_UINT16, "int_val"),
    np.dtype("uint32"): (types_pb2.DT_UINT32, "uint32_val"),
    np.dtype("uint64"): (types_pb2.DT_UINT64, "uint64_val"),
    np.dtype("float16"): (types_pb2.DT_HALF, "half_val"),
    np.dtype("float32"): (types_pb2.DT_FLOAT, "float_val"),
    np.dtype("float64"): (types_pb2.DT_DOUBLE, "double_val"),
}
_DTYPES = {code: dtype for dtype, (code, _) in _STORAGE.items()}
_SUPPORTED = "bool, integers and float16, 32 and 64"


def type_code(dtype: np.dtype) -> int:
    if dtype not in _STORAGE:
        raise UnsupportedError(f"the dtype {dtype} (only {_SUPPORTED} are written)")
    return int(_STORAGE[dtype][0])


def dtype_of(code: int) -> np.dtype:
    if code in _DTYPES:
        return _DTYPES[code]
    if not code or code not in types_pb2.DataType.values():
        raise InvalidModelError(f"{code} is no valid dtype")
    name = types_pb2.DataType.Name(code)
    raise UnsupportedError(f"the dtype {name} is not supported; tfconv reads {_SUPPORTED}")


def shape_message(shape: Shape) -> Any:
    dims = [{"size": -1 if size is None else size} for size in shape]
    return tensor_shape_pb2.TensorShapeProto(dim=dims)


def shape_of(message: Any) -> Shape | None:
    """None if even the rank is unknown."""
    if message.unknown_rank:
        return None
    return tuple(None if dim.size == -1 else dim.size for dim in message.dim)


def attribute_message(value: Any) -> Any:
    """Sequences are lists of ints. A shape is passed as its message."""
    field: dict[str, Any]
    match value:
        case bool():
            field = {"b": value}
        case int():
            field = {"i": value}
        case str():
            field = {"s": value.encode()}
        case np.dtype():
            field = {"type": type_code(value)}
        case np.ndarray():
            field = {"tensor": _tensor_message(value)}
        case list() | tuple():
            field = {"list": {"i": value}}
        case _:
            field = {"shape": value}
    return attr_value_pb2.AttrValue(**field)


def attribute_value(message: Any) -> Any:
    """A tensor stays a message, for `stored_cells`."""
    match kind := message.WhichOneof("value"):
        case None:
            return None
        case "s":
            return message.s.decode(errors="replace")
        case "type":
            return dtype_of(message.type)
        case "shape":
            return shape_of(message.shape)
        case "list":
            return list(message.list.i)
        case _:
            return getattr(message, kind)


def stored_cells(message: Any) -> tuple[np.ndarray, tuple[int, ...]]:
    """A tensor's leading cells and its shape. The last of those cells repeats to fill the rest."""
    dtype, shape = dtype_of(message.dtype), shape_of(message.tensor_shape)
    if not is_known(shape):
        raise InvalidModelError("its tensor has an unknown rank or extent")
    check_storable(spec := Spec(dtype, shape), "its tensor")
    count, needed = math.prod(shape), spec.nbytes
    if content := message.tensor_content:
        if len(content) != needed:
            raise InvalidModelError(
                f"its tensor {dtype}{list(shape)} takes {needed} bytes, but has {len(content)}"
            )
        if dtype.kind == "b":
            return np.frombuffer(content, np.uint8) != 0, shape
        return np.frombuffer(content, dtype.newbyteorder("<")), shape
    listed = getattr(message, _STORAGE[dtype][1])
    if len(listed) > count:
        raise InvalidModelError(f"its tensor {list(shape)} lists {len(listed)} values")
    # Halves are listed by their bits.
    cells = np.array(list(listed) or [0], np.uint16 if dtype == np.float16 else dtype)
    return cells.view(dtype)[:count], shape


def _tensor_message(array: np.ndarray) -> Any:
    return tensor_pb2.TensorProto(
        dtype=type_code(array.dtype),
        tensor_shape=shape_message(array.shape),
        tensor_content=array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes(),
    )
