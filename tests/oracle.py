"""Convolutions as plain float64 loops. Shares no code with tfconv, padding arithmetic included."""

import itertools
from typing import NamedTuple

import attrs
import numpy as np

FORWARD = "forward"
INPUT_GRADIENT = "input_gradient"
FILTER_GRADIENT = "filter_gradient"
PRIMITIVES = (FORWARD, INPUT_GRADIENT, FILTER_GRADIENT)


class Operands(NamedTuple):
    x: np.ndarray
    w: np.ndarray
    dy: np.ndarray


_ONE_PER_AXIS = attrs.Factory(lambda layer: (1,) * layer.rank, takes_self=True)


@attrs.frozen
class Layer:
    """One convolution. Channels are counted per group."""

    extents: tuple[int, ...]
    taps: tuple[int, ...]
    in_channels: int = 1
    out_channels: int = 1
    groups: int = 1
    batch: int = 1
    strides: tuple[int, ...] = _ONE_PER_AXIS
    dilations: tuple[int, ...] = _ONE_PER_AXIS
    padding: str | tuple[tuple[int, int], ...] = "SAME"
    channels_first: bool = False
    dtype: str = "float32"
    # The filter is [height, width, groups, multiplier]. Needs rank 2 and one channel per group.
    depthwise: bool = False

    @property
    def rank(self):
        return len(self.extents)

    @property
    def reaches(self):
        return [(k - 1) * d + 1 for k, d in zip(self.taps, self.dilations, strict=True)]

    @property
    def pads(self):
        if not isinstance(self.padding, str):
            return list(self.padding)
        axes = zip(self.extents, self.reaches, self.strides, strict=True)
        return [_named_pads(self.padding, *axis) for axis in axes]

    @property
    def positions(self):
        """The output's extents. A negative one means that the filter is too wide to be accepted."""
        axes = zip(self.extents, self.pads, self.reaches, self.strides, strict=True)
        # TensorFlow divides toward zero.
        return tuple(int((n + sum(pad) - reach + s) / s) for n, pad, reach, s in axes)

    @property
    def input_shape(self):
        return self._arranged(self.extents, self.groups * self.in_channels)

    @property
    def output_shape(self):
        return self._arranged(self.positions, self.groups * self.out_channels)

    @property
    def filter_shape(self):
        if self.depthwise:
            return (*self.taps, self.groups, self.out_channels)
        return (*self.taps, self.in_channels, self.groups * self.out_channels)

    def operands(self, fill):
        """Arrays of the right shapes and dtype, each made by `fill(shape)`."""
        shapes = (self.input_shape, self.filter_shape, self.output_shape)
        return Operands(*(np.asarray(fill(shape), self.dtype) for shape in shapes))

    def normal_operands(self, seed=0):
        return self.operands(np.random.default_rng(seed).standard_normal)

    def whole_operands(self, limit=3, seed=0):
        random = np.random.default_rng(seed)
        return self.operands(lambda shape: random.integers(-limit, limit, shape, endpoint=True))

    def channels_last(self, array):
        """A view of an input or output as [batch, extents..., channels]."""
        return np.moveaxis(array, 1, -1) if self.channels_first else array

    def _arranged(self, extents, channels):
        if self.channels_first:
            return (self.batch, channels, *extents)
        return (self.batch, *extents, channels)


def _named_pads(padding, extent, reach, stride):
    same = max((-(-extent // stride) - 1) * stride + reach - extent, 0)
    return {
        "VALID": (0, 0),
        "SAME": (same // 2, same - same // 2),
        "CAUSAL": (reach - 1, 0),
        "FULL": (reach - 1, reach - 1),
    }[padding]


def _axis_terms(extent, positions, taps, stride, dilation, pad):
    """For each tap that meets real data: the tap, the input cells, and the outputs they reach."""
    for tap in range(taps):
        cells = np.arange(positions) * stride + tap * dilation - pad[0]
        (reached,) = np.nonzero((cells >= 0) & (cells < extent))
        if reached.size:
            first, last = reached[0], reached[-1]
            yield tap, slice(cells[first], cells[last] + 1, stride), slice(first, last + 1)


def _terms(layer):
    """Every tap with its indices into the grouped views of the input and the output."""
    per_axis = map(
        _axis_terms,
        *(layer.extents, layer.positions, layer.taps, layer.strides, layer.dilations, layer.pads),
    )
    for axes in itertools.product(*per_axis):
        tap, cells, reached = zip(*axes, strict=True)
        yield tap, (slice(None), *cells), (slice(None), *reached)


def _grouped(layer, array):
    """A view as [batch, extents..., group, channel]."""
    array = layer.channels_last(array)
    return array.reshape(*array.shape[:-1], layer.groups, array.shape[-1] // layer.groups)


def _grouped_filter(layer, w):
    """A view as [taps..., in, group, out]."""
    return w.reshape(*layer.taps, layer.in_channels, layer.groups, layer.out_channels)


def _views(layer, x, w, dy):
    return _grouped(layer, x), _grouped_filter(layer, w), _grouped(layer, dy)


def _zeroed_result(layer, primitive, operands):
    """A zero result, and float64 views of x, w and y with that result in its own place."""
    arrays = {name: array.astype("float64") for name, array in operands._asdict().items()}
    name = {FORWARD: "dy", INPUT_GRADIENT: "x", FILTER_GRADIENT: "w"}[primitive]
    result = arrays[name] = np.zeros(arrays[name].shape)
    return result, _views(layer, **arrays)


@np.errstate(invalid="ignore")
def exact(layer, primitive, operands):
    """One partial derivative of the sum of x[o * stride + j * dilation - before] * w[j] * dy[o]."""
    result, (x, w, y) = _zeroed_result(layer, primitive, operands)
    space = list(range(layer.rank + 1))
    for tap, cells, reached in _terms(layer):
        for group in range(layer.groups):
            inputs, outputs = x[cells][..., group, :], y[reached][..., group, :]
            weights = w[tap][:, group]
            if primitive == FORWARD:
                outputs += np.tensordot(inputs, weights, 1)
            elif primitive == INPUT_GRADIENT:
                inputs += np.tensordot(outputs, weights.T, 1)
            else:
                weights += np.tensordot(inputs, outputs, (space, space))
    return result


@np.errstate(invalid="ignore")
def error_scale(layer, primitive, operands):
    """Per result cell: (largest |input| in its window) × (sum of its channel's |weights|).

    A filter gradient has out_backprop for its weights, and all of a group's input for its window.
    """
    magnitudes = Operands(*map(np.abs, operands))
    result, (x, w, y) = _zeroed_result(layer, primitive, magnitudes)
    taps, space = tuple(range(layer.rank)), tuple(range(layer.rank + 1))
    if primitive == FORWARD:
        largest = x.max(axis=-1, keepdims=True)
        for _, cells, reached in _terms(layer):
            y[reached] = np.maximum(y[reached], largest[cells])
        y *= w.sum(axis=(*taps, -3))
    elif primitive == INPUT_GRADIENT:
        largest = y.max(axis=-1, keepdims=True)
        for _, cells, reached in _terms(layer):
            x[cells] = np.maximum(x[cells], largest[reached])
        x *= w.sum(axis=(*taps, -1)).T
    else:
        largest = x.max(axis=(*space, -1), initial=0, where=np.isfinite(x))
        w += largest[:, np.newaxis] * y.sum(axis=space)
    return result
