"""Parsing a model's file without its large weights, so that each of those is copied only once.

Protobuf would copy a weight twice more, into the message and out of it, which for ResNet-50 takes
longer than building the graph.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError, Message

SMALLEST_LEFT_BYTES = 2**14
# The location of a weight that is left in the model's own file. No other file has this name.
MODEL_FILE = "\0"

# Protobuf's wire types, and the bytes that the fixed ones take.
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def parse_outline(data: mmap.mmap) -> onnx.ModelProto:
    """The model, with each large weight marked as external data at its place in the same file."""
    model, whole = onnx.ModelProto(), range(len(data))
    for graph in _merge_except(model, data, whole, onnx.ModelProto.GRAPH_FIELD_NUMBER):
        weights = _merge_except(model.graph, data, graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER)
        for weight in weights:
            tensor = model.graph.initializer.add()
            # As in protobuf, the last of several values counts.
            for raw in _merge_except(tensor, data, weight, tensor.RAW_DATA_FIELD_NUMBER)[-1:]:
                if len(raw) < SMALLEST_LEFT_BYTES or tensor.data_location == tensor.EXTERNAL:
                    tensor.raw_data = data[raw.start : raw.stop]
                else:
                    mark_external(tensor, MODEL_FILE, raw.start, len(raw))
    return model


def mark_external(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def _merge_except(message: Message, data: mmap.mmap, span: range, number: int) -> list[range]:
    """Reads all fields but one into `message`, and returns where the values of that one lie."""
    others, values = [], []
    for key, field, value in _fields(data, span):
        if key == (number, _DELIMITED):
            values.append(value)
        else:
            others.append(data[field.start : field.stop])
    message.MergeFromString(b"".join(others))
    return values


def _fields(data: mmap.mmap, span: range) -> Iterator[tuple[tuple[int, int], range, range]]:
    """Each field's number and wire type, and where all of it, and just its value, lie."""
    start = span.start
    while start < span.stop:
        key, first = _varint(data, start)
        number, wire_type = divmod(key, 8)
        if wire_type == _DELIMITED:
            length, first = _varint(data, first)
        elif wire_type == _VARINT:
            length = _varint(data, first)[1] - first
        else:
            length = _FIXED_BYTES.get(wire_type, span.stop)
        if not number or (end := first + length) > span.stop:
            raise DecodeError
        yield (number, wire_type), range(start, end), range(first, end)
        start = end


def _varint(data: mmap.mmap, start: int) -> tuple[int, int]:
    """The number there, and where it ends."""
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError
