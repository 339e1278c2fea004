"""The LSTM benchmark's rows, and the side of a race that runs inside a contender's process.

The peers that read ONNX get what PyTorch's exporter writes. Training is a step of SGD with momentum
on the mean square of the output.
"""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import contenders, reference, worker
from benchmarks.contenders import PYTORCH, TFCONV
from benchmarks.contenders.base import Settings
from benchmarks.networks import runtimes
from benchmarks.timing import time_once, time_warm
from benchmarks.training.worker import LEARNING_RATE, MOMENTUM, Trainer


class Row(NamedTuple):
    label: str
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int
    bidirectional: bool = False
    training: bool = False

    @property
    def sizes(self) -> str:
        layers = f"{self.layers}" + " both ways" * self.bidirectional
        return f"{self.steps}×{self.batch}, {self.inputs}→{self.hidden}, {layers}"


ROWS = (
    Row("stream", 100, 1, 128, 256, 2),
    Row("bidirectional", 128, 32, 256, 256, 2, True),
    Row("small", 50, 64, 32, 64, 1),
    Row("odd-narrow", 301, 3, 13, 37, 1, True),
    Row("odd-deep", 77, 9, 81, 150, 3),
    Row("odd-wide", 41, 5, 203, 650, 1),
)


def write_data(row: Row, folder: Path) -> None:
    import torch

    torch.set_num_threads(1)
    module, x = _module(row), torch.tensor(_input(row))
    np.savez(folder / "weights.npz", **{k: v.numpy() for k, v in module.state_dict().items()})
    if row.training:
        trainer = _pytorch_trainer(row)
        trainer.step()
        np.save(folder / "exact.npy", trainer.first_gradient())
        return
    np.save(folder / "exact.npy", module(x)[0].detach().numpy())
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), folder / "lstm.onnx", input_names=["input"], dynamo=False)


def list_variants(name: str, settings: Settings, row: Row) -> list[str]:
    contenders.load(name, settings)
    return ["plain"]


def audition(name: str, settings: Settings, row: Row, folder: Path, variant: str) -> float:
    if row.training:
        call, read = _pytorch_trainer(row) if name == PYTORCH else _trainer(settings, row, folder)
        call()
    else:
        call = read = _inference(name, settings, row, folder)
    reference.check(np.asarray(read()), np.load(folder / "exact.npy"), "float32")
    worker.samplers[variant] = functools.partial(time_warm, call)
    return min(time_once(call) for _ in range(2))


def _input(row: Row) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((row.steps, row.batch, row.inputs), "float32")


def _module(row: Row) -> Any:
    import torch

    torch.manual_seed(0)
    return torch.nn.LSTM(row.inputs, row.hidden, row.layers, bidirectional=row.bidirectional)


def _built(row: Row, folder: Path) -> tuple[Any, Any, Any]:
    import tfconv as tc
    from tfconv import nn

    layer = nn.LSTM.from_pytorch(dict(np.load(folder / "weights.npz")), batch_first=False)
    x = tc.placeholder("float32", [None, None, row.inputs])
    return layer, x, layer(x)


def _inference(name: str, settings: Settings, row: Row, folder: Path) -> Callable[[], Any]:
    if name == TFCONV:
        _, x, y = _built(row, folder)
        return functools.partial(
            contenders.load(name, settings).session.compile(y, [x]), _input(row)
        )
    if name == PYTORCH:
        import torch

        module, x = _module(row), torch.tensor(_input(row))
        return lambda: module(x)[0]
    return runtimes.variants(name, settings)["plain"](folder / "lstm.onnx", _input(row))


def _trainer(settings: Settings, row: Row, folder: Path) -> Trainer:
    import tfconv as tc
    from tfconv import train

    layer, x, y = _built(row, folder)
    session = contenders.load(TFCONV, settings).session
    optimizer, loss = train.SGD(LEARNING_RATE, MOMENTUM), tc.reduce_mean(y * y)
    step = session.compile([loss, optimizer.minimize(loss)], [x])
    slot = optimizer.slots(layer.variables["l0_weights"])["momentum"]
    gradient = tc.transpose(tc.reshape(slot[:, 0], [row.inputs, -1])) / LEARNING_RATE
    return Trainer(functools.partial(step, _input(row)), lambda: session.run(gradient))


def _pytorch_trainer(row: Row) -> Trainer:
    import torch

    module, x = _module(row), torch.tensor(_input(row))
    optimizer = torch.optim.SGD(module.parameters(), LEARNING_RATE, MOMENTUM, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.enable_grad():
            module(x)[0].square().mean().backward()
        optimizer.step()

    return Trainer(step, lambda: np.asarray(module.weight_ih_l0.grad))
