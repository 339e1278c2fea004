"""The networks as ONNX models, with seeded weights and with biases in place of batch norm."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.networks.table import Network

CLASSES = 1000
# Weights have variance gain / fan-in. 2 makes up for what a ReLU drops, and the last layer of a
# residual branch gets little so that the sum does not double in every block.
RECTIFIED, LINEAR, RESIDUAL = 2.0, 1.0, 0.25
# Expansion, channels, blocks and stride.
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class Features(NamedTuple):
    name: str
    channels: int


class Layers:
    """Collects the nodes and weights of a network with `rank` spatial axes."""

    def __init__(self, rank: int, *, normalised: bool = False) -> None:
        """If `normalised`, a batch normalisation takes the place of each convolution's bias."""
        self._normalised = normalised
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self._rank, self._random = rank, np.random.default_rng(0)

    def node(self, op: str, x: Features, *more: str, channels: int = 0, **options: Any) -> Features:
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, [x.name, *more], [name], name, **options))
        return Features(name, channels or x.channels)

    def conv(
        self,
        x: Features,
        channels: int,
        taps: int,
        stride: int = 1,
        groups: int = 1,
        gain: float = RECTIFIED,
    ) -> Features:
        shape = (channels, x.channels // groups, *[taps] * self._rank)
        parameters = self._parameters(shape, channels, gain / math.prod(shape[1:]))
        window = self._window(taps, stride, taps // 2)
        if self._normalised:
            y = self.node("Conv", x, parameters[0], channels=channels, group=groups, **window)
            vectors = (np.full(channels, value, "float32") for value in (1, 0, 0, 1))
            return self.node("BatchNormalization", y, *map(self._weight, vectors))
        return self.node("Conv", x, *parameters, channels=channels, group=groups, **window)

    def up(self, x: Features, channels: int) -> Features:
        shape = (x.channels, channels, *[2] * self._rank)
        parameters = self._parameters(shape, channels, LINEAR / x.channels)
        return self.node("ConvTranspose", x, *parameters, channels=channels, **self._window(2, 2))

    def max_pool(self, x: Features, taps: int, pad: int = 0) -> Features:
        return self.node("MaxPool", x, **self._window(taps, 2, pad))

    def relu(self, x: Features) -> Features:
        return self.node("Relu", x)

    def relu6(self, x: Features) -> Features:
        return self.node("Clip", x, *(self._weight(np.array(end, "float32")) for end in (0, 6)))

    def classify(self, x: Features) -> Features:
        pooled = self.node("Flatten", self.node("GlobalAveragePool", x))
        parameters = self._parameters((CLASSES, x.channels), CLASSES, LINEAR / x.channels)
        return self.node("Gemm", pooled, *parameters, channels=CLASSES, transB=1)

    def _window(self, taps: int, stride: int, pad: int = 0) -> dict[str, Any]:
        rank = self._rank
        return {"kernel_shape": [taps] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}

    def _parameters(self, shape: tuple[int, ...], outputs: int, variance: float) -> list[str]:
        weights = self._random.standard_normal(shape, "float32") * math.sqrt(variance)
        bias = self._random.standard_normal(outputs, "float32") * 0.1
        return [self._weight(weights), self._weight(bias)]

    def _weight(self, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(array, f"weight_{len(self.weights)}"))
        return self.weights[-1].name


def resnet(net: Layers, x: Features, depths: Sequence[int], bottleneck: bool) -> Features:
    x = net.max_pool(net.relu(net.conv(x, 64, 7, stride=2)), 3, pad=1)
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if bottleneck:
                y = net.relu(net.conv(net.relu(net.conv(x, width, 1)), width, 3, stride))
                y = net.conv(y, 4 * width, 1, gain=RESIDUAL)
            else:
                y = net.conv(net.relu(net.conv(x, width, 3, stride)), width, 3, gain=RESIDUAL)
            if x.channels != y.channels:
                x = net.conv(x, y.channels, 1, stride, gain=LINEAR)
            x = net.relu(net.node("Add", y, x.name))
    return net.classify(x)


def mobilenet_v2(net: Layers, x: Features) -> Features:
    x = net.relu6(net.conv(x, 32, 3, stride=2))
    for expansion, channels, blocks, stride in MOBILENET_STAGES:
        for block in range(blocks):
            y = x if expansion == 1 else net.relu6(net.conv(x, expansion * x.channels, 1))
            y = net.relu6(net.conv(y, y.channels, 3, 1 if block else stride, groups=y.channels))
            y = net.conv(y, channels, 1, gain=RESIDUAL if block else LINEAR)
            x = net.node("Add", y, x.name) if block else y
    return net.classify(net.relu6(net.conv(x, 1280, 1)))


def unet(net: Layers, x: Features, widths: Sequence[int]) -> Features:
    def level(x: Features, width: int) -> Features:
        return net.relu(net.conv(net.relu(net.conv(x, width, 3)), width, 3))

    skips = []
    for width in widths[:-1]:
        skips.append(level(x, width))
        x = net.max_pool(skips[-1], 2)
    x = level(x, widths[-1])
    for skip in reversed(skips):
        up = net.up(x, skip.channels)
        x = level(net.node("Concat", skip, up.name, channels=2 * up.channels, axis=1), up.channels)
    return net.conv(x, 2, 1, gain=LINEAR)


ARCHITECTURES: dict[str, Callable[[Layers, Features], Features]] = {
    "resnet18": functools.partial(resnet, depths=(2, 2, 2, 2), bottleneck=False),
    "resnet50": functools.partial(resnet, depths=(3, 4, 6, 3), bottleneck=True),
    "mobilenetv2": mobilenet_v2,
    "unet": functools.partial(unet, widths=(32, 64, 128, 256)),
    "unet3d": functools.partial(unet, widths=(16, 32, 64)),
    "tiny": functools.partial(unet, widths=(16, 32)),
}


def build(network: Network) -> onnx.ModelProto:
    shape = network.input_shape
    net = Layers(len(shape) - 2, normalised=network.normalised)
    result = ARCHITECTURES[network.architecture](net, Features("input", shape[1]))
    graph = helper.make_graph(
        net.nodes,
        network.label,
        [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(result.name, onnx.TensorProto.FLOAT, None)],
        net.weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
