"""The side of a race between training steps that runs inside a contender's process."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from benchmarks import contenders, worker
from benchmarks.contenders import PYTORCH
from benchmarks.contenders.base import Settings
from benchmarks.networks import models
from benchmarks.networks.memory import reset_peak, settled_bytes
from benchmarks.networks.table import WARM_UP, Network
from benchmarks.networks.worker import input_of, model_path
from benchmarks.process import memory_of
from benchmarks.reference import WrongResultError
from benchmarks.timing import time_once, time_warm

# So small that the steps leave the network as it is, and all take equally long.
LEARNING_RATE, MOMENTUM = 1e-6, 0.9
# A ReLU whose input rounds the other way changes a gradient by far more than rounding.
TOLERANCE = 0.02


class Trainer(NamedTuple):
    step: Callable[[], Any]
    # After one step: the first layer's, as OIHW. It depends on every other layer's.
    first_gradient: Callable[[], np.ndarray]


def load(name: str, settings: Settings, network: Network, folder: Path, variant: str) -> Trainer:
    """The loss is the softmax cross entropy of each sample, or of each pixel."""
    batch, _, *extents = network.input_shape
    is_unet = "unet" in network.architecture or network == WARM_UP
    classes, shape = (2, (batch, *extents)) if is_unet else (models.CLASSES, (batch,))
    labels = np.random.default_rng(2).integers(classes, size=shape)
    make = _variants(name, settings)[variant]
    return make(model_path(network, folder), input_of(network), labels)


def write_data(network: Network, folder: Path) -> None:
    onnx.save(models.build(network), model_path(network, folder))
    trainer = load(PYTORCH, Settings(threads=1), network, folder, "channels first")
    trainer.step()
    np.save(folder / "exact.npy", trainer.first_gradient())


def list_variants(name: str, settings: Settings, network: Network) -> list[str]:
    # A loaded model's normalisation keeps to its stored statistics.
    return [each for each in _variants(name, settings) if each != "ONNX" or not network.normalised]


def audition(name: str, settings: Settings, network: Network, folder: Path, variant: str) -> float:
    trainer = load(name, settings, network, folder, variant)
    exact = np.load(folder / "exact.npy")
    trainer.step()
    error = np.linalg.norm(trainer.first_gradient() - exact) / np.linalg.norm(exact)
    if not error <= TOLERANCE:
        raise WrongResultError(f"the first layer's gradient is off by {error:.1e}")
    worker.samplers[variant] = functools.partial(time_warm, trainer.step)
    return min(time_once(trainer.step) for _ in range(2))


def peak_bytes(name: str, settings: Settings, network: Network, folder: Path, variant: str) -> int:
    """Resident in warm steps, weights included, over a process that has trained a tiny network."""
    load(name, settings, WARM_UP, folder, variant).step()
    before, trainer = settled_bytes(), load(name, settings, network, folder, variant)
    trainer.step()
    reset_peak()
    trainer.step()
    trainer.step()
    return memory_of(os.getpid(), "VmHWM") - before


@functools.cache
def _variants(name: str, settings: Settings) -> dict[str, Callable[..., Trainer]]:
    library = contenders.load(name, settings)
    if name == PYTORCH:
        from benchmarks.training import pytorch

        return pytorch.VARIANTS
    from benchmarks.training import ours

    return {
        key: functools.partial(ours.trainer, library.session, way) for key, way in ours.WAYS.items()
    }
