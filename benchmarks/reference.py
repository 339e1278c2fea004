"""Float64 results that share no code with any contender, and the check against them."""

import math
from collections.abc import Iterator

import numpy as np

from benchmarks.workloads import Layer, Pass, Problem

# Of the largest exact value. Winograd and FFT pass; a peer that computes in fewer bits does not.
TOLERANCES = {"float16": 4e-3, "float32": 1e-4, "float64": 1e-11}
MOST_TAPS_TO_SUM = 1000

Index = tuple[slice, ...]


class WrongResultError(Exception):
    pass


def check(result: np.ndarray, exact: np.ndarray, dtype: str) -> None:
    if (result.shape, result.dtype) != (exact.shape, dtype):
        raise WrongResultError(f"got {result.dtype}{result.shape} for {dtype}{exact.shape}")
    # Image by image, so that the differences stay in cache.
    errors = [np.abs(got - wanted).max() for got, wanted in zip(result, exact, strict=True)]
    error = np.max(errors) / max(exact.max(), -exact.min())
    if not error <= TOLERANCES[dtype]:
        raise WrongResultError(f"off by {error:.1e} of the largest value")


def exact_result(problem: Problem, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    layer = problem.layer
    first, second = first.astype(np.float64), second.astype(np.float64)
    if layer.is_plain_filtering and math.prod(layer.taps) > MOST_TAPS_TO_SUM:
        return _by_fft(problem, first, second)
    if problem.pass_ is Pass.FORWARD:
        return np.stack([_forward(layer, image, second) for image in first])
    if problem.pass_ is Pass.INPUT_GRADIENT:
        return np.stack([_input_gradient(layer, image, second) for image in first])
    return np.sum([_filter_gradient(layer, *pair) for pair in zip(first, second, strict=True)], 0)


def windows(layer: Layer) -> Iterator[tuple[tuple[int, ...], Index]]:
    """Each tap, with the cells of a padded image that it meets."""
    for tap in np.ndindex(layer.taps):
        starts = [offset * layer.dilation for offset in tap]
        axes = zip(starts, layer.positions, strict=True)
        yield tap, tuple(slice(at, at + n * layer.stride, layer.stride) for at, n in axes)


def pad(layer: Layer, image: np.ndarray) -> np.ndarray:
    return np.pad(image, (*layer.pads, (0, 0)))


def crop(layer: Layer, padded: np.ndarray) -> np.ndarray:
    return padded[_box(layer.pads_before, layer.extents)]


def part_of_full_convolution(problem: Problem) -> Index:
    """Where a one-channel result lies in the full convolution of the first operand with the
    second, which is flipped for all but the input gradient."""
    layer = problem.layer
    if problem.pass_ is Pass.FORWARD:
        return _box(layer.pads_after, layer.extents)
    if problem.pass_ is Pass.INPUT_GRADIENT:
        return _box(layer.pads_before, layer.extents)
    axes = zip(layer.extents, layer.pads_before, strict=True)
    return _box(tuple(extent - 1 - before for extent, before in axes), layer.taps)


def _box(starts: tuple[int, ...], extents: tuple[int, ...]) -> Index:
    return tuple(slice(at, at + n) for at, n in zip(starts, extents, strict=True))


def _forward(layer: Layer, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    x = pad(layer, x)
    y = np.zeros(layer.output_shape[1:])
    for tap, cells in windows(layer):
        y += _mix_channels(x[cells], _by_group(layer, w[tap]))
    return y


def _input_gradient(layer: Layer, dy: np.ndarray, w: np.ndarray) -> np.ndarray:
    dx = pad(layer, np.zeros(layer.input_shape[1:]))
    for tap, cells in windows(layer):
        dx[cells] += _mix_channels(dy, _by_group(layer, w[tap]).swapaxes(1, 2))
    return crop(layer, dx)


def _filter_gradient(layer: Layer, x: np.ndarray, dy: np.ndarray) -> np.ndarray:
    x, dy = pad(layer, x), _by_group(layer, dy)
    dw = np.zeros(layer.filter_shape)
    for tap, cells in windows(layer):
        products = np.einsum(
            "gpi,gpo->igo", _by_group(layer, x[cells]), dy, optimize=not layer.is_depthwise
        )
        dw[tap] = products.reshape(dw[tap].shape)
    return dw


def _by_group(layer: Layer, array: np.ndarray) -> np.ndarray:
    """[..., channels] as [groups, rows, channels of a group]."""
    return array.reshape(-1, layer.groups, array.shape[-1] // layer.groups).swapaxes(0, 1)


def _mix_channels(image: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    groups, inputs, outputs = matrices.shape
    if inputs == outputs == 1:
        return image * matrices.ravel()
    mixed = image.reshape(-1, groups, inputs).swapaxes(0, 1) @ matrices
    return mixed.swapaxes(0, 1).reshape(*image.shape[:-1], -1)


def _by_fft(problem: Problem, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    axes = tuple(range(1, problem.layer.rank + 1))
    first = first[..., 0]
    second = second[..., 0] if problem.pass_ is Pass.FILTER_GRADIENT else second[None, ..., 0, 0]
    if problem.pass_ is not Pass.INPUT_GRADIENT:
        second = np.flip(second, axes)
    size = [first.shape[axis] + second.shape[axis] for axis in axes]
    full = np.fft.irfftn(
        np.fft.rfftn(first, size, axes) * np.fft.rfftn(second, size, axes), size, axes
    )
    result = full[:, *part_of_full_convolution(problem)]
    if problem.pass_ is Pass.FILTER_GRADIENT:
        result = result.sum(0)
    return result.reshape(problem.shapes[2])
