"""From a file to a GraphDef's nodes, and the order in which to build them."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError, Message
from tensorboard.compat.proto import graph_pb2

from tfconv.graph.errors import ArgumentTypeError
from tfconv.interop.errors import InvalidModelError
from tfconv.interop.limits import LARGEST_MESSAGE

# A path, a serialised GraphDef, or a message of tensorboard's class or of TensorFlow's.
Source: TypeAlias = str | os.PathLike[str] | bytes | Message


def read_nodes(source: Source) -> dict[str, Any]:
    """The NodeDefs by name."""
    graph, what = _read_graph(source)
    nodes: dict[str, Any] = {}
    # Files of other formats often parse, as a graph with no nodes or with blank ones.
    if not graph.node or not all(node.name and node.op for node in graph.node):
        raise _not_a_graph(what)
    for node in graph.node:
        if node.name in nodes or ":" in node.name:
            raise InvalidModelError(f"{what} has a repeated or illegal node name: {node.name!r}")
        nodes[node.name] = node
    return nodes


def tensor_name(reference: str) -> str:
    """A node's first output goes by the node's name."""
    return reference.removesuffix(":0")


def producer(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]


def data_inputs(node: Any) -> list[str]:
    """Control inputs only order side effects, which a frozen graph does not have."""
    return [tensor_name(each) for each in node.input if not each.startswith("^")]


def in_build_order(
    nodes: Mapping[str, Any], outputs: Iterable[str], given: Container[str]
) -> list[Any]:
    """The nodes that `outputs` need, each after its inputs, not going past the tensors `given`."""
    order: list[Any] = []
    finished: dict[str, bool] = {}
    stack = [(producer(name), False) for name in outputs if name not in given][::-1]
    while stack:
        name, inputs_done = stack.pop()
        if inputs_done:
            finished[name] = True
            order.append(nodes[name])
        elif name not in finished:
            finished[name] = False
            stack.append((name, True))
            for each in reversed(data_inputs(nodes[name])):
                if each in given:
                    continue
                if producer(each) not in nodes:
                    raise InvalidModelError(
                        f"node {name!r} reads {each!r}, which the graph lacks; is it truncated?"
                    )
                stack.append((producer(each), False))
        elif not finished[name]:
            raise InvalidModelError(f"the graph has a cycle through node {name!r}")
    return order


def _read_graph(source: Source) -> tuple[Any, str]:
    if isinstance(source, graph_pb2.GraphDef):
        return source, "the message"
    if isinstance(source, Message) and source.DESCRIPTOR.name == "GraphDef":
        data, what = source.SerializeToString(), "the message"
    elif isinstance(source, bytes):
        data, what = source, "the data"
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        if path.is_dir() or path.stat().st_size > LARGEST_MESSAGE:
            raise _not_a_graph(str(path))
        data, what = path.read_bytes(), str(path)
    else:
        raise ArgumentTypeError(
            f"graphdef.load takes a path, bytes or a GraphDef, not a {type(source).__name__}"
        )
    try:
        return graph_pb2.GraphDef.FromString(data), what
    except (DecodeError, UnicodeDecodeError):
        raise _not_a_graph(what) from None


def _not_a_graph(what: str) -> InvalidModelError:
    return InvalidModelError(
        f"{what} is truncated or is not a binary GraphDef; a SavedModel or a Keras file must be "
        "frozen into one first"
    )
