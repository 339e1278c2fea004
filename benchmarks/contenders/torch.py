"""PyTorch, in both memory formats and with oneDNN's prepacked weights."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch

from benchmarks.contenders.base import (
    Builder,
    Kernel,
    Settings,
    arrange_shape,
    at_least_2d,
    layouts,
    outputs_first,
    restore,
)
from benchmarks.workloads import Layer, Pass, Problem

CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


class Library:
    def __init__(self, settings: Settings) -> None:
        torch.set_num_threads(settings.threads)
        torch.set_grad_enabled(False)

    def variants(self, problem: Problem) -> dict[str, Builder]:
        layer = problem.layer
        builders: dict[str, Builder] = {}
        for layout, channels_first in layouts(layer).items():
            builders[layout] = functools.partial(_build, channels_first=channels_first)
        if layer.dtype == "float16":
            builders["through float32"] = _through_float32
            if not torch.ops.mkldnn._is_mkldnn_fp16_supported():
                # Without oneDNN's half kernels, the others take a hundred times as long.
                builders = {"through float32": _through_float32}
        if problem.pass_ is Pass.FORWARD and layer.dtype == "float32" and _pads_evenly(layer):
            builders["prepacked"] = _prepacked
        return {name: at_least_2d(build) for name, build in builders.items()}


def _build(problem: Problem, second: np.ndarray, channels_first: bool) -> Kernel:
    layer = problem.layer
    memory_format = torch.contiguous_format if channels_first else CHANNELS_LAST[layer.rank]
    gives_filter = problem.pass_ is Pass.FILTER_GRADIENT

    def tensor(array: np.ndarray) -> torch.Tensor:
        # Unlike `contiguous`, `clone` sets the strides that tell the formats apart at one channel.
        return torch.from_numpy(array).clone(memory_format=memory_format)

    def load(first: np.ndarray, second: np.ndarray) -> tuple[torch.Tensor, ...]:
        second = np.moveaxis(second, -1, 1) if gives_filter else outputs_first(second)
        return tensor(np.moveaxis(first, -1, 1)), tensor(second)

    def unload(result: torch.Tensor) -> np.ndarray:
        if gives_filter:
            return np.moveaxis(result.numpy(), (0, 1), (-1, -2))
        return restore(result.numpy(), channels_first=True)

    if problem.pass_ is Pass.FORWARD:
        return Kernel(load, _forward(layer), unload)

    # Each gradient takes the operand that it stands for, for the sake of its shape and format.
    backward = torch.ops.aten.convolution_backward.default
    geometry = (layer.strides, layer.pads_before, layer.dilations)
    rest = (None, *geometry, False, [0] * layer.rank, layer.groups)
    if gives_filter:
        w = tensor(outputs_first(np.zeros(layer.filter_shape, layer.dtype)))
        return Kernel(
            load, lambda x, dy: backward(dy, x, w, *rest, (False, True, False))[1], unload
        )
    x = tensor(np.zeros(arrange_shape(layer.input_shape, True), layer.dtype))
    return Kernel(load, lambda dy, w: backward(dy, x, w, *rest, (True, False, False))[0], unload)


def _pads_evenly(layer: Layer) -> bool:
    return layer.pads_before == layer.pads_after


def _forward(layer: Layer) -> Callable[..., torch.Tensor]:
    convolve = {2: torch.conv2d, 3: torch.conv3d}[layer.rank]
    padding = layer.pads_before if _pads_evenly(layer) else "same"
    rest: tuple[Any, ...] = (None, layer.strides, padding, layer.dilations, layer.groups)
    return lambda x, w: convolve(x, w, *rest)


def _prepacked(problem: Problem, weights: np.ndarray) -> Kernel:
    """The operators that `torch.compile` emits for a frozen model."""
    layer = problem.layer
    plain = _build(problem, weights, layer.channels_first)
    geometry = (layer.pads_before, layer.strides, layer.dilations, layer.groups)
    packed = torch.ops.mkldnn._reorder_convolution_weight(
        torch.from_numpy(outputs_first(weights)), *geometry, arrange_shape(layer.input_shape, True)
    )
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    rest: tuple[Any, ...] = (packed, None, *geometry, "none", [], "")
    if layer.channels_first:
        return attrs.evolve(plain, run=lambda x, _: convolve(x, *rest).contiguous())
    return attrs.evolve(plain, run=lambda x, _: convolve(x, *rest))


def _through_float32(problem: Problem, second: np.ndarray) -> Kernel:
    """Half precision in and out, with the casts on the clock unless the operand is constant."""
    layer = attrs.evolve(problem.layer, dtype="float32")
    wide = _build(attrs.evolve(problem, layer=layer), second, layer.channels_first)
    second_dtype = "float32" if problem.constant_filter else "float16"
    return Kernel(
        lambda first, second: wide.load(first, second.astype(second_dtype)),
        lambda first, second: wide.run(first.float(), second.float()).half(),
        wide.unload,
    )
