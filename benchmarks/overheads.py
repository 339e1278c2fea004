"""The measurements of `benchmarks.startup`, each meant for a fresh process."""

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import attrs
import numpy as np

import tfconv as tc
from benchmarks import tables
from benchmarks.contenders.base import Settings, arrange, arrange_shape
from benchmarks.contenders.tfconv import Library, convolve
from benchmarks.process import ROOT
from benchmarks.timing import time_once, time_warm
from benchmarks.workloads import Problem

IMPORTS = 7
NEW_SIZES = 9
TIME_IMPORT = "from time import perf_counter as now; t = now(); import tfconv; print(now() - t)"


def import_seconds() -> float:
    """In a bare interpreter, so NumPy's import is included."""
    command = [sys.executable, "-c", TIME_IMPORT]
    times = (float(subprocess.check_output(command, cwd=ROOT)) for _ in range(IMPORTS))
    return statistics.median(times)


def first_call_seconds(settings: Settings, problem: Problem) -> float:
    """From opening a session to the first result, which includes loading LLVM."""
    first, second = problem.random_operands()
    start = time.perf_counter()
    kernel = Library(settings).build(problem, second)
    building = time.perf_counter() - start
    return building + time_once(kernel.bind(first, second))


def new_size_seconds(settings: Settings, problem: Problem) -> list[float]:
    """What the first call at each of several new sizes takes beyond a later call at that size."""
    layer, session = problem.layer, Library(settings).session
    any_size = (None,) * (1 + layer.rank)
    x, dy = (
        tc.placeholder(layer.dtype, arrange_shape((*any_size, channels), layer.channels_first))
        for channels in (layer.in_channels, layer.out_channels)
    )
    rng = np.random.default_rng(0)
    weights = rng.standard_normal(layer.filter_shape).astype(layer.dtype)
    w = tc.placeholder(layer.dtype, layer.filter_shape)
    first, second = problem.operands_among(x, weights if problem.constant_filter else w, dy)
    function = session.compile(convolve(problem, first, second, tc.shape(x)), [x, w, dy])

    extras = []
    for growth in range(1 + NEW_SIZES):
        resized = attrs.evolve(layer, extents=(*layer.extents[:-1], layer.extents[-1] + growth))
        image, gradient = (
            arrange(rng.random(shape, np.float32).astype(layer.dtype), layer.channels_first)
            for shape in (resized.input_shape, resized.output_shape)
        )
        call = functools.partial(function, image, weights, gradient)
        extras.append(time_once(call) - time_once(call))
    return extras[1:]


def tiny_call_seconds(settings: Settings) -> dict[str, float]:
    image, weights = Problem(tables.TINY).random_operands()
    session = Library(settings).session
    blur = functools.partial(tc.conv2D, padding="SAME")
    x = tc.placeholder(image.dtype, image.shape)
    y = blur(x, weights)
    calls: dict[str, Callable[[], np.ndarray]] = {
        "session.compile": functools.partial(session.compile(y, [x]), image),
        "tc.jit": functools.partial(tc.jit(blur, session=session), image, weights),
        "session.run": lambda: session.run(y, {x: image}),
        "tc.evaluate": lambda: tc.evaluate(blur(image, weights), session=session),
    }
    for call in calls.values():
        call()
    return {name: statistics.median(time_warm(call, 0.2)) for name, call in calls.items()}
