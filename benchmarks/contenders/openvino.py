"""OpenVINO in true float32, with a constant filter and no copy of its input or output."""

import functools
import importlib
import sys
from typing import Any

import numpy as np

from benchmarks.contenders.base import (
    Builder,
    Kernel,
    Settings,
    arrange,
    declared_shape,
    layouts,
    outputs_first,
    restore,
)
from benchmarks.workloads import Pass, Problem

# The model converter sends telemetry when it is imported, and OpenVINO loads without it.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
openvino = importlib.import_module("openvino")
ops = importlib.import_module("openvino.opset13")


class Library:
    def __init__(self, settings: Settings) -> None:
        self.core = openvino.Core()
        self.configuration = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": settings.threads,
            "PERFORMANCE_HINT": "LATENCY",
        }

    def variants(self, problem: Problem) -> dict[str, Builder]:
        if problem.pass_ is Pass.FILTER_GRADIENT or problem.layer.dtype == "float64":
            return {}
        return {
            layout: functools.partial(self._build, channels_first=channels_first)
            for layout, channels_first in layouts(problem.layer).items()
        }

    def _build(self, problem: Problem, weights: np.ndarray, channels_first: bool) -> Kernel:
        model = _model(problem, weights, channels_first)
        request = self.core.compile_model(model, "CPU", self.configuration).create_infer_request()
        return Kernel(
            lambda first, _: (arrange(first, channels_first),),
            functools.partial(request.infer, share_inputs=True, share_outputs=True),
            lambda results: restore(results[0], channels_first),
        )


def _model(problem: Problem, weights: np.ndarray, channels_first: bool) -> Any:
    shape = [extent or -1 for extent in declared_shape(problem, channels_first)]
    operand = ops.parameter(shape, np.dtype(problem.layer.dtype))
    if channels_first:
        return openvino.Model([_convolve(problem, operand, weights)], [operand])
    # The CPU plugin folds these transposes into a channels-last convolution.
    last = len(shape) - 1
    result = _convolve(problem, ops.transpose(operand, [0, last, *range(1, last)]), weights)
    return openvino.Model([ops.transpose(result, [0, *range(2, last + 1), 1])], [operand])


def _convolve(problem: Problem, operand: Any, weights: np.ndarray) -> Any:
    layer = problem.layer
    weights = outputs_first(weights)
    forward, backward = ops.convolution, ops.convolution_backprop_data
    if layer.groups > 1:
        weights = weights.reshape(layer.groups, -1, *weights.shape[1:])
        forward, backward = ops.group_convolution, ops.group_convolution_backprop_data
    geometry = {
        "strides": list(layer.strides),
        "dilations": list(layer.dilations),
        "pads_begin": list(layer.pads_before),
        "pads_end": list(layer.pads_after),
    }
    if problem.pass_ is Pass.FORWARD:
        return forward(operand, ops.constant(weights), **geometry)
    remainders = list(layer.remainders)
    return backward(operand, ops.constant(weights), output_padding=remainders, **geometry)
