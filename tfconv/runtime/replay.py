"""Running a binding on a GPU: its launches are recorded once, and then replayed as one graph.

A graph holds addresses, so each run copies its feeds and assigned variables to fixed places, and
its results out of them. Those are the caller's, and the variables' old values outlive a failed run.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfconv.engines.cuda import CudaEngine, recording
from tfconv.engines.cuda.device import Buffer, DeviceSnapshot, offsets_in_block
from tfconv.graph.errors import OutOfMemoryError
from tfconv.graph.snapshot import Snapshot
from tfconv.lowering.lower import Lowered
from tfconv.runtime.binding import Binding
from tfconv.runtime.interpreter import Interpreter, Loaded, Runner, Runtime

T = TypeVar("T")


class _Graph(NamedTuple):
    loaded: Loaded
    places: dict[int, Buffer]  # for the weights that have changed before
    feeds: list[Buffer]  # and then the step, if it is read
    # The assigned variables lie side by side, so that one copy moves them all.
    before: Buffer
    after: Buffer
    fetches: list[Buffer | None]
    recording: recording.Recording
    launch: Callable[[], object]


class Replayer(Interpreter):
    """Threads take turns at it."""

    _engine: CudaEngine

    def __init__(self, binding: Binding, lowered: Lowered, runtime: Runtime) -> None:
        super().__init__(binding, lowered, runtime)
        self._specs = [self.binding.specs[slot] for slot in self._assigned_slots]
        self._offsets, self._block = offsets_in_block(self._specs)
        self._lock = threading.RLock()
        self._graph: _Graph | None = None
        # The versions that the last run made, which `after` still holds.
        self._made: list[int] = []
        self._read = {slot for step in self.binding.steps for slot in step.inputs}
        self._read.update(output.slot for output in self.binding.outputs if output)
        # Weights that change once, as a learning rate or a model in training, tend to do so again.
        self._changing: set[int] = set()

    def runner(self) -> Runner:
        program, steps = self.binding.program, self.binding.steps
        if program.updates:
            return self._transact
        return self._run_alone if len(steps) <= 1 and not program.step else self._run

    def evict(self) -> None:
        self._graph = None

    def _run_alone(self, feeds: Sequence[Any]) -> Any:
        """For one step, the copies around a graph would cost more than its launches."""
        slots, _ = self._with_room(lambda: self._execute(feeds, self.calls, 0))
        results = [
            each and self._deliver(slots[each.slot], feeds, is_own=not each.shared)
            for each in self.binding.outputs
        ]
        self._engine.device.wait()
        return results[0] if len(results) == 1 else results

    def _deliver(self, result: Buffer, feeds: Sequence[Any], *, is_own: bool = False) -> Any:
        """It stays on the device if any feed was there."""
        if any(isinstance(feed, Buffer) for feed in feeds):
            return self._engine.device.publish(result if is_own else self._copy(result))
        return self._engine.device.read(result)

    def _run(self, feeds: Sequence[Any]) -> Any:
        return self._run_and_commit(feeds, self._draw_step())

    def _run_and_commit(self, feeds: Sequence[Any], step: int) -> Any:
        with self._lock:
            steps = [np.array(step, np.int64) for _ in self.binding.program.step]
            results, values = self._with_room(lambda: self._launch([*feeds, *steps]))
            if self._assigned:
                self._state.commit(zip(self._assigned, values, strict=True))
            self._made = [value.version for value in values]
        return results[0] if len(results) == 1 else results

    def _with_room(self, attempt: Callable[[], T]) -> T:
        with contextlib.suppress(OutOfMemoryError):
            return attempt()
        self._engine.evict()
        return attempt()

    def _launch(self, feeds: Sequence[Any]) -> tuple[list[Any], list[Snapshot]]:
        """The fetches, and the variables' next values."""
        device, values = self._engine.device, self._state.read(self._variables)
        made, self._made = self._made, []
        self._engine.admit(self)
        loaded = self._load(values)
        if (graph := self._refreshed(loaded)) is None:
            graph, made = self._record(loaded), []
        self._graph = graph
        for target, feed in zip(graph.feeds, feeds, strict=True):
            device.write(target, feed)
        assigned = values[len(self._unassigned_slots) :]
        if made and made == [value.version for value in assigned]:
            device.write(graph.before, graph.after)
        else:
            for target, value in zip(self._parts(graph.before), assigned, strict=True):
                device.write(target, self._engine.contents(value))
        graph.launch()

        for check, operand in graph.recording.checks:
            check(device.read(operand))
        results = [each and self._deliver(each, feeds) for each in graph.fetches]
        following = self._parts(self._copy(graph.after)) if assigned else []
        device.wait()
        return results, [DeviceSnapshot(device, buffer) for buffer in following]

    def _refreshed(self, loaded: Loaded) -> _Graph | None:
        """The graph with these weights, unless it has the address of one that is gone."""
        graph, self._graph = self._graph, None
        if graph is None or graph.loaded is loaded:
            return graph
        old, new = graph.loaded.weights.buffers, loaded.weights.buffers
        changed = [slot for slot in new.keys() & self._read if new[slot] is not old[slot]]
        if not self._changing.issuperset(changed):
            self._changing.update(changed)
            return None
        for slot in changed:
            self._engine.device.write(graph.places[slot], new[slot])
        return graph._replace(loaded=loaded)

    def _record(self, loaded: Loaded) -> _Graph:
        device, binding, slots = self._engine.device, self.binding, loaded.slots.copy()
        fed = [*binding.program.feeds, *binding.program.step]
        feeds = [device.allocate(binding.specs[slot]) for slot in fed]
        before = device.allocate(self._block)
        after = device.allocate(self._block)
        for slot, buffer in zip(
            [*fed, *self._assigned_slots], feeds + self._parts(before), strict=True
        ):
            slots[slot] = buffer
        places = {slot: self._copy(slots[slot]) for slot in self._changing}
        for slot, buffer in places.items():
            slots[slot] = buffer
        with recording.recorded() as listed:
            self._call_all(slots, self.calls)
            outputs: list[Any] = [output and slots[output.slot] for output in binding.outputs]
            for value, target in zip(outputs, self._parts(after), strict=False):
                recording.copy(device, value, target)
        launch = device.capture(listed.launches) if listed.launches else lambda: None
        return _Graph(
            loaded, places, feeds, before, after, outputs[len(self._specs) :], listed, launch
        )

    def _parts(self, block: Buffer) -> list[Buffer]:
        return list(map(block.at, self._offsets, self._specs))

    def _copy(self, source: Buffer) -> Buffer:
        target = self._engine.device.allocate(source.spec)
        self._engine.device.write(target, source)
        return target
