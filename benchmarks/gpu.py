"""Times the GPU engine beside PyTorch with cuDNN: layers, ResNet-50 and an LSTM.

Each side takes its own kind of array on the GPU, and a call is timed until its result is ready.
cuDNN is autotuned, in its best layout and with TF32 off; its time with TF32 stands beside that.
With `--engine cpu`, a rehearsal at batch 1 runs on the processor.
"""

import argparse
import functools
import importlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import onnx
import torch

import tfconv as tc
from benchmarks.contenders.torch import CHANNELS_LAST
from benchmarks.networks import models, pytorch
from benchmarks.networks.table import RESNET_50
from benchmarks.report import Table, number
from benchmarks.training.worker import LEARNING_RATE, MOMENTUM
from benchmarks.workloads import Layer, Pass
from tfconv import nn, train
from tfconv.interop.onnx import load

LAYERS = (
    Layer("3x3-56", 64, (56, 56), 64, 64, (3, 3)),
    Layer("3x3-14", 64, (14, 14), 256, 256, (3, 3)),
    Layer("1x1", 64, (28, 28), 128, 512, (1, 1)),
    Layer("stem", 64, (224, 224), 3, 64, (7, 7), stride=2),
    Layer("grouped", 64, (56, 56), 128, 128, (3, 3), groups=32),
    Layer("3d", 2, (64, 64, 64), 32, 32, (3, 3, 3)),
    Layer("depthwise3", 64, (56, 56), 144, 144, (3, 3), groups=144),
    Layer("depthwise7", 64, (56, 56), 96, 96, (7, 7), groups=96),
    Layer("depthwise31", 32, (28, 28), 256, 256, (31, 31), groups=256),
)
# With the relative L2 distance at which the two sides agree. Most of it is cuDNN's error.
DTYPES = {"float32": 1e-4, "float16": 5e-3, "float64": 1e-12}

Call = Callable[[], Any]


class Race(NamedTuple):
    ours: Call
    theirs: Sequence[Call]  # their variants


@attrs.frozen
class Bench:
    session: tc.Session
    device: str

    def batch(self, size: int) -> int:
        return size if self.device == "cuda" else 1

    def random(self, *shape: int, dtype: str = "float32") -> torch.Tensor:
        return torch.randn(shape, dtype=getattr(torch, dtype), device=self.device)

    def ours(self, fetches: Any, feeds: dict[tc.Tensor, torch.Tensor]) -> Call:
        library = importlib.import_module("cupy" if self.device == "cuda" else "numpy")
        arrays = map(library.from_dlpack, feeds.values())
        return functools.partial(self.session.compile(fetches, list(feeds)), *arrays)

    def their_seconds(self, race: Race) -> float:
        wait = torch.cuda.current_stream().synchronize if self.device == "cuda" else lambda: None
        return min(self.seconds(call, wait) for call in race.theirs)

    def seconds(self, call: Call, wait: Call = lambda: None) -> float:
        samples: list[float] = []
        while len(samples) < 5 or (sum(samples[2:]) < 0.1 and len(samples) < 200):
            start = time.perf_counter()
            call()
            wait()
            samples.append(time.perf_counter() - start)
        return statistics.median(samples[2:])  # the first ones compile and tune

    def report(self, table: Table, labels: Sequence[str], race: Race, tolerance: float) -> float:
        torch.backends.cudnn.allow_tf32 = False
        found = torch.from_dlpack(race.ours()).double()
        expected = race.theirs[0]().double()
        if not (error := float((found - expected).norm() / expected.norm())) <= tolerance:
            raise AssertionError(f"{labels}: the results differ by {error:.1e}")
        ours, theirs = self.seconds(race.ours), self.their_seconds(race)
        torch.backends.cudnn.allow_tf32 = True
        times = ours, theirs, self.their_seconds(race)
        table.row(*labels, *(number(each * 1e6) for each in times), number(theirs / ours, "x"))
        return theirs / ours

    def layer(self, layer: Layer, dtype: str) -> Iterator[tuple[str, Race]]:
        rank, depth = layer.rank, layer.in_channels // layer.groups
        x = self.random(self.batch(layer.batch), *layer.extents, layer.in_channels, dtype=dtype)
        w = self.random(*layer.taps, depth, layer.out_channels, dtype=dtype) / 16
        source, weights = (tc.placeholder(dtype, list(each.shape)) for each in (x, w))
        y = tc.conv(source, weights, padding=layer.pads, strides=layer.strides)
        slope = tc.placeholder(dtype, y.shape)
        dy = self.random(*y.shape, dtype=dtype)
        dx, dw = tc.gradients(y, [source, weights], slope)
        window = layer.strides, layer.pads_before, layer.dilations, False, [0] * rank, layer.groups

        def theirs(pass_: Pass, x: Any, w: Any, dy: Any) -> torch.Tensor:
            if pass_ is Pass.FORWARD:
                return torch.convolution(x, w, None, *window).movedim(1, -1)
            wanted = [pass_ is Pass.INPUT_GRADIENT, pass_ is Pass.FILTER_GRADIENT, False]
            dx, dw, _ = torch.ops.aten.convolution_backward(dy, x, w, None, *window, wanted)
            return dx.movedim(1, -1) if wanted[0] else dw.movedim((0, 1), (-1, -2))

        turned = x.movedim(-1, 1), w.movedim((-1, -2), (0, 1)), dy.movedim(-1, 1)
        layouts = [
            [each.contiguous(memory_format=layout) for each in turned]
            for layout in (CHANNELS_LAST[rank], torch.contiguous_format)
        ]
        feeds = {source: x, weights: w}, {slope: dy, weights: w}, {source: x, slope: dy}
        for pass_, ours in zip(Pass, map(self.ours, (y, dx, dw), feeds), strict=True):
            yield (
                pass_.value,
                Race(ours, [functools.partial(theirs, pass_, *each) for each in layouts]),
            )

    def resnet(self, folder: Path) -> Iterator[tuple[str, Race]]:
        x = self.random(self.batch(64), *RESNET_50.input_shape[1:])
        onnx.save(
            models.build(attrs.evolve(RESNET_50, input_shape=tuple(x.shape))), path := folder / "m"
        )
        model = load(path, trainable=True)
        modules = [
            pytorch.Module(path, x.cpu().numpy(), last, self.device) for last in (True, False)
        ]
        (source,), (y,) = model.inputs.values(), model.outputs.values()
        yield from self.both_ways(source, y, x, [(each, each.parameters) for each in modules])

    def lstm(self) -> Iterator[tuple[str, Race]]:
        module = torch.nn.LSTM(256, 256, 2, bidirectional=True)
        x = self.random(128, self.batch(32), 256)
        source = tc.placeholder("float32", list(x.shape))
        y = nn.LSTM.from_pytorch(module.state_dict(), batch_first=False)(source)
        module.to(self.device)
        yield from self.both_ways(source, y, x, [(lambda: module(x)[0], list(module.parameters()))])

    def both_ways(
        self, source: tc.Tensor, y: tc.Tensor, x: torch.Tensor, variants: Sequence[tuple[Call, Any]]
    ) -> Iterator[tuple[str, Race]]:
        """Inference, and then a step of SGD with momentum on the result's mean square."""
        inference = [torch.no_grad()(forward.__call__) for forward, _ in variants]
        yield "inference", Race(self.ours(y, {source: x}), inference)
        loss = tc.reduce_mean(y * y)
        step = self.ours([loss, train.SGD(LEARNING_RATE, MOMENTUM).minimize(loss)], {source: x})
        yield "training", Race(lambda: step()[0], [_stepper(*each) for each in variants])


def _stepper(forward: Call, parameters: Sequence[torch.Tensor]) -> Call:
    trained = [each.requires_grad_() for each in parameters]
    optimizer = torch.optim.SGD(trained, LEARNING_RATE, MOMENTUM, fused=True)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := forward().square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parts", nargs="+", choices=(parts := [*DTYPES, "models"]), default=parts)
    arguments = parser.parse_args()
    bench = Bench(tc.Session(arguments.engine), arguments.engine)
    torch.backends.cudnn.benchmark = True
    for part in arguments.parts:
        table = Table(part, "Pass     ", "tfconv µs", "PyTorch µs", "With TF32 µs", "vs PyTorch")
        with tempfile.TemporaryDirectory() as folder:
            if part == "models":
                groups = {"resnet50": bench.resnet(Path(folder)), "lstm": bench.lstm()}
            else:
                layers = LAYERS[:2] if part == "float64" else LAYERS
                groups = {layer.name: bench.layer(layer, part) for layer in layers}
            ratios = [
                bench.report(table, (name, kind), race, DTYPES.get(part, 1e-3))
                for name, races in groups.items()
                for kind, race in races
            ]
        mean = statistics.geometric_mean(ratios)
        print(f"\n- Geometric mean {mean:.2f}x, minimum {min(ratios):.2f}x.\n")


if __name__ == "__main__":
    main()
