"""A training step in tfconv, on a model that is loaded from ONNX or built from layers."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tfconv as tc
from benchmarks.training.worker import LEARNING_RATE, MOMENTUM, Trainer
from tfconv import nn, train
from tfconv.interop.onnx import load

FIRST = "CHANNEL_FIRST"
# The input, the logits, the first layer's weights, and their axes in the order OIHW.
Built = tuple[tc.Tensor, tc.Tensor, tc.Tensor, list[int]]


def trainer(
    session: tc.Session, build: Callable[[Path], Built], path: Path, batch: np.ndarray,
    labels: np.ndarray,
) -> Trainer:  # fmt: skip
    x, logits, weights, axes = build(path)
    t = tc.placeholder(labels.dtype, labels.shape)
    optimizer = train.SGD(LEARNING_RATE, MOMENTUM)
    loss = train.losses.softmax_cross_entropy(logits, t, axis=1)
    graph = train.TrainingGraph(x, loss=loss, labels=t, optimizer=optimizer, session=session)
    gradient = tc.transpose(optimizer.slots(weights)["momentum"], axes) / LEARNING_RATE
    return Trainer(lambda: graph.step({x: batch, t: labels}), lambda: session.run(gradient))


def _loaded(path: Path) -> Built:
    model = load(path, trainable=True)
    [x], [y] = model.inputs.values(), model.outputs.values()
    return x, y, model.variables["weight_0"], list(range(x.ndim))


def _layered(path: Path) -> Built:
    graph = onnx.load(path).graph
    arrays = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    shape = [axis.dim_value for axis in graph.input[0].type.tensor_type.shape.dim]
    tensors, layers = {"input": tc.placeholder("float32", shape)}, []
    for node in graph.node:
        layers.append(_layer(node, len(shape) - 2, [arrays[n] for n in node.input if n in arrays]))
        operands = [tensors[name] for name in node.input if name in tensors]
        options = {"training": True} if isinstance(layers[-1], nn.Layer) else {}
        tensors[node.name] = layers[-1](*operands, **options)
    axes = [len(shape) - 1, len(shape) - 2, *range(len(shape) - 2)]
    return tensors["input"], tensors[node.name], layers[0].variables["weights"], axes


def _layer(node: onnx.NodeProto, rank: int, arrays: list[np.ndarray]) -> Callable[..., tc.Tensor]:
    options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    window = {"strides": options.get("strides"), "padding": options.get("pads", [])[:rank]}
    if node.op_type in ("Conv", "ConvTranspose"):
        return nn.Convolution(
            weights=arrays[0], bias=len(arrays) > 1 and arrays[1], layout="OIHW",
            groups=options.get("group", 1), transposed=node.op_type != "Conv",
            data_format=FIRST, **window,
        )  # fmt: skip
    if node.op_type == "Gemm":
        weights, bias = tc.variable(arrays[0].T), tc.variable(arrays[1])
        return lambda x: x @ weights + bias
    return {
        "BatchNormalization": nn.BatchNorm(epsilon=1e-5, data_format=FIRST),
        "MaxPool": functools.partial(
            tc.max_pool, ksize=options.get("kernel_shape"), data_format=FIRST, **window
        ),
        "Relu": tc.relu,
        "Clip": tc.relu6,
        "Add": tc.add,
        "Concat": lambda *parts: tc.concat(parts, 1),
        "GlobalAveragePool": lambda x: tc.reduce_mean(x, (2, 3), keepdims=True),
        "Flatten": nn.flatten,
    }[node.op_type]


WAYS = {"ONNX": _loaded, "layers": _layered}
