"""From tensors to a GraphDef."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from tensorboard.compat.proto import graph_pb2

from tfconv.files import PathLike, as_path, replacing
from tfconv.graph.errors import ArgumentTypeError
from tfconv.graph.names import UniqueNames
from tfconv.graph.nesting import flatten
from tfconv.graph.spec import is_known
from tfconv.graph.tensor import Node, Tensor, node_of, ordered
from tfconv.interop.errors import UnsupportedError
from tfconv.interop.freezing import frozen_values
from tfconv.interop.graphdef.export_rules import closer_to_native
from tfconv.interop.graphdef.messages import attribute_message
from tfconv.interop.graphdef.native import Alias, Native, native_constant, native_identity
from tfconv.interop.limits import LARGEST_MESSAGE
from tfconv.ops.sources import Placeholder
from tfconv.session import Session

# TensorFlow 2.0's GraphDef version. In a graph without one, a scalar placeholder takes any shape.
_PRODUCER = 119


def as_graph_def(fetches: Any, session: Session | None = None) -> Any:
    """A frozen GraphDef that computes `fetches`: a tensor, or lists, tuples and dicts of them.

    Its nodes are named by `tensor.name`. Variables become constants that hold their values in
    `session`. The message is of tensorboard's class, which serialises as TensorFlow's does.
    """
    roots = [_checked_node(fetch) for fetch in flatten(fetches)]
    nodes = ordered(roots)
    placeholders = [node for node in nodes if isinstance(node.op, Placeholder)]
    values = frozen_values(nodes, session, "as_graph_def")
    writer = _Writer([*roots, *placeholders, *nodes], {v.node: a for v, a in values.items()})
    return writer.write([*placeholders, *roots])


def save(path: PathLike, fetches: Any, session: Session | None = None) -> None:
    """Writes `as_graph_def(fetches, session)`. A failure leaves an existing file as it was."""
    path = as_path(path, "graphdef.save: path")
    contents = as_graph_def(fetches, session).SerializeToString()
    with replacing(path) as file:
        file.write(contents)


def _checked_node(fetch: object) -> Node:
    if not isinstance(fetch, Tensor | Node):
        raise ArgumentTypeError(
            f"as_graph_def: fetches must be tensors, or lists, tuples or dicts of them, "
            f"not a {type(fetch).__name__}"
        )
    return node_of(fetch)


def _legal(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_.>/-]", "_", name)
    return name if re.match(r"[A-Za-z0-9.]", name) else f"n{name}"


class _Writer:
    """Rewrites each node until it is one of TensorFlow's, and then does so for what that reads."""

    def __init__(self, named: Iterable[Node], values: Mapping[Node, np.ndarray]) -> None:
        self._values = values
        self._unique = UniqueNames()
        self._names: dict[Node, str] = {}
        # A name that is legal and free is never taken by another node's substitute.
        owners: dict[str, Node] = {}
        nodes = list(dict.fromkeys(named))
        for node in nodes:
            if _legal(node.name) == node.name and owners.setdefault(node.name, node) is node:
                self._names[node] = self._unique.claim(node.name)
        for node in nodes:
            if node not in self._names:
                self._names[node] = self._unique.claim(_legal(node.name))
        self._own = frozenset(nodes)
        self._refused: dict[str, str] = {}
        self._bytes = 0

    def write(self, roots: Sequence[Node]) -> Any:
        graph = graph_pb2.GraphDef(versions={"producer": _PRODUCER})
        seen: set[Node] = set()
        # Each node, the name of the user's node that it serves, and its native form once known.
        stack: list[tuple[Node, str, Node | None]] = [(root, "", None) for root in roots[::-1]]
        while stack:
            node, scope, native = stack.pop()
            if node in seen and native is None:
                continue
            seen.add(node)
            if node in self._own:
                scope = self._names[node]
            try:
                if native:
                    self._add(graph, node, native, scope)
                    continue
                native = self._native(node)
                stack.append((node, scope, native))
            except UnsupportedError as error:
                self._refused.setdefault(str(error), scope)
            stack += [(source, scope, None) for source in reversed(_sources(native or node))]
        if self._refused:
            listed = "".join(f"\n  {what}, at {name!r}" for what, name in self._refused.items())
            raise UnsupportedError(f"as_graph_def cannot export:{listed}")
        return graph

    def _native(self, node: Node) -> Node:
        if node in self._values:
            return native_constant(self._values[node]).node
        while not isinstance(node.op, Native):
            spec = node.specs[0] if node.specs else None
            if node not in self._own and spec and spec.dtype.kind == "i" and is_known(spec.values):
                # The rewrites' own size arithmetic is done here where it can be.
                return native_constant(spec.entries().astype(spec.dtype)).node
            result = closer_to_native(node)
            is_borrowed = result.node in self._own or isinstance(result.op, Alias)
            node = (native_identity(result) if is_borrowed else result).node
        return node

    def _add(self, graph: Any, node: Node, native: Node, scope: str) -> None:
        assert isinstance(native.op, Native)
        if node not in self._names:
            self._names[node] = self._unique.claim(f"{scope}/{native.op.op_type}")
        if native.op.op_type == "Const":
            self._bytes += native.specs[0].nbytes
            if self._bytes > LARGEST_MESSAGE:
                raise UnsupportedError("constants of over 2 GiB in all (no GraphDef holds more)")
        attributes = {key: attribute_message(value) for key, value in native.op.attributes.items()}
        if not self._refused:
            inputs = [self._names[source] for source in _sources(native)]
            name = self._names[node]
            graph.node.add(name=name, op=native.op.op_type, input=inputs, attr=attributes)


def _sources(node: Node) -> list[Node]:
    sources = []
    for tensor in node.inputs:
        source = tensor.node
        while isinstance(source.op, Alias):
            source = source.op.target.node
        sources.append(source)
    return sources
