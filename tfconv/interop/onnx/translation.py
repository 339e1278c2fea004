"""Turning a graph into ONNX nodes and weights."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from tfconv.graph.errors import ArgumentError
from tfconv.graph.names import UniqueNames
from tfconv.graph.nesting import flatten
from tfconv.graph.spec import is_known
from tfconv.graph.tensor import Tensor
from tfconv.interop.errors import UnsupportedError
from tfconv.interop.onnx.exporters import RULES
from tfconv.interop.onnx.exporters.emitting import OnnxOp
from tfconv.ops.gather import Gather
from tfconv.ops.shaping import Reshape, Transpose
from tfconv.ops.sources import Constant, Placeholder
from tfconv.ops.tables import Table

_ADVICE = dict.fromkeys(("random_uniform", "in_training"), "; build it with training=False")


class Translation:
    """Applies the export rules, without recursion, to whatever the outputs depend on."""

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        variables: Mapping[Tensor, np.ndarray],
    ) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, np.ndarray] = {}
        self._unique = UniqueNames()
        for name in (*inputs, *outputs):
            self._unique.claim(name)
        self._names = {tensor: name for name, tensor in inputs.items()}
        # Tensors whose values are at hand, each with the tensor to name it after. They become
        # weights only when a node reads them, so a filter is stored once, in ONNX's layout.
        self._arrays = {tensor: (array, tensor) for tensor, array in variables.items()}
        self._rewritten: dict[Tensor, Tensor] = {}
        for name, tensor in outputs.items():
            self._translate(tensor)
            if inputs.get(name) is not tensor:
                self.nodes.append(helper.make_node("Identity", [self._name(tensor)], [name]))

    def _translate(self, root: Tensor) -> None:
        # Each tensor comes with the user's tensor that it is a part of.
        stack = [(root, root)]
        while stack:
            tensor, origin = stack[-1]
            if self._is_done(tensor) or self._fold(tensor):
                stack.pop()
            elif pending := [each for each in tensor.node.inputs if not self._is_done(each)]:
                stack += [(each, each) for each in reversed(pending)]
            elif isinstance(tensor.op, OnnxOp):
                self._write(tensor.op, tensor, origin)
            elif tensor not in self._rewritten:
                self._rewritten.update(
                    zip(tensor.node.outputs, _rewrite(tensor, origin), strict=False)
                )
            elif not self._is_done(equal := self._rewritten[tensor]):
                stack.append((equal, origin))
            elif equal in self._arrays:
                self._arrays[tensor] = self._arrays[equal]
            else:
                self._names[tensor] = self._names[equal]

    def _is_done(self, tensor: Tensor) -> bool:
        return tensor in self._names or tensor in self._arrays

    def _fold(self, tensor: Tensor) -> bool:
        """Records the tensor's value, if that takes no arithmetic on weights."""
        op, inputs, spec = tensor.op, tensor.node.inputs, tensor.spec
        source = self._arrays.get(inputs[0]) if inputs else None
        if isinstance(op, Constant):
            self._arrays[tensor] = op.snapshot.array, tensor
        elif is_known(spec.values):
            self._arrays[tensor] = spec.entries().astype(spec.dtype), tensor
        elif source and isinstance(op, Transpose):
            self._arrays[tensor] = source[0].transpose(op.permutation), source[1]
        elif source and isinstance(op, Reshape) and is_known(spec.shape):
            self._arrays[tensor] = source[0].reshape(spec.shape), source[1]
        elif source and isinstance(op, Gather) and is_known(inputs[1].spec.values):
            indices = inputs[1].spec.entries().astype(int)
            self._arrays[tensor] = op.evaluate(source[0], indices)[0], source[1]
        elif source and isinstance(op, Table):
            self._arrays[tensor] = op.evaluate(source[0])[0], tensor
        return tensor in self._arrays

    def _name(self, tensor: Tensor) -> str:
        if tensor not in self._names:
            array, source = self._arrays[tensor]
            self._names[tensor] = name = self._unique.claim(source.name)
            self.weights[name] = array
        return self._names[tensor]

    def _write(self, op: OnnxOp, tensor: Tensor, origin: Tensor) -> None:
        node = tensor.node
        outputs = [self._unique.claim(origin.name) for _ in node.specs]
        inputs = [self._name(each) for each in node.inputs]
        self.nodes.append(
            helper.make_node(op.op_type, inputs, outputs, outputs[0], **op.attributes)
        )
        self._names.update((node.output(index), name) for index, name in enumerate(outputs))


def _rewrite(tensor: Tensor, origin: Tensor) -> list[Tensor]:
    op = tensor.op
    if isinstance(op, Placeholder):
        raise ArgumentError(f"onnx.save: the outputs depend on {tensor!r}; list it in inputs")
    try:
        if type(op) not in RULES:
            raise UnsupportedError(f"ONNX has nothing like {op.kind}{_ADVICE.get(op.kind, '')}")
        results = flatten(RULES[type(op)](op, tensor.node))
        if tensor.index >= len(results):
            raise UnsupportedError(f"ONNX lacks what {op.kind} keeps for its gradient")
        return results
    except UnsupportedError as error:
        raise UnsupportedError(f"onnx.save: cannot export {origin!r}: {error}") from None
