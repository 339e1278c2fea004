"""`evaluate`: checking the feeds, and bringing the graph to their sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np

import tfconv as tc
from tfconv.distributed.tasks import tiled
from tfconv.graph.arrays import as_array, check_convertible
from tfconv.graph.editing import rebuilt
from tfconv.graph.op import Effect
from tfconv.graph.spec import compatible, is_known, known
from tfconv.graph.tensor import Tensor, apply, ordered
from tfconv.nesting import flatten, unflatten
from tfconv.ops.boundary import without_boundary
from tfconv.ops.convolution import ConvBackpropFilter, ConvolutionOp
from tfconv.ops.gather import Gather, ScatterAdd
from tfconv.ops.sources import Constant, Placeholder, snapshot_of
from tfconv.ops.state import Variable
from tfconv.session import session_or_default


def evaluate(
    fetches: Any, feeds: Mapping[Tensor, Any], *, session: tc.Session | None = None,
    engine: str = "cpu", algorithm: str = "auto",
) -> Any:  # fmt: skip
    """The fetches as lazy Dask arrays, arranged as `Session.run` would.

    Args:
        feeds: Dask arrays, which are read a tile at a time, and any other arrays.
        session: holds the variables' values, which are read now.
        engine, algorithm: those of the workers' sessions.
    """
    leaves = flatten(fetches)
    if not isinstance(feeds, Mapping) or not all(isinstance(t, Tensor) for t in [*leaves, *feeds]):
        raise tc.ArgumentTypeError("evaluate takes tensors, and a dict of arrays by tensor")
    arrays, given = {}, {}
    for tensor, value in feeds.items():
        what = f"the feed for {tensor.name!r}"
        array = value if isinstance(value, da.Array) else as_array(value, what)
        if np.isnan(array.shape).any() or not compatible(array.shape, tensor.spec.shape):
            raise tc.ShapeError(f"{what} has shape {list(array.shape)}, but it is {tensor.spec}")
        if isinstance(array, da.Array):
            check_convertible(array.dtype, tensor.dtype, what)
            given[tensor] = tc.placeholder(tensor.dtype, array.shape, tensor.name)
            arrays[given[tensor]] = array
        else:
            given[tensor] = snapshot_of(array, tensor.dtype, what)

    results = _at_known_sizes(leaves, given, session_or_default(session))
    settings = engine, algorithm
    for node in ordered([each.node for each in results], cut=arrays):
        if isinstance(node.op, ConvBackpropFilter):
            arrays[node.output()] = tiled(node.output(), arrays, settings)
    # Behind an op that does nothing, a feed is converted too, and a constant has a rule.
    return unflatten(fetches, [tiled(tc.stop_gradient(each), arrays, settings) for each in results])


def _at_known_sizes(
    fetches: Sequence[Tensor], given: dict[Tensor, Tensor], session: tc.Session
) -> list[Tensor]:
    """The graph with constants for variables and sizes, and with gathers for boundaries."""

    def resolved(_: Tensor, tensor: Tensor) -> Tensor:
        op = tensor.op
        if type(op) is Variable:
            return tc.constant(session.read([tensor])[0])
        if type(op) is Placeholder:
            raise tc.ArgumentError(f"evaluate: there is no feed for {tensor.name!r}")
        if op.effect is not Effect.PURE or not is_known(tensor.spec.shape):
            raise tc.ArgumentError(f"evaluate: {op.kind} ({tensor.name!r}) cannot run by tiles")
        if isinstance(op, ConvolutionOp) and op.boundary != "constant":
            return without_boundary(op, tensor.node.inputs)
        if isinstance(op, Gather | ScatterAdd) and not tensor.node.inputs[1].ndim:
            x, index, *sizes = tensor.node.inputs  # the region rules take vectors of indices
            if type(op) is Gather:
                return tc.squeeze(tc.gather(x, index[None], op.axis), op.axis)
            return apply(op, [tc.expand_dims(x, op.axis), index[None], *sizes]).output()
        return tensor

    def folded(_: Tensor, tensor: Tensor) -> Tensor:
        dtype, shape, values = tensor.spec
        if type(tensor.op) is Constant or not is_known(values):
            return tensor
        return tc.constant(np.array(values, dtype).reshape(known(shape)))

    copies = rebuilt(fetches, given, resolved)
    results = [copies[each] for each in fetches]
    copies = rebuilt(results, {}, folded)
    return [copies[each] for each in results]
