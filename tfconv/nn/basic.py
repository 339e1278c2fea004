"""Dense layers, batch normalisation, dropout, and layers in sequence."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import attrs
import numpy as np

from tfconv.graph.arrays import as_amount, as_count, as_flag, as_fraction
from tfconv.graph.errors import ArgumentError, ArgumentTypeError
from tfconv.graph.tensor import Tensor
from tfconv.nn.fields import setting
from tfconv.nn.initializers import Initializer, as_initializer
from tfconv.nn.layer import Activation, Layer, as_activation, weights_dtype
from tfconv.ops.array import as_floating, as_tensor, as_type
from tfconv.ops.elementwise import where
from tfconv.ops.normalization import batch_norm, channel_axis, moments
from tfconv.ops.options import DataFormat
from tfconv.ops.random import dropped
from tfconv.ops.shaping import extents, reshape
from tfconv.ops.sources import TensorLike
from tfconv.ops.training import in_training

Step = Layer | Callable[[Tensor], Tensor]


@attrs.define(eq=False, slots=False)
class Dense(Layer):
    """activation(x @ weights + bias), over the last axis. The weights are [in, features]."""

    features: int = setting(as_count, "Dense: features")
    activation: Activation = attrs.field(default=None, converter=as_activation)
    bias: bool = setting(as_flag, "Dense: bias", default=True, kw_only=True)
    initializer: Initializer = attrs.field(
        default="glorot_uniform", kw_only=True, converter=as_initializer
    )

    def forward(self, x: Tensor, training: bool) -> Tensor:
        x = as_floating(x, "Dense: x")
        shape, dtype = (self.known_extent(x, -1), self.features), weights_dtype(x)
        weights = self.variable("weights", self.draw(self.initializer, shape, dtype, shape))
        y: Tensor = x @ as_type(weights, x.dtype)
        if self.bias:
            y += as_type(self.variable("bias", np.zeros(self.features, dtype)), x.dtype)
        return self.activation(y) if callable(self.activation) else y


@attrs.define(eq=False, slots=False)
class BatchNorm(Layer):
    """Standardises each channel: by the batch in training, and otherwise by running statistics.

    A training step keeps the share `momentum` of those, and takes the rest from the batch.
    """

    momentum: float = setting(as_fraction, "BatchNorm: momentum", default=0.9)
    epsilon: float = setting(as_amount, "BatchNorm: epsilon", default=1e-3)
    data_format: DataFormat | str = attrs.field(default=DataFormat.CHANNEL_LAST, kw_only=True)

    def forward(self, x: Tensor, training: bool) -> Tensor:
        x = as_floating(x, "BatchNorm: x")
        axis = channel_axis("BatchNorm", x, self.data_format)
        shape, dtype = (self.known_extent(x, axis),), weights_dtype(x)
        zeros, ones = (self.draw(fill, shape, dtype, (1, 1)) for fill in ("zeros", "ones"))
        scale = self.variable("scale", ones)
        offset = self.variable("offset", zeros)
        running = [
            self.variable("mean", zeros, trainable=False),
            self.variable("variance", ones, trainable=False),
        ]
        wide, statistics = as_type(x, scale.dtype), running
        if training:
            of_batch: Iterable[Tensor] = moments(wide, [n for n in range(x.ndim) if n != axis])
            if not all(x.spec.shape):  # an empty batch has no moments
                has_samples = as_tensor(math.prod(extents(x)), "BatchNorm: x") > 0
                of_batch = map(where, [has_samples] * 2, of_batch, running)
            statistics = [
                in_training(value, variable, {variable: value}, self.momentum)
                for variable, value in zip(running, of_batch, strict=True)
            ]
        mean, variance = statistics
        y = batch_norm(
            wide, mean, variance, offset, scale, self.epsilon, data_format=self.data_format
        )
        return as_type(y, x.dtype)


@attrs.define(eq=False, slots=False)
class Dropout(Layer):
    """`tc.dropout` in training. Its seed is a variable, so that a checkpoint has it."""

    rate: float = setting(as_fraction, "Dropout: rate")
    _uses: int = attrs.field(default=0, init=False, repr=False)

    def forward(self, x: Tensor, training: bool) -> Tensor:
        seed = self.variable("seed", np.int64(self.derived_seed("dropout")), trainable=False)
        if not training or self.rate == 0:
            return x
        self._uses += 1  # each use has masks of its own
        return dropped(as_floating(x, "Dropout: x"), self.rate, self._uses, seed)


def _as_steps(steps: Iterable[Step]) -> tuple[Step, ...]:
    if not isinstance(steps, Iterable):
        raise ArgumentTypeError(f"Sequential takes a list of layers and functions, not {steps!r}")
    for step in (steps := tuple(steps)):
        if not callable(step) or isinstance(step, type):
            raise ArgumentTypeError(f"Sequential: {step!r} is neither a layer nor a function")
    return steps


@attrs.define(eq=False, slots=False)
class Sequential(Layer):
    """Layers, and functions of one tensor, each applied to the result of the one before."""

    layers: tuple[Step, ...] = attrs.field(converter=_as_steps)

    @property
    def sublayers(self) -> dict[str, Layer]:
        found: dict[str, Layer] = {}
        for index, step in enumerate(self.layers):
            if (
                isinstance(step, Layer)
                and found.setdefault(step.name or str(index), step) is not step
            ):
                raise ArgumentError(f"Sequential: two layers are called {step.name or index!r}")
        return found

    def __getitem__(self, key: int | str) -> Step:
        return self.sublayers[key] if isinstance(key, str) else self.layers[key]

    def forward(self, x: Tensor, training: bool) -> Tensor:
        for index, step in enumerate(self.layers):
            if isinstance(step, Layer) and isinstance(x, tuple):
                raise ArgumentError(
                    f"Sequential: step {index} takes one tensor, but the one before it gives "
                    f"{len(x)} results; put a function that picks one between them"
                )
            x = step(x, training) if isinstance(step, Layer) else step(x)
        return x


def flatten(x: TensorLike) -> Tensor:
    """Each sample as one row."""
    tensor = as_tensor(x, "flatten: x")
    batch, *others = extents(tensor) or [1]
    return reshape(tensor, [batch, math.prod(others)])
