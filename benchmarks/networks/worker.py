"""The side of a race between networks that runs inside a contender's process."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks import contenders, reference, worker
from benchmarks.contenders import TFCONV
from benchmarks.contenders.base import Settings
from benchmarks.networks import models, runtimes
from benchmarks.networks.table import Network
from benchmarks.timing import time_once, time_warm


def write_data(network: Network, folder: Path) -> None:
    """Saves the model, its input and ONNX Runtime's result for every contender to read."""
    onnx.save(models.build(network), model_path(network, folder))
    result = load(runtimes.ONNX_RUNTIME, Settings(threads=1), network, folder)()
    np.save(folder / "exact.npy", result)


def load(
    name: str, settings: Settings, network: Network, folder: Path, variant: str = "plain"
) -> Callable[[], Any]:
    loader = runtimes.variants(name, settings)[variant]
    return loader(model_path(network, folder), input_of(network))


def list_variants(name: str, settings: Settings, network: Network) -> list[str]:
    return list(runtimes.variants(name, settings))


def audition(name: str, settings: Settings, network: Network, folder: Path, variant: str) -> float:
    """Loads and checks a variant, and returns its best time over a few calls."""
    call = load(name, settings, network, folder, variant)
    reference.check(np.asarray(call()), np.load(folder / "exact.npy"), "float32")
    worker.samplers[variant] = functools.partial(time_warm, call)
    return min(time_once(call) for _ in range(2))


def first_result_seconds(settings: Settings, network: Network, folder: Path) -> float:
    """From the file to a result, in a process that has only imported tfconv."""
    import tfconv.interop.onnx  # noqa: F401

    input_of(network)
    start = time.perf_counter()
    load(TFCONV, settings, network, folder)()
    return time.perf_counter() - start


def profile(settings: Settings, network: Network, folder: Path) -> str:
    from tfconv.interop.onnx import load

    model = load(model_path(network, folder))
    session = contenders.load(TFCONV, settings).session
    return str(session.profile(model.outputs, {model.inputs["input"]: input_of(network)}))


def model_path(network: Network, folder: Path) -> Path:
    return folder / f"{network.label}.onnx"


@functools.cache
def input_of(network: Network) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(network.input_shape, "float32")
