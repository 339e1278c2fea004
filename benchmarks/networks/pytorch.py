"""The benchmark's ONNX models as the calls that an eager PyTorch module would make."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

from benchmarks.contenders.torch import CHANNELS_LAST


def _operation(node: onnx.NodeProto, rank: int) -> Callable[..., torch.Tensor]:
    options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    window = {"stride": options.get("strides"), "padding": options.get("pads", [])[:rank]}

    def spatial(name: str, **more: Any) -> Callable[..., torch.Tensor]:
        return functools.partial(getattr(functional, f"{name}{rank}d"), **window, **more)

    # In these models nothing else reads the first operand of an activation or a sum.
    operations: dict[str, Callable[..., torch.Tensor]] = {
        "Conv": spatial("conv", groups=options.get("group")),
        "ConvTranspose": spatial("conv_transpose"),
        "MaxPool": spatial("max_pool", kernel_size=options.get("kernel_shape")),
        "BatchNormalization": lambda x, scale, offset, mean, variance: functional.batch_norm(
            x, mean, variance, scale, offset, training=True
        ),
        "Relu": torch.relu_,
        "Clip": lambda x, low, high: functional.hardtanh_(x, low.item(), high.item()),
        "Add": torch.Tensor.add_,
        "Concat": lambda *parts: torch.cat(parts, 1),
        "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
        "Flatten": lambda x: x.flatten(1),
        "Gemm": functional.linear,
    }
    return operations[node.op_type]


class Module:
    """A model with its input. Calling it gives its result."""

    def __init__(
        self, path: Path, batch: np.ndarray, channels_last: bool, device: str = "cpu"
    ) -> None:
        rank = batch.ndim - 2
        memory_format = CHANNELS_LAST[rank] if channels_last else torch.contiguous_format

        def tensor(array: np.ndarray) -> torch.Tensor:
            plain = torch.tensor(array, device=device if array.ndim else "cpu")
            return plain.clone(memory_format=memory_format) if array.ndim == batch.ndim else plain

        graph = onnx.load(path).graph
        self._given = {w.name: tensor(numpy_helper.to_array(w)) for w in graph.initializer}
        self._given["input"] = tensor(batch)
        learned = (node for node in graph.node if node.op_type not in ("Add", "Clip", "Concat"))
        self.parameters = [self._given[name] for node in learned for name in node.input[1:3]]
        self._last_reader = {name: node.name for node in graph.node for name in node.input}
        self._steps = [(_operation(node, rank), list(node.input), node.name) for node in graph.node]

    def __call__(self) -> torch.Tensor:
        values = dict(self._given)
        for operation, inputs, name in self._steps:
            operands = [
                values.pop(i) if self._last_reader[i] == name else values[i] for i in inputs
            ]
            values[name] = operation(*operands)
        return values[name]


VARIANTS: dict[str, Callable[[Path, np.ndarray], Callable[[], Any]]] = {
    "channels last": functools.partial(Module, channels_last=True),
    "channels first": functools.partial(Module, channels_last=False),
}
