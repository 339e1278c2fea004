"""Running graphs on Dask arrays, tile by tile."""

from tfconv.graph.extras import import_extra

import_extra("dask.array", "distributed")

from tfconv.distributed.evaluation import evaluate

__all__ = ["evaluate"]
