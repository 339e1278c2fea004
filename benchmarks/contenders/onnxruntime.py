"""ONNX Runtime: Conv and ConvTranspose, always with a constant filter."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.contenders.base import (
    Builder,
    Kernel,
    Settings,
    arrange,
    at_least_2d,
    declared_shape,
    outputs_first,
    restore,
)
from benchmarks.workloads import Pass, Problem


class Library:
    def __init__(self, settings: Settings) -> None:
        onnxruntime.disable_telemetry_events()
        self.options = onnxruntime.SessionOptions()
        self.options.intra_op_num_threads = settings.threads

    def variants(self, problem: Problem) -> dict[str, Builder]:
        if problem.pass_ is Pass.FILTER_GRADIENT or problem.layer.dtype == "float64":
            return {}
        builders: dict[str, Builder] = {"plain": self._build}
        if problem.layer.rank == 1:
            builders["as 2-D"] = at_least_2d(self._build)
        return builders

    def _build(self, problem: Problem, weights: np.ndarray) -> Kernel:
        model = _model(problem, weights).SerializeToString()
        session = onnxruntime.InferenceSession(model, self.options, ["CPUExecutionProvider"])
        return Kernel(
            lambda first, _: (["result"], {"operand": arrange(first, channels_first=True)}),
            session.run,
            lambda results: restore(results[0], channels_first=True),
        )


def _model(problem: Problem, weights: np.ndarray) -> onnx.ModelProto:
    layer = problem.layer
    transposed = problem.pass_ is Pass.INPUT_GRADIENT
    node = helper.make_node(
        "ConvTranspose" if transposed else "Conv",
        ["operand", "filter"],
        ["result"],
        strides=layer.strides,
        dilations=layer.dilations,
        pads=layer.pads_before + layer.pads_after,
        group=layer.groups,
        output_padding=layer.remainders if transposed else None,
    )
    element = helper.np_dtype_to_tensor_dtype(np.dtype(layer.dtype))
    graph = helper.make_graph(
        [node],
        layer.name,
        [helper.make_tensor_value_info("operand", element, declared_shape(problem, True))],
        [helper.make_tensor_value_info("result", element, None)],
        [numpy_helper.from_array(outputs_first(weights), "filter")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
