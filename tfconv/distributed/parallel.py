"""`DataParallel`: a training graph whose steps run on a cluster."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from dask import distributed

import tfconv as tc
from tfconv.distributed.cluster import Cluster
from tfconv.distributed.division import Division
from tfconv.distributed.replica import Arrays, Parts, Shard
from tfconv.engines import check_settings
from tfconv.engines.residence import in_main_memory
from tfconv.graph.arrays import as_array, as_count, conform
from tfconv.graph.cache import BoundedCache
from tfconv.graph.spec import compatible, known
from tfconv.graph.tensor import Tensor
from tfconv.session import engine_of, snapshots_of
from tfconv.train.graph import Results, TrainingGraph

_DIVISIONS = 8


class DataParallel(TrainingGraph):
    """`graph`, with `step`, `step_async` and `fit` cutting each batch among a cluster's workers.

    The variables and the optimizer stay in the graph's session, where all other methods run.

    Args:
        client: a `dask.distributed.Client`, by default the current one.
        shards: how many parts a batch is cut into, by default one for each worker there is now.
        engine, algorithm: those of the workers' sessions.
    """

    def __init__(
        self, graph: TrainingGraph, client: Any = None, *, shards: int | None = None,
        engine: str = "cpu", algorithm: str = "auto",
    ) -> None:  # fmt: skip
        if not isinstance(graph, TrainingGraph):
            raise tc.ArgumentTypeError(f"DataParallel takes a TrainingGraph, not {graph!r}")
        check_settings("DataParallel", engine, algorithm)
        self._cluster = Cluster(_as_client(client), engine, algorithm)
        count = len(self._cluster.workers()) if shards is None else shards
        self.shards = as_count(count, "DataParallel: shards")
        self._divisions: BoundedCache[object, Division] = BoundedCache(_DIVISIONS)
        self._session, self._inputs = graph.session, graph._inputs
        self._start(graph._wiring, graph.optimizer)

    def _step(
        self, results: Mapping[str, Tensor], fed: Mapping[Tensor, Any],
        seeded: frozenset[str] = frozenset(),
    ) -> Results:  # fmt: skip
        session, arrays = self.session, {t: self._conformed(t, value) for t, value in fed.items()}
        batched = _batched(arrays)
        key = (self._wiring, self._attached(), seeded, frozenset(fed))
        row_shapes = {tensor: arrays[tensor].shape[1:] for tensor in batched}
        division = self._divisions.get(key) or self._divisions.put(
            key, Division(self._wiring, self._attached(), seeded, list(fed), row_shapes)
        )
        self._saved = self._gradients = None
        step = session.step
        try:
            parts = self._cluster.surviving(lambda: self._on_workers(division, arrays, step))
            feeds = dict(zip(division.stacks, map(np.stack, parts.totals), strict=True))
            feeds |= zip(division.sums, parts.summands, strict=True)
            session.step = step
            found, _ = session.run((division.results, division.update), arrays | feeds)
            step += division.is_random
        finally:
            session.step = step  # it counts steps, however many runs each takes here
        for (name, axis), rows in zip(division.axes.items(), parts.rows, strict=True):
            found[name] = np.concatenate(rows, axis)
        return {name: found[name] for name in results}

    def _on_workers(
        self, division: Division, arrays: dict[Tensor, np.ndarray], step: int
    ) -> Parts[Any]:
        session, batched = self._session, _batched(arrays)
        samples = len(arrays[batched[0]])
        count = max(min(self.shards, samples), 1)
        cuts = list(itertools.pairwise(samples * n // count for n in range(count + 1)))
        data = [
            [arrays[t][start:stop] if t in batched else arrays[t] for t in division.fed]
            for start, stop in cuts
        ]
        frozen, trained = (snapshots_of(session, v) for v in (division.frozen, division.trained))
        run = self._cluster.loaded(division.replica, frozen, trained, data)

        def shards(seeds: Arrays | None) -> list[Shard]:
            return [
                Shard(step, a, (b - a) / samples if samples else 1, seeds and [s[n] for s in seeds])
                for n, (a, b) in enumerate(cuts)
            ]

        if division.takes_two_rounds:
            stacks = list(map(np.stack, run(shards(None)).totals))
        else:
            stacks = [np.zeros((count, *known(t.spec.shape[1:])), t.dtype) for t in division.stacks]
        session.step = step
        feeds = arrays | dict(zip(division.stacks, stacks, strict=True))
        return run(shards(session.run(division.seeds, feeds)))

    def _conformed(self, tensor: Tensor, value: object) -> np.ndarray:
        what = f"the feed for {tensor.name!r}"
        array = as_array(in_main_memory(engine_of(self._session), value), what)
        if not compatible(array.shape, tensor.spec.shape):
            raise tc.ShapeError(f"{what} has shape {list(array.shape)}, but it is {tensor.spec}")
        return conform(array, tensor.dtype, what)


def _as_client(client: object) -> Any:
    if isinstance(client, distributed.Client):
        return client
    if client is not None:
        raise tc.ArgumentTypeError(f"DataParallel: client must be a Dask Client, not {client!r}")
    try:
        return distributed.get_client()
    except ValueError:
        raise tc.ArgumentError(
            "DataParallel needs a cluster; start one first, as with dask.distributed.Client()"
        ) from None


def _batched(arrays: Mapping[Tensor, np.ndarray]) -> list[Tensor]:
    """The feeds with a row for each sample. Every shard gets the whole of the others."""
    batched = [tensor for tensor in arrays if tensor.spec.shape[:1] == (None,)]
    if len({len(arrays[tensor]) for tensor in batched}) != 1:
        listed = ", ".join(f"{t.name!r} {list(a.shape)} for {t.spec}" for t, a in arrays.items())
        raise tc.ShapeError(
            "DataParallel cuts the feeds whose first extent is None. There must be some, all of "
            f"one length, but the feeds are {listed or 'none'}"
        )
    return batched
