"""Times one convolution through each interface that users call, beside PyTorch's."""

import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import dask.array as da
import numpy as np
import torch

import tfconv as tc
from benchmarks.report import Table, milliseconds, number
from benchmarks.timing import SPINNING_SECONDS, time_in_turns
from tfconv import distributed, nn, train
from tfconv.interop import arrayfire, graphdef, onnx

Calls = dict[str, Callable[[], object]]
# The shapes of the input, with its channels last, and of the filter.
LAYERS = (
    ((1, 9, 11, 3), (3, 3, 3, 5)),
    ((2, 37, 29, 24), (3, 3, 24, 40)),
    ((6, 75, 83, 52), (3, 3, 52, 60)),
)
BATCHES = 8  # in each call of `fit`


def forward_passes(array: np.ndarray, w: np.ndarray, layout: str) -> Calls:
    conv = functools.partial(tc.conv2D, padding=1, data_format=layout)
    session, x = tc.Session(), tc.placeholder(array.dtype, array.shape, "x")
    y = conv(x, w, name="y")
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(Path(folder, "model"), x, y)
        models = {"ONNX": onnx.load(Path(folder, "model"))}
    models["GraphDef"] = graphdef.load(graphdef.as_graph_def(y))
    calls: Calls = {
        "compile": functools.partial(session.compile(y, [x]), array),
        "run": lambda: session.run(y, {x: array}),
        "jit": functools.partial(tc.jit(conv), array, w),
        "evaluate": lambda: tc.evaluate(conv(array, w)),
    }
    for name, model in models.items():
        compiled = session.compile(model.outputs["y"], [model.inputs["x"]])
        calls[name] = functools.partial(compiled, array)
    if layout == "NCHW":  # which is ArrayFire's order in memory
        jitted = tc.jit(lambda a, k: arrayfire.convolve2NN(a, k, 1, 1, 1))
        calls["ArrayFire, by jit"] = functools.partial(jitted, array.T, np.asfortranarray(w))
    lazy = distributed.evaluate(y, {x: da.from_array(array, (1, -1, -1, -1))})
    return calls | {"Dask": lazy.compute}


def training_steps(array: np.ndarray, w: np.ndarray, layout: str) -> Calls:
    x = tc.placeholder(array.dtype, [None, *array.shape[1:]], "x")
    y = nn.Convolution(weights=w, padding=1, data_format=layout)(x)
    graph = train.TrainingGraph(x, loss=tc.reduce_mean(y * y), optimizer=train.SGD(1e-9))
    data = {"x": np.concatenate([array] * BATCHES)}
    return {
        "step": lambda: graph.step({"x": array}),
        "forward, gradient, update": lambda: (
            graph.forward({"x": array}),
            graph.gradient(),
            graph.update(),
        ),
        "fit": lambda: graph.fit(data, 1, len(array), progress=False),
    }


def in_pytorch(array: np.ndarray, w: np.ndarray, layout: str) -> tuple[float, float]:
    """The seconds for a forward pass, and for a training step."""
    x = torch.from_numpy(array).permute((0, 3, 1, 2) if layout == "NHWC" else (0, 1, 2, 3))
    layer = torch.nn.Conv2d(*w.shape[2:], w.shape[:2], padding=1)
    layer.to(memory_format=torch.channels_last if layout == "NHWC" else torch.contiguous_format)
    optimizer, weights = torch.optim.SGD(layer.parameters(), 1e-9), layer.weight.detach()

    def step() -> None:
        optimizer.zero_grad()
        layer(x).square().mean().backward()
        optimizer.step()

    taken = time_in_turns({"forward": lambda: torch.conv2d(x, weights, padding=1), "step": step})
    time.sleep(SPINNING_SECONDS)
    return taken["forward"], taken["step"]


def main() -> None:
    random, columns = np.random.default_rng(0), {}
    for shape, taps in LAYERS:
        for layout, axes in (("NHWC", (0, 1, 2, 3)), ("NCHW", (0, 3, 1, 2))):
            x, w = (random.standard_normal(each, "float32") for each in (shape, taps))
            problem = x.transpose(axes).copy(), w, layout
            column = columns[f"{'×'.join(map(str, shape))} {layout}"] = {}
            for calls, peer in zip(
                (forward_passes, training_steps), in_pytorch(*problem), strict=True
            ):
                for name, taken in time_in_turns(calls(*problem)).items():
                    seconds = taken / (BATCHES if name == "fit" else 1)
                    column[name] = f"{milliseconds(seconds)}, {number(peer / seconds, 'x')}"
    table = Table("Interface", *columns, first_width=26)
    for name in column:
        table.row(name, *(each.get(name, "") for each in columns.values()))


if __name__ == "__main__":
    main()
