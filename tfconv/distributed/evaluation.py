"""`evaluate`: checking a call, and deciding which results are computed together."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np

import tfconv as tc
from tfconv.distributed.chunks import Chunking
from tfconv.distributed.fixed import computed_for
from tfconv.distributed.tasks import tile_edges, tiled
from tfconv.distributed.tiling import Tiling
from tfconv.engines import check_settings
from tfconv.graph.arrays import as_array, check_convertible
from tfconv.graph.editing import rebuilt
from tfconv.graph.nesting import flatten, unflatten
from tfconv.graph.op import Effect
from tfconv.graph.spec import compatible, is_known
from tfconv.graph.tensor import Tensor, apply, ordered
from tfconv.ops.array import Passthrough
from tfconv.ops.boundary import without_boundary
from tfconv.ops.convolution import ConvolutionOp
from tfconv.ops.gather import Gather, ScatterAdd
from tfconv.ops.sources import Placeholder, snapshot_of
from tfconv.ops.state import Variable
from tfconv.session import session_or_default


def evaluate(
    fetches: Any, feeds: Mapping[Tensor, Any], *, session: tc.Session | None = None,
    engine: str = "cpu", algorithm: str = "auto",
) -> Any:  # fmt: skip
    """The fetches as lazy Dask arrays, arranged as `Session.run` would.

    Args:
        feeds: Dask arrays, which are read a tile at a time, and other arrays, which are copied now.
        session: holds the variables' values, which are read now.
        engine, algorithm: those of the workers' sessions.
    """
    leaves = flatten(fetches)
    if not isinstance(feeds, Mapping) or not all(isinstance(t, Tensor) for t in [*leaves, *feeds]):
        raise tc.ArgumentTypeError("evaluate takes tensors, and a dict of arrays by tensor")
    check_settings("evaluate", engine, algorithm)

    given = {tensor: _stand_in(tensor, value) for tensor, value in feeds.items()}
    arrays = {given[t]: value for t, value in feeds.items() if isinstance(value, da.Array)}
    given |= _variables(leaves, given, session_or_default(session))
    copies = rebuilt(leaves, given, _in_tileable_form)
    results = [copies[leaf] for leaf in leaves]

    computed = computed_for(results, arrays)
    for tensor in computed:
        _check_runnable(tensor)
    chunking = Chunking(results, arrays)
    for tensor in computed:
        chunking.check(tensor)

    # A sum is complete only after all of its tiles, so what reads it belongs to a later pass.
    pending = list(dict.fromkeys([*(t for t in computed if t in chunking.sums), *results]))
    lazy: dict[Tensor, Any] = {}
    while pending:
        for group in _next_pass(pending, arrays, chunking):
            tiling = Tiling(group, arrays, chunking.sums, engine, algorithm)
            lazy.update(zip(group, tiled(tiling, arrays, chunking), strict=True))
        arrays |= {tensor: array for tensor, array in lazy.items() if tensor in chunking.sums}
        pending = [tensor for tensor in pending if tensor not in lazy]
    return unflatten(fetches, [lazy[result] for result in results])


def _stand_in(tensor: Tensor, value: Any) -> Tensor:
    """A placeholder of a Dask array's shape, or a constant for any other array."""
    what = f"evaluate: the feed for {tensor.name!r}"
    if not isinstance(value, da.Array):
        if dask.is_dask_collection(value):
            raise tc.ArgumentTypeError(
                f"{what} is a lazy {type(value).__name__}, which would be computed whole; pass a "
                "dask.array.Array, such as the .data of an xarray"
            )
        value = as_array(value, what)
    if np.isnan(value.shape).any():
        raise tc.ShapeError(f"{what} has chunks of unknown sizes; call its compute_chunk_sizes()")
    if not compatible(value.shape, tensor.spec.shape):
        raise tc.ShapeError(f"{what} has shape {list(value.shape)}, but it is {tensor.spec}")
    if not isinstance(value, da.Array):
        return snapshot_of(value, tensor.dtype, what)
    sample = as_array(da.utils.meta_from_array(value), what)
    check_convertible(sample.dtype, tensor.dtype, what)
    return tc.placeholder(tensor.dtype, value.shape, tensor.name)


def _variables(
    fetches: Sequence[Tensor], fed: Collection[Tensor], session: tc.Session
) -> dict[Tensor, Tensor]:
    """Constants for the variables, read at one moment in case another thread is training."""
    nodes = ordered((fetch.node for fetch in fetches if fetch not in fed), cut=fed)
    variables = [node.output() for node in nodes if type(node.op) is Variable]
    return dict(zip(variables, map(tc.constant, session.read(variables)), strict=True))


def _in_tileable_form(_: Tensor, tensor: Tensor) -> Tensor:
    """An edit for `rebuilt` that leaves fewer cases to the region rules."""
    op, operands = tensor.op, tensor.node.inputs
    if isinstance(op, Passthrough):
        return operands[0]
    if isinstance(op, ConvolutionOp) and op.boundary != "constant":
        return without_boundary(op, operands)
    if isinstance(op, Gather | ScatterAdd) and not operands[1].ndim:
        x, index, *sizes = operands
        if type(op) is Gather:
            return tc.squeeze(tc.gather(x, index[None], op.axis), op.axis)
        return apply(op, [tc.expand_dims(x, op.axis), index[None], *sizes]).output()
    return tensor


def _check_runnable(tensor: Tensor) -> None:
    op = tensor.op
    if type(op) is Placeholder:
        raise tc.ArgumentError(f"evaluate: there is no feed for {tensor.name!r}")
    if op.effect is not Effect.PURE:
        raise tc.ArgumentError(
            f"evaluate: {op.kind} ({tensor.name!r}) is {op.effect.value}, so it cannot run by "
            "tiles; build the graph for inference, without dropout or assignments"
        )
    if not is_known(tensor.spec.shape):
        raise tc.ArgumentError(
            f"evaluate: the shape of {op.kind} ({tensor.name!r}) depends on values, so it cannot "
            "run by tiles; feed sizes as NumPy arrays"
        )


def _next_pass(
    pending: Sequence[Tensor], sources: Collection[Tensor], chunking: Chunking
) -> list[list[Tensor]]:
    """The results that wait for no sum, in groups that share work and as many split axes."""
    streamed = set(sources)
    for tensor in computed_for(pending, sources):
        if not streamed.isdisjoint(tensor.node.inputs):
            streamed.add(tensor)
    groups: list[tuple[int, set[Tensor], list[Tensor]]] = []
    for result in pending:
        computed = computed_for([result], sources)
        if any(tensor in chunking.sums for tensor in computed if tensor is not result):
            continue
        rank = sum(len(edges) > 2 for edges in tile_edges(result, chunking))
        work, members, others = streamed.intersection(computed), [result], []
        for group in groups:
            if group[0] == rank and not work.isdisjoint(group[1]):
                work, members = work | group[1], group[2] + members
            else:
                others.append(group)
        groups = [*others, (rank, work, members)]
    return [members for _, _, members in groups]
