"""The convolution layer, with its gradient kernel and its sources of weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import ArrayLike

from tfconv.autodiff import gradients
from tfconv.graph.arrays import as_array, as_choice, as_count, as_dtype, as_flag, conform
from tfconv.graph.errors import ArgumentError, ArgumentTypeError, ShapeError
from tfconv.graph.spec import compatible
from tfconv.graph.tensor import Tensor
from tfconv.nn.fields import setting
from tfconv.nn.initializers import Initializer, Shape, as_initializer
from tfconv.nn.layer import Activation, Layer, as_activation, weights_dtype
from tfconv.nn.quantization import BY_RANGE, BY_TABLE, Quantized, dequantized
from tfconv.ops.array import as_floating, as_type, of_one_dtype, widened
from tfconv.ops.builders import conv, conv_transpose
from tfconv.ops.normalization import bias_add, channel_axis
from tfconv.ops.options import (
    DataFormat,
    Padding,
    PaddingLike,
    parse_data_format,
    parse_padding,
    parse_steps,
)
from tfconv.ops.pooling import spatial_rank
from tfconv.ops.shaping import extents, transpose
from tfconv.ops.sources import TensorLike
from tfconv.session import Session

Steps = int | Sequence[int]
Values = ArrayLike | Quantized
Source = Values | Callable[[], Values]

_STORAGES = ("float16", "float32", "float64", BY_RANGE, BY_TABLE)
# From a rank to the axes of such weights in the order [taps..., in, out].
_LAYOUTS: dict[str, Callable[[int], Shape]] = {
    "hwio": lambda rank: tuple(range(rank)),
    "ohwi": lambda rank: (*range(1, rank), 0),
    "oihw": lambda rank: (*range(2, rank), 1, 0),
}


class ConvolutionGradients(NamedTuple):
    """None stands for what was not asked for, or for a bias that the layer lacks."""

    data: Tensor | None
    weights: Tensor | None
    bias: Tensor | None


@attrs.define(eq=False, slots=False)
class Convolution(Layer):
    """activation(conv(x, weights) + bias), of the rank of `x`.

    Args:
        features: the output channels. Given `weights` or `channel_multiplier`, it can be left out.
        kernel_size: the taps on all axes, or on each. Given `weights`, it can be left out.
        strides, dilations, padding, boundary, data_format: as for `tc.conv`.
        groups: must divide both counts of channels.
        channel_multiplier: makes it depthwise, with this many outputs for each input.
        transposed: makes it `tc.conv_transpose`. "I" and "O" in `layout` then swap meanings.
        fully_connected: makes the kernel cover all of `x`, whose extents must be known.
        weights: an array, a `Quantized`, or a function that returns either. It is read now, and
            again by `reload`.
        bias: whether there is one, or its values in the same ways.
        layout: of the weights that go in and out: "HWIO", "OHWI" or "OIHW", at any rank.
        storage: "float16", "float32", "float64", "uint8" (a range for each output channel) or
            "uint8 table". By default that of `Quantized` weights, or else it follows `x`.
    """

    features: int | None = setting(as_count, "Convolution: features", default=None)
    kernel_size: Steps | None = None
    activation: Activation = attrs.field(default=None, converter=as_activation)
    strides: Steps = attrs.field(default=1, kw_only=True)
    dilations: Steps = attrs.field(default=1, kw_only=True)
    padding: PaddingLike = attrs.field(default=Padding.VALID, kw_only=True)
    boundary: str = attrs.field(default="constant", kw_only=True)
    data_format: DataFormat | str = attrs.field(default=DataFormat.CHANNEL_LAST, kw_only=True)
    groups: int = setting(as_count, "Convolution: groups", default=1, kw_only=True)
    channel_multiplier: int | None = setting(
        as_count, "Convolution: channel_multiplier", default=None, kw_only=True
    )
    transposed: bool = setting(as_flag, "Convolution: transposed", default=False, kw_only=True)
    fully_connected: bool = setting(
        as_flag, "Convolution: fully_connected", default=False, kw_only=True
    )
    weights: Source | None = attrs.field(default=None, kw_only=True, repr=False)
    bias: bool | Source | None = attrs.field(default=True, kw_only=True, repr=False)
    layout: str = attrs.field(default="HWIO", kw_only=True)
    storage: str | None = attrs.field(default=None, kw_only=True)
    initializer: Initializer = attrs.field(
        default="glorot_uniform", kw_only=True, converter=as_initializer
    )

    def __attrs_post_init__(self) -> None:
        self.layout = as_choice(self.layout, _LAYOUTS, "Convolution: layout").upper()
        if self.storage is not None:
            given, what = self.storage, "Convolution: storage"
            word = given if isinstance(given, str) else as_dtype(given, what).name
            self.storage = as_choice(word, _STORAGES, what)
        if self.channel_multiplier and self.groups > 1:
            raise ArgumentError("Convolution: a channel_multiplier sets the groups; give only one")
        if self.fully_connected and self.transposed:
            raise ArgumentError("Convolution: a fully connected one cannot be transposed")
        self._given = self._read(self.weights, self.bias)
        if "weights" in self._given:
            *taps, inputs, outputs = self._given["weights"].shape
            if not (self.features or self.channel_multiplier):
                self.features = inputs * self.groups if self.transposed else outputs
            self.kernel_size = tuple(taps) if self.kernel_size is None else self.kernel_size
        if not (self.features or self.channel_multiplier):
            raise ArgumentError("Convolution: give features, channel_multiplier or weights")
        if self.kernel_size is None and not self.fully_connected:
            raise ArgumentError("Convolution: give kernel_size, weights or fully_connected=True")

    def forward(self, x: Tensor, training: bool, output_shape: Any = None) -> Tensor:
        """A transposed layer takes `output_shape`, as `tc.conv_transpose` does."""
        if output_shape is not None and not self.transposed:
            raise ArgumentError("Convolution: only a transposed one takes an output_shape")
        x = as_floating(x, "Convolution: x")
        self._make_variables(x)
        return self._apply(x, *self._parameters(x.dtype), output_shape)

    def gradients(
        self, x: TensorLike, output_gradient: TensorLike, wanted: str = "all"
    ) -> ConvolutionGradients:
        """From the layer's input and the gradient of its result. They are tensors, yet to be run.

        `wanted` is "data", "weights" (with the bias) or "all". The weights' gradient is laid out
        as `layout` says and has at least float32, however they are stored.
        """
        wanted = as_choice(wanted, ("data", "weights", "all"), "Convolution.gradients: wanted")
        operands = {"x": x, "output_gradient": output_gradient}
        narrow, dy = of_one_dtype("Convolution.gradients", operands)
        self(narrow)
        source = widened(narrow)
        weights, bias = self._parameters(source.dtype)
        y = self._apply(source, weights, bias, extents(dy))
        dx, dw, *db = gradients(
            y, [source, weights, *([] if bias is None else [bias])], widened(dy)
        )
        data = None if wanted == "weights" else as_type(dx, narrow.dtype)
        if wanted == "data":
            return ConvolutionGradients(data, None, None)
        return ConvolutionGradients(data, self._in_layout(dw), db[0] if db else None)

    def reload(
        self, session: Session, weights: Source | None = None, bias: Source | None = None
    ) -> None:
        """Gives the session these values, or else those now in the layer's own sources.

        Nothing is compiled again.
        """
        self._check_built("reload")
        if not isinstance(session, Session):
            raise ArgumentTypeError(f"Convolution.reload takes a tc.Session, not {session!r}")
        if weights is None and bias is None:
            weights, bias = self.weights, self.bias
        values, variables = self._read(weights, bias), self.built.variables
        if not values or not values.keys() <= variables.keys():
            raise ArgumentError(
                f"Convolution.reload: it has values for {list(values)}, but the layer's variables "
                f"are {list(variables)}; pass weights= or bias= in the form that the layer has"
            )
        session.write({variables[name]: value for name, value in values.items()})

    def export(self, session: Session) -> tuple[np.ndarray, np.ndarray | None]:
        """The session's weights, as floats laid out as `layout` says, and its bias."""
        self._check_built("export")
        stored = self.built.variables["weights"].dtype
        weights, bias = self._parameters(np.promote_types(stored, np.float32))
        exported, *others = session.run(
            [self._in_layout(weights), *([] if bias is None else [bias])]
        )
        return exported, others[0] if others else None

    def _check_built(self, method: str) -> None:
        if not self.built.variables:
            raise ArgumentError(
                f"Convolution.{method}: it has no variables until it is first called"
            )

    def _to_hwio(self, rank: int) -> Shape:
        return _LAYOUTS[self.layout.lower()](rank)

    def _in_layout(self, weights: Tensor) -> Tensor:
        return transpose(weights, np.argsort(self._to_hwio(weights.ndim)).tolist())

    def _read(self, weights: Source | None, bias: Source | None) -> dict[str, np.ndarray]:
        """Copies of the sources' values, by the names of their variables."""
        weights, bias = (each() if callable(each) else each for each in (weights, bias))
        values: dict[str, Any] = {}
        if weights is not None:
            values = self._stored(weights)
        if bias is not None and not isinstance(bias, bool | np.bool_):
            values["bias"] = as_array(bias, "Convolution: bias")
        return {name: np.array(value) for name, value in values.items()}

    def _stored(self, weights: Values) -> dict[str, Any]:
        given = (
            weights if isinstance(weights, Quantized) else as_array(weights, "Convolution: weights")
        )
        shape = (given.codes if isinstance(given, Quantized) else given).shape
        if len(shape) < 3 or 0 in shape:
            raise ShapeError(
                f"Convolution: weights have shape {list(shape)}, but need taps and both channel "
                f"axes, laid out as {self.layout}"
            )
        given = given.transpose(self._to_hwio(len(shape)))
        if isinstance(given, Quantized):
            if self.storage not in (None, given.storage):
                raise ArgumentError(
                    f"Convolution: weights are {given.storage!r}, but storage is {self.storage!r}"
                )
            self.storage = self.storage if self.built.variables else given.storage
            return given.arrays()
        if self.storage in (BY_RANGE, BY_TABLE):
            return Quantized.of(given, self.storage).arrays()
        return {"weights": given}

    def _sizes(self, x: Tensor) -> tuple[Shape, int]:
        """The shape of the weights for this input, and the number of its output channels."""
        rank = spatial_rank("Convolution", x)
        layout = parse_data_format("Convolution", self.data_format, rank)
        inputs = self.known_extent(x, channel_axis("Convolution", x, layout))
        groups = inputs if self.channel_multiplier else self.groups
        features = inputs * self.channel_multiplier if self.channel_multiplier else self.features
        assert features
        if inputs % groups or features % groups or self.features not in (None, features):
            raise ShapeError(
                f"Convolution: {groups} groups cannot take the {inputs} channels of x "
                f"{list(x.spec.shape)} to {self.features} features"
            )
        if self.kernel_size is None:
            _, spatial, _ = layout.split(range(x.ndim))
            taps = tuple(self.known_extent(x, axis, "extent") for axis in spatial)
        else:
            taps = parse_steps("Convolution: kernel_size", self.kernel_size, rank, layout)
        if self.fully_connected:
            self._check_covers(x, taps, layout)
        depth, width = (features, inputs) if self.transposed else (inputs, features)
        return (*taps, depth // groups, width), features

    def _check_covers(self, x: Tensor, taps: Shape, layout: DataFormat) -> None:
        padding = parse_padding("Convolution", self.padding, None, len(taps), layout)
        if padding not in (Padding.VALID, ((0, 0),) * len(taps)):
            raise ArgumentError("Convolution: a fully connected one cannot be padded")
        if not compatible(taps, tuple(layout.split(x.spec.shape)[1])):
            raise ShapeError(
                f"Convolution: a fully connected kernel of {list(taps)} does not cover x "
                f"{list(x.spec.shape)}"
            )

    def _make_variables(self, x: Tensor) -> None:
        (shape, features), wide = self._sizes(x), weights_dtype(x)
        is_quantized = self.storage in (BY_RANGE, BY_TABLE)
        dtype = wide if is_quantized or self.storage is None else np.dtype(self.storage)
        initial: dict[str, Any] = {"bias": np.zeros(features, wide)} if self.has_bias else {}
        initial |= self._given
        if is_quantized:  # which spares drawing weights that a file is about to replace
            initial = self.built.presets | initial
        if "weights" not in initial:
            taps = math.prod(shape[:-2])
            groups = features // self.channel_multiplier if self.channel_multiplier else self.groups
            depth, width = taps * shape[-2], taps * shape[-1] / groups
            fans = (width, depth) if self.transposed else (depth, width)
            drawn = self.draw(self.initializer, shape, dtype, fans)
            if self.storage in (BY_RANGE, BY_TABLE):
                initial |= Quantized.of(drawn.op.evaluate()[0], self.storage).arrays()
            else:
                initial["weights"] = drawn
        for name, expected, wanted in (("weights", shape, dtype), ("bias", (features,), wide)):
            if isinstance(value := initial.get(name), np.ndarray):
                if value.shape != expected:
                    raise ShapeError(
                        f"Convolution: x {list(x.spec.shape)} needs {name} of shape "
                        f"{list(expected)} as HWIO, not {list(value.shape)}; check the layout"
                    )
                if name == "bias" or not is_quantized:
                    initial[name] = conform(value, wanted, f"Convolution: {name}")
        for name in sorted(initial, reverse=True):
            self.variable(name, initial[name], trainable=name == "bias" or not is_quantized)

    @property
    def has_bias(self) -> bool:
        return bool(self.bias) if isinstance(self.bias, bool | np.bool_ | None) else True

    def _parameters(self, dtype: np.dtype) -> tuple[Tensor, Tensor | None]:
        variables = dict(self.built.variables)
        bias = variables.pop("bias", None)
        weights = as_type(dequantized(**variables), dtype)
        return weights, None if bias is None else as_type(bias, dtype)

    def _apply(self, x: Tensor, weights: Tensor, bias: Tensor | None, sizes: Any) -> Tensor:
        options: Any = {
            name: getattr(self, name)
            for name in ("strides", "dilations", "padding", "boundary", "data_format")
        }
        if self.transposed and sizes is not None:
            y = conv_transpose(x, weights, output_shape=sizes, **options)
        elif self.transposed:
            y = conv_transpose(x, weights, **options)
            # `conv_transpose` assumes one group unless its output_shape has more channels.
            sizes, axis = extents(y), channel_axis("Convolution", y, self.data_format)
            if sizes[axis] != (features := self._sizes(x)[1]):
                sizes[axis] = features
                y = conv_transpose(x, weights, output_shape=sizes, **options)
        else:
            y = conv(x, weights, **options)
        y = y if bias is None else bias_add(y, bias, self.data_format)
        return self.activation(y) if callable(self.activation) else y
