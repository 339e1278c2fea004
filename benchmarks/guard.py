"""The share of Winograd tiles that the guard sends the direct way, on a trained ResNet-18.

The weights and the preprocessing are those of examples/resnet18.py. The batch holds photographs
that scikit-image ships, and the gradients are those of the cross-entropy with each one's top class.
Tiles are weighted by their outputs. Each count comes from a counter compiled into the kernel.
"""

import argparse
import math
import os
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image
from skimage import data

import tfconv as tc
from benchmarks.report import MISSING, Table
from examples import resnet18
from tfconv.engines.cpu.algorithms.sorting import Sorted, Sorter
from tfconv.engines.cpu.boxes import Box
from tfconv.engines.cpu.codegen import Function

PHOTOGRAPHS = (data.chelsea, data.astronaut, data.coffee, data.rocket)
PASSES = ("Forward", "Input gradient", "Filter gradient")

# The outputs that were refused, and all that were sorted.
_counters = np.zeros(2, np.int64)
_sort = Sorter.call


def _counted_sort(
    sorter: Sorter, k: Function, tiles: Any, layout: Any, box: Box, *others: Any
) -> Sorted:
    found = _sort(sorter, k, tiles, layout, box, *others)
    counters = k.int(_counters.ctypes.data).pointer()
    counters.fetch_add(found.refused)
    (counters + 1).fetch_add(math.prod(box.counts))
    return found


def layers(session: tc.Session) -> Iterator[tuple[str, list[tc.Tensor]]]:
    """For each 3x3 convolution, its three passes on the arrays that they meet in the network."""
    batch = np.concatenate([resnet18.prepare(Image.fromarray(load())) for load in PHOTOGRAPHS])
    weights, images = resnet18.fetch_weights(), tc.placeholder("float32", batch.shape)
    results = resnet18.resnet18(images, weights)
    logits = results.pop("logits")
    is_top = tc.equal(logits, tc.reduce_max(logits, axis=1, keepdims=True))
    loss = -tc.reduce_sum(tc.where(is_top, tc.log_softmax(logits), 0.0))
    ys = list(results.values())
    fetches = [y.node.inputs[0] for y in ys], tc.gradients(loss, ys)
    for name, y, x, dy in zip(results, ys, *session.run(fetches, {images: batch}), strict=True):
        w = weights[f"{name}.weight"].transpose(2, 3, 1, 0)
        if len(w) == 3:
            options: Any = {"padding": 1, "strides": x.shape[1] // y.shape[1]}
            passes = [
                tc.conv2D(x, w, **options),
                tc.conv2DBackpropInput(x.shape, w, dy, **options),
                tc.conv2DBackpropFilter(x, w.shape, dy, **options),
            ]
            yield name, passes


def count(session: tc.Session, tensor: tc.Tensor) -> np.ndarray:
    _counters[:] = 0
    session.run(tensor)
    return _counters.copy()


def shares(counts: np.ndarray) -> list[str]:
    return [f"{refused / total:.2%}" if total else MISSING for refused, total in counts]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    table, totals = Table("Layer", *PASSES), np.zeros((len(PASSES), 2), np.int64)
    with (
        # Kernels that hold this process's addresses must not reach the real cache.
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TFCONV_CACHE_DIR=cache),
        mock.patch.object(Sorter, "call", _counted_sort),
        tc.Session() as session,
    ):
        for name, passes in layers(session):
            counts = np.array([count(session, tensor) for tensor in passes])
            totals += counts
            table.row(name, *shares(counts))
    table.row("all", *shares(totals))


if __name__ == "__main__":
    main()
