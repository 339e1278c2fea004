"""ONNX models in and out."""

from tfconv.graph.extras import import_extra

import_extra("onnx", extra="onnx")

from tfconv.interop.errors import InvalidModelError, UnsupportedError
from tfconv.interop.onnx.backend import Backend
from tfconv.interop.onnx.loading import Model, load
from tfconv.interop.onnx.saving import save

__all__ = ["Backend", "InvalidModelError", "Model", "UnsupportedError", "load", "save"]
