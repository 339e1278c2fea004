"""Inlining a model's local functions, unless the result would be too large."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import checker, inliner

from tfconv.interop.errors import InvalidModelError, UnsupportedError
from tfconv.interop.limits import LARGEST_MESSAGE
from tfconv.interop.onnx.reading import all_nodes, checked

# Forty functions that each call the next twice fit in 3 KiB, and stand for 10^12 nodes.
_MOST_INLINED_NODES = 250_000


class _Size(NamedTuple):
    nodes: int
    bytes: int


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.functions:
        return model
    sizes = _function_sizes(model.functions)
    _checked_size([node for node in all_nodes(model.graph) if _callee(node) in sizes], sizes)
    try:
        result = inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, DecodeError, checker.ValidationError) as error:
        raise InvalidModelError(f"the model's functions cannot be inlined: {error}") from None
    return checked(result, "the model")


def _function_sizes(functions: Iterable[onnx.FunctionProto]) -> dict[str, _Size]:
    named: dict[str, onnx.FunctionProto] = {}
    for function in functions:
        if (key := _key(function.domain, function.name, function.overload)) in named:
            raise InvalidModelError(f"the model defines the function {key!r} twice")
        named[key] = function
    callees = {key: named.keys() & map(_callee, all_nodes(each)) for key, each in named.items()}
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        raise InvalidModelError(f"the function {error.args[1][0]!r} calls itself") from None
    sizes: dict[str, _Size] = {}
    for key in order:
        body = _checked_size(all_nodes(named[key]), sizes)
        defaults = named[key].attribute_proto
        _refuse_graphs(defaults)
        repeated = body.nodes * sum(each.ByteSize() for each in defaults)
        sizes[key] = _Size(body.nodes, body.bytes + repeated)
    return sizes


def _checked_size(nodes: Iterable[onnx.NodeProto], sizes: Mapping[str, _Size]) -> _Size:
    """An upper bound: each node of a body may repeat the names and attributes of its call."""
    count = total = 0
    for node in nodes:
        body = sizes.get(_callee(node))
        count += 1 + (body.nodes if body else 0)
        total += node.ByteSize()
        if body:
            _refuse_graphs(node.attribute)
            total += body.bytes + body.nodes * node.ByteSize()
    if count > _MOST_INLINED_NODES or total > LARGEST_MESSAGE:
        raise UnsupportedError(
            f"the model's functions expand to more than {_MOST_INLINED_NODES} nodes or 2 GiB"
        )
    return _Size(count, total)


def _refuse_graphs(arguments: Iterable[onnx.AttributeProto]) -> None:
    """A graph that is passed to a function would escape the count of nodes."""
    if any(each.HasField("g") or each.graphs for each in arguments):
        raise UnsupportedError("a function of the model takes a graph as an attribute")


def _callee(node: onnx.NodeProto) -> str:
    return _key(node.domain, node.op_type, node.overload)


def _key(domain: str, name: str, overload: str) -> str:
    """As the inliner tells functions apart."""
    return f"{'' if domain == 'ai.onnx' else domain}::{name}{overload and f'::{overload}'}"
