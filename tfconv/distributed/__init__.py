"""Running graphs on Dask arrays, tile by tile, and training them across a cluster."""

from tfconv.graph.extras import import_extra

import_extra("dask.array", "distributed")
import_extra("distributed", "distributed")

from tfconv.distributed.evaluation import evaluate
from tfconv.distributed.parallel import DataParallel

__all__ = ["DataParallel", "evaluate"]
