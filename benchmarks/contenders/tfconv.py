"""tfconv through its public interface: arrays in, fresh arrays out."""

from typing import Any

import numpy as np

import tfconv as tc
from benchmarks.contenders.base import (
    Builder,
    Kernel,
    Settings,
    arrange_shape,
    declared_shape,
    taps_first_kernel,
)
from benchmarks.workloads import Pass, Problem


class Library:
    def __init__(self, settings: Settings) -> None:
        self.session = tc.Session(
            engine=settings.engine, threads=settings.threads, algorithm=settings.algorithm
        )
        self._algorithm = settings.algorithm

    def variants(self, problem: Problem) -> dict[str, Builder]:
        return {self._algorithm: self.build}

    def build(self, problem: Problem, second: np.ndarray) -> Kernel:
        layer = problem.layer
        feeds = [tc.placeholder(layer.dtype, declared_shape(problem, layer.channels_first))]
        if problem.constant_filter:
            result = convolve(problem, feeds[0], tc.constant(second))
        else:
            channels_first = layer.channels_first and problem.pass_ is Pass.FILTER_GRADIENT
            feeds.append(tc.placeholder(layer.dtype, arrange_shape(second.shape, channels_first)))
            result = convolve(problem, *feeds)
        return taps_first_kernel(problem, self.session.compile(result, feeds))


def convolve(problem: Problem, first: Any, second: Any, input_sizes: Any = None) -> tc.Tensor:
    """The problem's op. The input's sizes are the layer's own unless given."""
    layer = problem.layer
    layout = tc.DataFormat.CHANNEL_FIRST if layer.channels_first else tc.DataFormat.CHANNEL_LAST
    keywords: dict[str, Any] = {
        "padding": layer.pads,
        "strides": layer.strides,
        "dilations": layer.dilations,
        "data_format": layout,
    }
    if problem.pass_ is Pass.FORWARD:
        return tc.conv(first, second, **keywords)
    if problem.pass_ is Pass.INPUT_GRADIENT:
        if input_sizes is None:
            input_sizes = arrange_shape(layer.input_shape, layer.channels_first)
        return tc.conv_backprop_input(input_sizes, second, first, **keywords)
    return tc.conv_backprop_filter(first, layer.filter_shape, second, **keywords)
