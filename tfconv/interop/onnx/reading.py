"""From a file to a model message whose structure can be walked."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from tfconv.graph.errors import ArgumentTypeError
from tfconv.interop.errors import InvalidModelError, UnsupportedError
from tfconv.interop.limits import LARGEST_MESSAGE
from tfconv.interop.onnx.outline import parse_outline

# Protobuf's parser stops about here, but a message that was built in memory may go deeper.
_DEEPEST_GRAPH = 32

Source = str | os.PathLike[str] | bytes | onnx.ModelProto


def read_model(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and its file if it has one."""
    if isinstance(source, onnx.ModelProto):
        return checked(source, "the ModelProto"), None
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


def all_nodes(
    graph: onnx.GraphProto | onnx.FunctionProto, depth: int = 0
) -> Iterator[onnx.NodeProto]:
    """Those of nested graphs too."""
    if depth > _DEEPEST_GRAPH:
        raise UnsupportedError(f"the model's graphs are nested more than {_DEEPEST_GRAPH} deep")
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g, depth + 1)
            for nested in attribute.graphs:
                yield from all_nodes(nested, depth + 1)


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
    return checked(model, what)


def checked(model: onnx.ModelProto, what: str) -> onnx.ModelProto:
    # A file cut between two fields still parses, as do some files of other formats.
    if not model.graph.output or not model.opset_import:
        missing = "operator set" if model.graph.output else "graph outputs"
        raise InvalidModelError(f"{what} is truncated or is not an ONNX model: it has no {missing}")
    if not all(isinstance(name, str) for name in _names(model)):
        raise InvalidModelError(f"{what} is damaged: a name in it is not UTF-8")
    return model
