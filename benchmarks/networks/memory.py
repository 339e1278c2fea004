"""The memory that running a network takes, measured in one way for every library."""

import ctypes
import gc
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.contenders.base import Settings
from benchmarks.networks import worker
from benchmarks.networks.table import WARM_UP, Network
from benchmarks.process import memory_of
from tfconv.graph.snapshot import Snapshot
from tfconv.runtime.weights import Derivation


class Usage(NamedTuple):
    activations: int
    packed_weights: int


def measure(name: str, settings: Settings, network: Network, folder: Path) -> Usage:
    """The peak resident bytes of a warm run, over those of a fresh process that loaded the model.

    ONNX Runtime packs its weights as it loads them, so they are not in the difference. tfconv
    packs them on the first run, so they are counted and taken out; its generated code stays in.
    """
    worker.load(name, settings, WARM_UP, folder)()
    run = worker.load(name, settings, network, folder)
    loaded, weights = settled_bytes(), _weight_bytes()
    run()
    packed = _weight_bytes() - weights
    reset_peak()
    run()
    run()
    return Usage(memory_of(os.getpid(), "VmHWM") - loaded - packed, packed)


def reset_peak() -> None:
    settled_bytes()
    Path("/proc/self/clear_refs").write_text("5")


def settled_bytes() -> int:
    """Resident bytes, once the allocator has given back what is free."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return memory_of(os.getpid())


def _weight_bytes() -> int:
    """Of every constant in this process, and of what tfconv's kernels have made of them."""
    gc.collect()
    pending = [each for each in gc.get_objects() if type(each) in (Snapshot, Derivation)]
    sizes = {}
    while pending:
        match form := pending.pop():
            case Snapshot():
                pending += [form.array, *form.prepared.values()]
            case Derivation():
                pending.append(form.results)
            case np.ndarray():
                sizes[form.ctypes.data] = form.nbytes
            case tuple() | list():
                pending += form
    return sum(sizes.values())
