"""Epochs over a data set."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from tfconv.engines.protocol import Engine
from tfconv.engines.residence import in_main_memory
from tfconv.graph.arrays import as_array, as_count
from tfconv.graph.errors import ArgumentError, ArgumentTypeError, ShapeError
from tfconv.graph.tensor import Tensor
from tfconv.train.feeds import Feeds, fed_tensors
from tfconv.train.wiring import Wiring

# Arrays with a row for each sample, or batches that can be gone through once in each epoch.
Data = Feeds | Iterable[Feeds]
History = dict[str, list[float]]
# From one batch to its results.
Run = Callable[[Mapping[Tensor, Any]], Mapping[str, np.ndarray]]


class Batches:
    def __init__(self, engine: Engine, wiring: Wiring, size: int, data: Data, what: str) -> None:
        self._size, self._what, self._data = as_count(size, "fit: batch_size"), what, data
        self._engine, self._wiring, self._arrays = engine, wiring, dict[Any, Any]()
        self.count = len(data) if isinstance(data, Sized) else None
        if isinstance(data, Mapping):
            # An array on a GPU is cut into batches there, by its own library.
            self._arrays = {
                key: value if engine.holds(value) else as_array(value, f"{what}[{key!r}]")
                for key, value in data.items()
            }
            rows = {key: tuple(array.shape[:1]) for key, array in self._arrays.items()}
            if len(set(rows.values())) != 1 or () in rows.values():
                listed = ", ".join(f"{key!r} {list(a.shape)}" for key, a in self._arrays.items())
                raise ShapeError(f"{what} must have a row for each sample in each array: {listed}")
            ((self._samples,),) = set(rows.values())
            self.count = -(-self._samples // self._size)
        elif not isinstance(data, Iterable) or isinstance(data, np.ndarray):
            raise self._not_by_name()

    def _not_by_name(self) -> ArgumentTypeError:
        return ArgumentTypeError(
            f"{self._what} must be a dict of arrays by name, or batches of those"
        )

    def epoch(self, random: np.random.Generator | None) -> Iterator[Feeds]:
        if not self._arrays:
            yield from self._data
            return
        order = None if random is None else random.permutation(self._samples)
        for start in range(0, self._samples, self._size):
            rows = slice(start, start + self._size)
            yield {k: a[rows if order is None else order[rows]] for k, a in self._arrays.items()}

    def means(
        self, run: Run, random: np.random.Generator | None,
        report: Callable[[dict[str, float]], object] = lambda means: None,
    ) -> dict[str, float]:  # fmt: skip
        """Of each result over an epoch, with each batch weighted by its samples."""
        totals, samples = collections.defaultdict[str, float](float), 0
        for feeds in self.epoch(random):
            if not isinstance(feeds, Mapping):
                raise self._not_by_name()
            fed = fed_tensors(self._wiring, feeds)
            results, size = run(fed), _samples_in(fed)
            samples += size
            for name, result in results.items():
                value = in_main_memory(self._engine, result)
                totals[name] += size * float(value.mean(dtype=np.float64)) if size else 0
            report({name: total / max(samples, 1) for name, total in totals.items()})
        if not samples:
            raise ArgumentError(
                f"{self._what} gave no samples; a generator is used up by one epoch, so pass a "
                "list, or an object with __iter__"
            )
        return {name: total / samples for name, total in totals.items()}


def _samples_in(fed: Mapping[Tensor, Any]) -> int:
    """A feed of fixed length may be no batch at all, as weights for the classes are not."""
    batched = [tensor for tensor in fed if tensor.spec.shape[:1] == (None,)]
    return next((np.shape(fed[tensor])[0] for tensor in batched or fed if tensor.ndim), 1)


def fit(
    train: Run, validate: Run, shuffler: Callable[[], np.random.Generator | None],
    data: Batches, validation: Batches | None, epochs: int, progress: bool,
) -> History:  # fmt: skip
    history: History = collections.defaultdict(list)
    with tqdm(total=data.count and data.count * epochs, disable=not progress, unit="step") as bar:

        def report(means: dict[str, float]) -> None:
            bar.set_postfix(means, refresh=False)
            bar.update()

        for epoch in range(1, epochs + 1):
            bar.set_description(f"epoch {epoch}/{epochs}", refresh=False)
            means = data.means(train, shuffler(), report)
            if validation:
                means |= {f"validation_{k}": v for k, v in validation.means(validate, None).items()}
            bar.set_postfix(means, refresh=False)
            for name, value in means.items():
                history[name].append(value)
    return dict(history)
