"""`DataParallel`: running a training graph's steps on a cluster."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from dask import distributed

import tfconv as tc
from tfconv.distributed.cluster import Cluster
from tfconv.distributed.division import Division
from tfconv.distributed.replica import Outcome, Shard
from tfconv.engines import check_settings
from tfconv.engines.residence import in_main_memory
from tfconv.graph.arrays import as_array, as_count, conform
from tfconv.graph.cache import BoundedCache
from tfconv.graph.spec import compatible, known
from tfconv.graph.tensor import Tensor
from tfconv.session import engine_of, snapshots_of
from tfconv.train.graph import TrainingGraph
from tfconv.train.stepping import Results, Stepping, Training

_DIVISIONS = 8


class DataParallel(Stepping):
    """A `step`, `step_async` and `fit` for `graph` that cut each batch among a cluster's workers.

    The variables and the optimizer stay with the graph, which does all else.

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
        self.graph = graph

    def _training(self) -> Training:
        return self.graph._training()

    def _step(
        self, results: Mapping[str, Tensor], fed: Mapping[Tensor, Any], seeded: frozenset[str]
    ) -> Results:
        session, (wiring, optimizer, *_) = self.graph.session, self._training()
        arrays = {tensor: _conformed(session, tensor, value) for tensor, value in fed.items()}
        key = (optimizer, tuple(results), seeded, frozenset(fed))
        rows = {tensor: arrays[tensor].shape[1:] for tensor in _batched(arrays)}
        division = self._divisions.get(key) or self._divisions.put(
            key, Division(wiring, optimizer, results, seeded, list(fed), rows)
        )
        step = session.step
        try:
            outcome = self._cluster.surviving(lambda: self._on_workers(division, arrays, step))
            feeds = dict(zip(division.stacks, _stacked(outcome), strict=True))
            feeds |= zip([*division.gradients, *division.statistics], outcome.sums, strict=True)
            session.step = step
            found, _ = session.run((division.results, division.update), arrays | feeds)
            step += division.is_random
        finally:
            session.step = step  # it counts steps, however many runs each takes here
        for (name, axis), *parts in zip(division.axes.items(), *outcome.rows, strict=True):
            found[name] = np.concatenate(parts, axis)
        return {name: found[name] for name in results}

    def _on_workers(
        self, division: Division, arrays: dict[Tensor, np.ndarray], step: int
    ) -> Outcome:
        session, batched = self.graph.session, _batched(arrays)
        batch = len(arrays[batched[0]])
        count = max(min(self.shards, batch), 1)
        cuts = [range(batch * n // count, batch * (n + 1) // count) for n in range(count)]
        data = [
            [arrays[t][cut.start : cut.stop] if t in batched else arrays[t] for t in division.fed]
            for cut in cuts
        ]
        frozen, trained = (snapshots_of(session, v) for v in (division.frozen, division.trained))
        run = self._cluster.loaded(division.replica, frozen, trained, data)
        if division.takes_two_rounds:
            stacks = _stacked(run([Shard(step, cut, batch, None) for cut in cuts]))
        else:
            stacks = [np.zeros((count, *known(t.spec.shape[1:])), t.dtype) for t in division.stacks]
        session.step = step
        seeds = session.run(
            division.seeds, arrays | dict(zip(division.stacks, stacks, strict=True))
        )
        return run([Shard(step, cut, batch, [s[n] for s in seeds]) for n, cut in enumerate(cuts)])


def _stacked(outcome: Outcome) -> list[np.ndarray]:
    return list(map(np.stack, zip(*outcome.totals, strict=True)))


def _conformed(session: tc.Session, tensor: Tensor, value: object) -> np.ndarray:
    what = f"the feed for {tensor.name!r}"
    array = as_array(in_main_memory(engine_of(session), value), what)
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
