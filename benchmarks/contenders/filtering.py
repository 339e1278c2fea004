"""One-channel layers as signal-processing libraries see them: no batch or channel axes."""

from collections.abc import Callable

import numpy as np

from benchmarks.contenders.base import Kernel
from benchmarks.workloads import Pass, Problem, Shape


def can_filter(problem: Problem) -> bool:
    layer = problem.layer
    return layer.is_plain_filtering and layer.batch == 1 and layer.dtype != "float16"


def filtering_kernel(problem: Problem, run: Callable[..., np.ndarray]) -> Kernel:
    layer = problem.layer
    second_shape = layer.extents if problem.pass_ is Pass.FILTER_GRADIENT else layer.taps
    return Kernel(
        lambda first, second: (first.reshape(layer.extents), second.reshape(second_shape)),
        run,
        lambda result: result.reshape(problem.shapes[2]),
    )


def as_correlation(problem: Problem, weights: np.ndarray) -> tuple[np.ndarray, Shape]:
    """The weights to slide over the first operand, and the tap that lies on each result."""
    layer = problem.layer
    weights = weights.reshape(layer.taps)
    if problem.pass_ is Pass.FORWARD:
        return weights, layer.pads_before
    return np.flip(weights).copy(), layer.pads_after
