"""TensorFlow's GraphDef messages in and out, without TensorFlow."""

from tfconv.graph.extras import import_extra

import_extra("tensorboard.compat.proto.graph_pb2", extra="graphdef")

from tfconv.interop.errors import InvalidModelError, UnsupportedError
from tfconv.interop.graphdef.exporting import as_graph_def, save
from tfconv.interop.graphdef.loading import FrozenGraph, load

__all__ = ["FrozenGraph", "InvalidModelError", "UnsupportedError", "as_graph_def", "load", "save"]
