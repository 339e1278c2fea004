"""The sizes that no model file can exceed, in any format."""

from __future__ import annotations

import math
import sys

from tfconv.graph.memory import memory_limit, out_of_memory
from tfconv.graph.spec import Spec
from tfconv.interop.errors import InvalidModelError

# Protocol buffers cannot be larger.
LARGEST_MESSAGE = 2**31 - 1
# NumPy's.
_HIGHEST_RANK = 64


def check_possible(spec: Spec, what: str) -> None:
    """Refuses a shape that no array has on any machine. NumPy bounds even an empty one's."""
    if (rank := len(spec.shape)) > _HIGHEST_RANK:
        raise InvalidModelError(f"{what} has {rank} axes, but arrays have at most {_HIGHEST_RANK}")
    extents = list(filter(None, spec.shape))
    if min(extents, default=0) < 0 or math.prod(extents) * spec.dtype.itemsize > sys.maxsize:
        raise InvalidModelError(f"{what} has the shape {list(spec.shape)}, which no array has")


def check_storable(spec: Spec, what: str) -> None:
    check_possible(spec, what)
    if spec.nbytes > memory_limit():
        raise out_of_memory(f"{what} has shape {list(spec.shape)}, and", spec.nbytes)
