"""From a frozen GraphDef to tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs

from tfconv.graph.errors import ArgumentError, ArgumentTypeError, Error, OutOfMemoryError
from tfconv.graph.tensor import Tensor, renamed
from tfconv.interop.errors import MALFORMED, InvalidModelError, UnsupportedError
from tfconv.interop.graphdef import import_arrays, import_layers, import_math
from tfconv.interop.graphdef.operands import Attributes
from tfconv.interop.graphdef.reading import (
    Source,
    data_inputs,
    in_build_order,
    producer,
    read_nodes,
    tensor_name,
)
from tfconv.interop.limits import check_possible
from tfconv.ops.array import as_tensor
from tfconv.ops.shaping import identity
from tfconv.ops.sources import TensorLike, constant

RULES = import_arrays.RULES | import_layers.RULES | import_math.RULES

_VARIABLE_OPS = frozenset({"ReadVariableOp", "VarHandleOp", "Variable", "VariableV2"})
_NEVER_OUTPUTS = frozenset({"Assert", "NoOp"})
_SOURCES = frozenset({"Const", "Placeholder"})
# The attribute that counts the outputs of each op that has as many as it asks for.
_OUTPUT_COUNTS = {"Split": "num_split", "Unpack": "num"}
_MOST_UNREAD_OUTPUTS = 2**14


@attrs.frozen(eq=False)
class FrozenGraph:
    """Tensors by the names of their nodes. A node's later outputs are "name:1" and so on."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    tensors: dict[str, Tensor] = attrs.field(repr=False)


def load(
    source: Source,
    inputs: Mapping[str, TensorLike] | None = None,
    outputs: Sequence[str] | None = None,
) -> FrozenGraph:
    """Builds a frozen graph, given as a path, as bytes or as a GraphDef message.

    Args:
        inputs: tensors or arrays to stand for the graph's placeholders, or any others, by name.
        outputs: the names of the tensors to build. By default, those that no node reads.
    """
    if isinstance(outputs, str) or not isinstance(inputs, Mapping | None):
        raise ArgumentTypeError("graphdef.load: inputs is a dict by name, outputs a list of names")
    nodes = read_nodes(source)
    given = {_checked_name(name, nodes, "inputs"): value for name, value in (inputs or {}).items()}
    wanted = [_checked_name(name, nodes, "outputs") for name in outputs or _final_nodes(nodes)]
    order = in_build_order(nodes, wanted, given)
    _check_supported(order)
    _check_output_counts(order, sum(len(node.input) for node in nodes.values()))
    tensors = {name: _given(nodes[producer(name)], name, value) for name, value in given.items()}
    for node in order:
        for name, tensor in _build(node, tensors).items():
            tensors.setdefault(name, tensor)
    placeholders = [node.name for node in order if node.op == "Placeholder"]
    return FrozenGraph(
        {name: tensors[name] for name in (*given, *placeholders)},
        {name: _output(tensors, name) for name in wanted},
        tensors,
    )


def _checked_name(name: str, nodes: Collection[str], what: str) -> str:
    if not isinstance(name, str) or producer(name) not in nodes:
        raise ArgumentError(f"graphdef.load: {what} names {name!r}, but the graph has no such node")
    return tensor_name(name)


def _final_nodes(nodes: Mapping[str, Any]) -> list[str]:
    """Freezing leaves unused constants behind, so those count only if nothing else does."""
    read = {producer(each) for node in nodes.values() for each in node.input}
    final = [
        name for name, node in nodes.items() if name not in read and node.op not in _NEVER_OUTPUTS
    ]
    if not final:
        in_build_order(nodes, nodes, ())  # It names the cycle, which is the usual cause.
        raise InvalidModelError("the graph has no node that is not read by another; give outputs=")
    return [name for name in final if nodes[name].op not in _SOURCES] or final


def _check_supported(nodes: Sequence[Any]) -> None:
    missing = {node.op: node.name for node in reversed(nodes) if node.op not in RULES}
    if missing:
        listed = "".join(f"\n  {op}, at {name!r}" for op, name in sorted(missing.items()))
        advice = (
            "leave them out with inputs= and outputs="
            if _VARIABLE_OPS.isdisjoint(missing)
            else "it has variables, so freeze it first"
        )
        raise UnsupportedError(f"the graph has ops that tfconv lacks ({advice}):{listed}")


def _check_output_counts(nodes: Sequence[Any], reads: int) -> None:
    """A few bytes can ask for any number of outputs, but it takes more to read each."""
    left = reads + _MOST_UNREAD_OUTPUTS
    for node in nodes:
        if (name := _OUTPUT_COUNTS.get(node.op)) and name in node.attr:
            count = node.attr[name].i
            left -= count
            if count < 0 or left < 0 or node.attr[name].WhichOneof("value") != "i":
                raise InvalidModelError(
                    f"node {node.name!r} ({node.op}) has {name} {count}; that must be a count, and "
                    f"a graph can have at most {_MOST_UNREAD_OUTPUTS} outputs that nothing reads"
                )


def _given(node: Any, name: str, value: TensorLike) -> Tensor:
    if node.op == "Placeholder" and not isinstance(value, Tensor):
        return constant(value, Attributes(node)["dtype"])
    return as_tensor(value, f"graphdef.load: inputs[{name!r}]")


def _output(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        raise UnsupportedError(f"{name!r} is not among the outputs that tfconv has for that node")
    return tensors[name]


def _build(node: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    where = f"node {node.name!r} ({node.op})"
    try:
        operands = [_output(tensors, name) for name in data_inputs(node)]
        results = RULES[node.op](Attributes(node), *operands)
        if not isinstance(results, Tensor):
            return {tensor_name(f"{node.name}:{i}"): each for i, each in enumerate(results)}
        check_possible(results.spec, "its result")
        # A tensor of its own for each node, so that feeding one leaves the others alone.
        is_operand = any(results is operand for operand in operands)
        return {node.name: (identity if is_operand else renamed)(results, node.name)}
    except (UnsupportedError, OutOfMemoryError) as error:
        raise type(error)(f"{where}: {error}") from None
    except (Error, *MALFORMED) as error:
        raise InvalidModelError(f"{where} is not valid: {error}") from error
