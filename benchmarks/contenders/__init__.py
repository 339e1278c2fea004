"""The libraries that race. Each has a module here, named as the library is imported."""

import functools
import importlib
import importlib.metadata
import importlib.util

from benchmarks.contenders.base import Contender, Settings

TFCONV = "tfconv"
PYTORCH = "torch"
TITLES = {
    TFCONV: "tfconv",
    PYTORCH: "PyTorch",
    "tensorflow": "TensorFlow",
    "jax": "JAX",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "ncnn": "ncnn",
    "scipy": "SciPy",
    "cv2": "OpenCV",
}
PEERS = tuple(name for name in TITLES if name != TFCONV)
# The other peers sum every tap of a large filter.
USE_FFT = (TFCONV, "scipy", "cv2")

_distributions = functools.cache(importlib.metadata.packages_distributions)


def installed_peers() -> list[str]:
    return [name for name in PEERS if importlib.util.find_spec(name)]


def title_and_version(name: str) -> str:
    versions = map(importlib.metadata.version, _distributions().get(name, []))
    return f"{TITLES[name]} {next(versions, '')}".strip()


def load(name: str, settings: Settings) -> Contender:
    """Imports a library. Several of them cannot share a process."""
    return importlib.import_module(f"{__name__}.{name}").Library(settings)
