"""How each library runs an ONNX file. Each is imported only in its own process."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import contenders
from benchmarks.contenders import PYTORCH, TFCONV
from benchmarks.contenders.base import Settings

ONNX_RUNTIME = "onnxruntime"

# From a model and its input to the call that is timed.
Loader = Callable[[Path, np.ndarray], Callable[[], Any]]


@functools.cache
def variants(name: str, settings: Settings) -> dict[str, Loader]:
    """Every way worth trying, with the settings that the library has in the layer benchmarks."""
    library = contenders.load(name, settings)
    if name == PYTORCH:
        from benchmarks.networks import pytorch

        return pytorch.VARIANTS
    return {"plain": functools.partial(_LOADERS[name], library)}


def _tfconv(library: Any, path: Path, batch: np.ndarray) -> Callable[[], Any]:
    from tfconv.interop import onnx

    model = onnx.load(path)
    [x], [y] = model.inputs.values(), model.outputs.values()
    return functools.partial(library.session.compile(y, [x]), batch)


def _onnx_runtime(library: Any, path: Path, batch: np.ndarray) -> Callable[[], Any]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, library.options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"input": batch})[0]


def _openvino(library: Any, path: Path, batch: np.ndarray) -> Callable[[], Any]:
    request = library.core.compile_model(path, "CPU", library.configuration).create_infer_request()
    return lambda: request.infer(batch, share_inputs=True, share_outputs=True)[0]


_LOADERS = {TFCONV: _tfconv, ONNX_RUNTIME: _onnx_runtime, "openvino": _openvino}
PEERS = (ONNX_RUNTIME, "openvino", PYTORCH)
