"""TensorFlow's raw ops in a graph, with oneDNN and with XLA."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.contenders.base import (
    Builder,
    Kernel,
    Settings,
    arrange_shape,
    at_least_2d,
    declared_shape,
    taps_first_kernel,
)
from benchmarks.workloads import Layer, Pass, Problem

OPS = {
    "Conv2D": ("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"),
    "Conv3D": ("Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"),
    "Depthwise": (
        "DepthwiseConv2dNative",
        "DepthwiseConv2dNativeBackpropInput",
        "DepthwiseConv2dNativeBackpropFilter",
    ),
}


class Library:
    def __init__(self, settings: Settings) -> None:
        tf.config.threading.set_intra_op_parallelism_threads(settings.threads)
        tf.config.threading.set_inter_op_parallelism_threads(1)

    def variants(self, problem: Problem) -> dict[str, Builder]:
        builders = {"graph": functools.partial(_build, xla=False)}
        if problem.sweep is None:  # XLA would compile for every length.
            builders["XLA"] = functools.partial(_build, xla=True)
        return {name: at_least_2d(build) for name, build in builders.items()}


def _build(problem: Problem, second: np.ndarray, xla: bool) -> Kernel:
    layer = problem.layer
    specs = [tf.TensorSpec(declared_shape(problem, layer.channels_first), layer.dtype)]
    if not problem.constant_filter:
        channels_first = layer.channels_first and problem.pass_ is Pass.FILTER_GRADIENT
        specs.append(tf.TensorSpec(arrange_shape(second.shape, channels_first), layer.dtype))

    def convolve(first: tf.Tensor, *fed: tf.Tensor) -> tf.Tensor:
        compute = _through_channels_last if layer.channels_first else _convolve
        return compute(problem, first, fed[0] if fed else tf.constant(second))

    function = tf.function(convolve, jit_compile=xla, autograph=False)
    return taps_first_kernel(problem, function.get_concrete_function(*specs), tf.constant)


def _through_channels_last(problem: Problem, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """TensorFlow's own channels-first kernels for the CPU are missing or far slower than this."""
    last = problem.layer.rank + 1
    inward = [0, *range(2, last + 1), 1]
    outward = [0, last, *range(1, last)]
    first = tf.transpose(first, inward)
    if problem.pass_ is Pass.FILTER_GRADIENT:
        return _convolve(problem, first, tf.transpose(second, inward))
    return tf.transpose(_convolve(problem, first, second), outward)


def _convolve(problem: Problem, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    layer = problem.layer
    family, filter_shape = f"Conv{layer.rank}D", layer.filter_shape
    # The depthwise kernels ignore dilations.
    if layer.is_depthwise and layer.rank == 2 and layer.dilation == 1:
        family = "Depthwise"
        filter_shape = (*layer.taps, layer.in_channels, layer.out_channels // layer.groups)
    forward, input_gradient, filter_gradient = (
        functools.partial(getattr(tf.raw_ops, name), **_keywords(layer)) for name in OPS[family]
    )
    if problem.pass_ is Pass.FILTER_GRADIENT:
        dw = filter_gradient(input=first, filter_sizes=filter_shape, out_backprop=second)
        return tf.reshape(dw, layer.filter_shape)
    weights = tf.reshape(second, filter_shape)
    if problem.pass_ is Pass.FORWARD:
        return forward(input=first, filter=weights)
    return input_gradient(input_sizes=layer.input_shape, filter=weights, out_backprop=first)


def _keywords(layer: Layer) -> dict[str, Any]:
    keywords: dict[str, Any] = {
        "strides": [1, *layer.strides, 1],
        "dilations": [1, *layer.dilations, 1],
        "padding": "SAME" if layer.padded else "VALID",
    }
    if layer.padded and any(layer.remainders):  # Where SAME would pad unevenly.
        pads = [pad for pair in layer.pads for pad in pair]
        keywords |= {"padding": "EXPLICIT", "explicit_paddings": [0, 0, *pads, 0, 0]}
    return keywords
