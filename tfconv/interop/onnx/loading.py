"""Building the graph of an ONNX model."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np
import onnx
from onnx import helper

import tfconv as tc
from tfconv.graph.arrays import as_array
from tfconv.graph.snapshot import Snapshot
from tfconv.graph.spec import Shape, compatible, is_known
from tfconv.graph.tensor import Tensor, apply, ordered
from tfconv.interop.errors import MALFORMED, InvalidModelError, UnsupportedError
from tfconv.interop.limits import check_possible
from tfconv.interop.onnx import reading, support
from tfconv.interop.onnx.arrays import ArrayReader, dtype_of
from tfconv.interop.onnx.importers import CONVERTERS
from tfconv.interop.onnx.importers.call import Call
from tfconv.interop.onnx.parameters import Use, parameter_uses
from tfconv.ops.sources import Constant, TensorLike


class NotConstantError(UnsupportedError):
    """A value that decides the graph's structure depends on the model's inputs."""

    # The names of those inputs.
    inputs: tuple[str, ...] = ()


@attrs.frozen(eq=False)
class Model:
    """A loaded model's tensors, by their names in the file."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    # Every value: inputs, weights and the results of all nodes.
    tensors: dict[str, Tensor] = attrs.field(repr=False)
    variables: dict[str, Tensor] = attrs.field(repr=False)


def load(
    path_or_model: reading.Source,
    trainable: bool = False,
    inputs: Mapping[str, TensorLike] | None = None,
) -> Model:
    """Builds the graph of an ONNX model. Nothing runs.

    Args:
        path_or_model: a path, the bytes of a file, or an `onnx.ModelProto`.
        trainable: makes variables of weights, biases and the scales and offsets of normalisations.
        inputs: tensors or arrays to take the place of the model's inputs, by name.
    """
    if not isinstance(inputs, Mapping | None):
        raise tc.ArgumentTypeError("onnx.load: inputs must map names to tensors, as in {'x': x}")
    model, path = reading.read_model(path_or_model)
    model, opset = support.supported(model)
    uses = parameter_uses(model.graph) if trainable else {}
    return _Importer(opset, ArrayReader(path), uses).model(model.graph, inputs or {})


def required_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older models also list their weights as inputs."""
    weights = {each.name for each in graph.initializer}
    return [each for each in graph.input if each.name not in weights]


class _Importer:
    """The state of one `load`. It is the `Context` of every converter."""

    def __init__(self, opset: int, arrays: ArrayReader, uses: Mapping[Use, str]) -> None:
        self.opset, self._arrays, self._uses = opset, arrays, uses
        self._scope: ChainMap[str, Tensor] = ChainMap()
        self._placeholders: dict[Tensor, str] = {}
        self._variables: dict[str, Tensor] = {}

    def model(self, graph: onnx.GraphProto, given: Mapping[str, TensorLike]) -> Model:
        _check_distinct(each.name for each in graph.input)
        declared = {each.name: each for each in graph.input}
        required = [each.name for each in required_inputs(graph)]
        if unknown := [name for name in given if name not in declared]:
            raise tc.ArgumentError(
                f"onnx.load: the model has no input {unknown[0]!r}; it has {required}"
            )
        inputs = {
            name: self._input(declared[name], given.get(name)) for name in (*required, *given)
        }
        self._scope.update(inputs)
        names = [each.name for each in graph.output]
        outputs = dict(zip(names, self._build(graph), strict=True))
        return Model(inputs, outputs, {**self._scope, **self._variables}, self._variables)

    def constant(self, tensor: onnx.TensorProto) -> Tensor:
        # `tc.constant` would copy the array, which nothing else refers to.
        snapshot = Snapshot(self._arrays.read(tensor))
        return apply(Constant(snapshot), name=_node_name(tensor.name)).output()

    def value(self, tensor: Tensor, what: str) -> np.ndarray:
        if is_known(tensor.spec.values):
            return tensor.spec.entries().astype(tensor.dtype)
        sources = (node.output() for node in ordered([tensor.node]))
        names = tuple(self._placeholders[each] for each in sources if each in self._placeholders)
        advice = f"; it depends on {list(names)}, which inputs= can fix" if names else ""
        error = NotConstantError(f"{what} must be known when the model is loaded{advice}")
        error.inputs = names
        raise error

    def branch(self, graph: onnx.GraphProto) -> list[Tensor]:
        self._scope = self._scope.new_child()
        results = self._build(graph)
        self._scope = self._scope.parents
        return results

    def _input(self, declared: onnx.ValueInfoProto, given: TensorLike | None) -> Tensor:
        what = f"input {declared.name!r}"
        if declared.type.WhichOneof("value") not in ("tensor_type", None):
            raise UnsupportedError(f"{what} is not a plain tensor")
        dtype = dtype_of(declared.type.tensor_type.elem_type, what)
        shape = _declared_shape(declared.type.tensor_type)
        if given is None:
            if shape is None:
                raise UnsupportedError(f"{what} has no rank; give a placeholder for it in inputs=")
            placeholder = tc.placeholder(dtype, shape, _node_name(declared.name))
            check_possible(placeholder.spec, what)
            self._placeholders[placeholder] = declared.name
            return placeholder
        if not isinstance(given, Tensor):
            given = tc.constant(as_array(given, f"onnx.load: {what}"), dtype)
        if given.dtype != dtype:
            raise tc.DTypeError(f"onnx.load: {what} is {dtype}, unlike {given!r}; use tc.cast")
        if shape is not None and not compatible(shape, given.spec.shape):
            raise tc.ShapeError(f"onnx.load: {what} has shape {list(shape)}, unlike {given!r}")
        return given

    def _build(self, graph: onnx.GraphProto) -> list[Tensor]:
        if graph.sparse_initializer:
            raise UnsupportedError("the model has sparse weights, which tfconv lacks")
        _check_distinct(each.name for each in graph.initializer)
        own = self._scope.maps[0]
        for weight in graph.initializer:
            if weight.name not in own:
                own[weight.name] = self.constant(weight)
        for node in graph.node:
            for name, result in zip(node.output, self._convert(node), strict=False):
                if name in own:
                    raise InvalidModelError(f"the model defines {name!r} twice")
                if name:
                    own[name] = result
        return [self._find(each.name, "the model's output") for each in graph.output]

    def _find(self, name: str, reader: str) -> Tensor:
        if name not in self._scope:
            raise InvalidModelError(
                f"{reader} reads {name!r}, which nothing before it defines; "
                "the model is damaged, has a cycle, or has its nodes out of order"
            )
        return self._scope[name]

    def _operand(self, node: onnx.NodeProto, index: int) -> Tensor | None:
        if not node.input[index]:
            return None
        tensor = self._find(node.input[index], "it")
        name = self._uses.get((node.output[0], index))
        if name is None or type(tensor.op) is not Constant:
            return tensor
        if name not in self._variables:
            self._variables[name] = tc.variable(tensor, _node_name(name))
        return self._variables[name]

    def _convert(self, node: onnx.NodeProto) -> list[Tensor]:
        try:
            support.check_node(node, self.opset)
            operands = [self._operand(node, index) for index in range(len(node.input))]
            call = Call(self, operands, _attributes(node, self.opset), len(node.output))
            with tc.name_scope(_node_name(node.name or node.output[0])):
                results = CONVERTERS[node.op_type](call)
            results = [results] if isinstance(results, Tensor) else results
            for result in results:
                check_possible(result.spec, "its result")
            if lacking := [name for name in node.output[len(results) :] if name]:
                raise UnsupportedError(f"tfconv cannot compute its outputs {lacking}")
        except tc.Error as error:
            error.args = (f"{support.describe(node)}: {error}",)
            raise
        except MALFORMED as error:
            raise InvalidModelError(
                f"{support.describe(node)}: its operands and attributes do not fit ({error!r})"
            ) from error
        return results


def _check_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InvalidModelError(f"the model defines {name!r} twice")


def _attributes(node: onnx.NodeProto, opset: int) -> dict[str, Any]:
    """With the defaults of the op's version, and with text decoded."""
    schema = support.schema(node.op_type, opset)
    defaults = [each.default_value for each in schema.attributes.values()] if schema else []
    values = {
        each.name: helper.get_attribute_value(each)
        for each in (*defaults, *node.attribute)
        if each.name
    }
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def _declared_shape(declared: onnx.TypeProto.Tensor) -> Shape | None:
    if not declared.HasField("shape"):
        return None
    # Some exporters write -1 for a dynamic axis.
    return tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None
        for axis in declared.shape.dim
    )


def _node_name(name: str) -> str:
    return name.replace(":", "_") or "unnamed"
