"""Users' arrays, which may lie in main memory or on an engine's device."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfconv.engines.protocol import Engine
from tfconv.graph.arrays import as_array, conform
from tfconv.graph.snapshot import Snapshot


def as_feed(engine: Engine, value: object, what: str) -> Any:
    """An array, or a buffer for one that is on the device. Both have a dtype and a shape."""
    return engine.adopt(value, None, what) or as_array(value, what)


def in_main_memory(engine: Engine, result: Any) -> Any:
    buffer = engine.adopt(result, None, "a result")
    return result if buffer is None else engine.export_array(buffer)


def copied(engine: Engine, value: object, dtype: np.dtype, what: str) -> Snapshot:
    """A copy in `dtype`, in the same place."""
    if (buffer := engine.adopt(value, dtype, what)) is not None:
        return engine.snapshot(buffer)
    return Snapshot(conform(as_array(value, what), dtype, what, copy=True))
