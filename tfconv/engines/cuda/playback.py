"""Making recorded launches again, on other feeds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tfconv.engines.cuda.device import Buffer, Launch
from tfconv.engines.cuda.engine import CudaEngine
from tfconv.engines.cuda.recording import Recording
from tfconv.graph.spec import Spec, known

# Up to here, launches cost less than the copies around a graph.
FEW_LAUNCHES = 10


class Playback(Protocol):
    # Whether each call's fetches are new arrays, or else the next call overwrites them.
    is_fresh: bool

    def __call__(self, feeds: Sequence[Buffer | np.ndarray]) -> Sequence[Buffer]: ...


def stand_in(spec: Spec) -> Buffer:
    """A feed to record with. It has no memory."""
    return Buffer(object(), 0, spec.dtype, known(spec.shape))


def playback(
    engine: CudaEngine, recording: Recording, feeds: Sequence[Buffer], fetches: Sequence[Buffer]
) -> Playback:
    """The stand-ins and fetches are those that the recording was made with."""
    written = {id(buffer.owner) for buffer in recording.results}
    has_own_fetches = len(written & {id(buffer.owner) for buffer in fetches}) == len(fetches)
    is_short = len(recording.launches) <= FEW_LAUNCHES
    kind = _Launches if is_short and has_own_fetches else _Graph
    return kind(engine, recording.launches, feeds, fetches)


class _Graph:
    """A CUDA graph holds addresses, so the feeds are copied to it."""

    is_fresh = False

    def __init__(
        self, engine: CudaEngine, launches: Sequence[Launch], feeds: Sequence[Buffer],
        fetches: Sequence[Buffer],
    ) -> None:  # fmt: skip
        self._device = engine.device
        self._feeds = {each.owner: self._device.allocate(each.spec) for each in feeds}

        def placed(argument: Any) -> Any:
            if isinstance(argument, Buffer) and not argument.address:
                return self._feeds[argument.owner].at(0, argument.spec)
            return argument

        self._fetches = list(map(placed, fetches))
        # They keep their buffers alive.
        self._launches = [
            each._replace(arguments=[*map(placed, each.arguments)]) for each in launches
        ]
        self._launch = self._device.capture(self._launches) if launches else lambda: None

    def __call__(self, feeds: Sequence[Buffer | np.ndarray]) -> Sequence[Buffer]:
        for target, feed in zip(self._feeds.values(), feeds, strict=True):
            self._device.write(target, feed)
        self._launch()
        return self._fetches


class _Launches:
    """One after another, reading the caller's feeds and writing new fetches."""

    is_fresh = True

    def __init__(
        self, engine: CudaEngine, launches: Sequence[Launch], feeds: Sequence[Buffer],
        fetches: Sequence[Buffer],
    ) -> None:  # fmt: skip
        self._engine, self._specs = engine, [buffer.spec for buffer in fetches]
        # A call lists its feeds, its fetches and then the arguments that stay the same.
        places = {id(buffer.owner): n for n, buffer in enumerate([*feeds, *fetches])}
        self._fixed: list[Buffer | int] = []

        def place(argument: Buffer | int) -> int:
            if isinstance(argument, Buffer) and id(argument.owner) in places:
                return places[id(argument.owner)]
            self._fixed.append(argument)
            return len(places) + len(self._fixed) - 1

        self._launches = [
            (code, programs, list(map(place, arguments))) for code, programs, arguments in launches
        ]

    def __call__(self, feeds: Sequence[Buffer | np.ndarray]) -> Sequence[Buffer]:
        device = self._engine.device
        fetches = list(map(device.allocate, self._specs))
        arguments = [*map(self._engine.import_array, feeds), *fetches, *self._fixed]
        for code, programs, places in self._launches:
            device.launch(Launch(code, programs, [arguments[n] for n in places]))
        return fetches
