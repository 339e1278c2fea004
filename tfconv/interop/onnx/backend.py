"""tfconv as a backend of `onnx.backend`, which is how ONNX's own test suite runs it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tfconv.graph.cache import BoundedCache
from tfconv.graph.errors import ArgumentError
from tfconv.interop.errors import UnsupportedError
from tfconv.interop.onnx.arrays import element_type_of
from tfconv.interop.onnx.loading import Model, NotConstantError, load, required_inputs
from tfconv.interop.onnx.support import supported
from tfconv.session import Session

_SPECIALISATIONS = 8


class PreparedModel(base.BackendRep):
    """Inputs that decide the graph's structure, such as axes, are made constants on each run."""

    def __init__(self, model: onnx.ModelProto, session: Session) -> None:
        self._model, self._session = model, session
        self._structural: list[str] = []
        self._loaded: BoundedCache[object, Model] = BoundedCache(_SPECIALISATIONS)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[np.ndarray, ...]:
        """The model's outputs, for one array, a sequence of them, or a dict by name."""
        names = [each.name for each in required_inputs(self._model.graph)]
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            inputs = dict(zip(names, values, strict=True)) if len(values) == len(names) else {}
        if set(inputs) != set(names):
            raise ArgumentError(f"run: the model takes one array for each of {names}")
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        model = self._specialised(arrays)
        feeds = {model.inputs[name]: arrays[name] for name in names if name not in self._structural}
        outputs = [model.outputs[each.name] for each in self._model.graph.output]
        results = base.namedtupledict("Outputs", [each.name for each in self._model.graph.output])
        return results(*self._session.run(outputs, feeds))

    def _specialised(self, arrays: Mapping[str, np.ndarray]) -> Model:
        while True:
            fixed = {name: arrays[name] for name in self._structural}
            key = tuple((array.dtype, array.shape, array.tobytes()) for array in fixed.values())
            try:
                return self._loaded.get(key) or self._loaded.put(
                    key, load(self._model, inputs=fixed)
                )
            except NotConstantError as error:
                if not error.inputs:
                    raise
                self._structural += error.inputs


class Backend(base.Backend):
    """Keywords of `prepare`, `run_model` and `run_node` are those of `tc.Session`."""

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            supported(model)
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise ArgumentError(f"prepare: device must be 'CPU', not {device!r}")
        supported(model)
        # The test runner also passes its tolerances here.
        options = {key: kwargs[key] for key in ("engine", "threads", "algorithm") if key in kwargs}
        return PreparedModel(model, Session(**options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[np.ndarray, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, element_type_of(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        graph = helper.make_graph([node], node.op_type, declared, outputs)
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"
