"""Single steps, steps in the background, and epochs, whatever computes a step."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

import tfconv as tc
from tfconv.engines.residence import copied
from tfconv.graph.arrays import as_count, as_integer
from tfconv.graph.tensor import Tensor
from tfconv.session import engine_of
from tfconv.train import fitting
from tfconv.train.background import Background, Callback
from tfconv.train.feeds import Feeds, fed_tensors, seeds_for
from tfconv.train.optimizers import Optimizer
from tfconv.train.wiring import LOSS, Wiring

Results = dict[str, np.ndarray]


class Training(NamedTuple):
    """What a step works on."""

    wiring: Wiring
    optimizer: Optimizer
    session: tc.Session
    background: Background


class Stepping(abc.ABC):
    @abc.abstractmethod
    def _training(self) -> Training: ...

    @abc.abstractmethod
    def _step(
        self, results: Mapping[str, Tensor], fed: Mapping[Tensor, Any], seeded: frozenset[str]
    ) -> Results:
        """`fed` includes the gradients for the `seeded` results. It waits for earlier steps."""

    def step(self, feeds: Feeds | None = None, output_gradients: Feeds | None = None) -> Results:
        """Forward, gradient and update in one run. The outputs and the loss are from before it."""
        wiring = self._training().wiring
        seeded, seeds = seeds_for(wiring, output_gradients)
        return self._step(wiring.results, fed_tensors(wiring, feeds) | seeds, seeded)

    def step_async(
        self, feeds: Feeds | None = None, output_gradients: Feeds | None = None, *,
        callback: Callback | None = None,
    ) -> Future[Results]:  # fmt: skip
        """`step` on copies of the arrays, in the background, after those started before it.

        `callback(results, error, seconds)` runs there when it ends.
        """
        wiring, _, session, background = self._training()
        engine = engine_of(session)
        seeded, seeds = seeds_for(wiring, output_gradients)
        fed = {
            tensor: copied(engine, value, tensor.dtype, f"the feed for {tensor.name!r}")
            for tensor, value in (fed_tensors(wiring, feeds) | seeds).items()
        }

        def step() -> Results:
            copies = {tensor: engine.contents(copy) for tensor, copy in fed.items()}
            return self._step(wiring.results, copies, seeded)

        return background.submit(step, callback)

    def fit(
        self, data: fitting.Data, epochs: int = 1, batch_size: int = 32, *,
        validation: fitting.Data | None = None, shuffle: bool = True, seed: int = 0,
        progress: bool = True,
    ) -> fitting.History:  # fmt: skip
        """Trains for some epochs. Returns each one's mean of the loss and of all scalar outputs.

        Args:
            data: arrays by name with a row for each sample, or an iterable of ready batches.
            validation: the same, run in inference after each epoch, for "validation_loss" etc.
            shuffle: whether rows come in a new order, which follows from `seed` and the count of
                steps so far. So a run that resumes from a checkpoint sees the same batches.
        """
        wiring, optimizer, session, background = self._training()
        entropy = as_integer(seed, "fit: seed") % 2**64
        reported = {name: t for name, t in wiring.results.items() if name == LOSS or not t.ndim}
        inference = {name: wiring.inference[name] for name in reported}

        def shuffler() -> np.random.Generator | None:
            background.wait()
            (steps,) = session.read([optimizer.iterations])
            return np.random.default_rng([entropy, int(steps)]) if shuffle else None

        batches = functools.partial(fitting.Batches, engine_of(session), wiring, batch_size)
        return fitting.fit(
            lambda fed: self._step(reported, fed, frozenset()),
            lambda fed: session.run(inference, fed),
            shuffler,
            batches(data, "fit: data"),
            None if validation is None else batches(validation, "fit: validation"),
            as_count(epochs, "fit: epochs"),
            progress,
        )
