"""Running a binding on a GPU: its launches are recorded once, and then played back.

A recording holds addresses, so each run copies its assigned variables to a fixed place, and their
next values out of another. The old values then outlive a failed run.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfconv.engines.cuda import CudaEngine, recording
from tfconv.engines.cuda.device import Buffer, DeviceSnapshot, offsets_in_block
from tfconv.engines.cuda.playback import Playback, playback, stand_in
from tfconv.engines.cuda.work import Check
from tfconv.graph.errors import OutOfMemoryError
from tfconv.graph.snapshot import Snapshot
from tfconv.lowering.lower import Lowered
from tfconv.runtime.binding import Binding
from tfconv.runtime.interpreter import Interpreter, Loaded, Runner, Runtime

_Outcome = tuple[list[Any], list[Snapshot]]  # the fetches, and the variables' next values


class _Recorded(NamedTuple):
    loaded: Loaded
    places: dict[int, Buffer]  # for the weights that have changed before
    # The assigned variables lie side by side, so that one copy moves them all.
    before: Buffer
    after: Buffer
    checks: list[tuple[Check, Buffer]]
    play: Playback  # It takes the feeds and then the step, if that is read.


class Replayer(Interpreter):
    """Threads take turns at it."""

    _engine: CudaEngine

    def __init__(self, binding: Binding, lowered: Lowered, runtime: Runtime) -> None:
        super().__init__(binding, lowered, runtime)
        self._specs = [self.binding.specs[slot] for slot in self._assigned_slots]
        self._offsets, self._block = offsets_in_block(self._specs)
        self._lock = threading.RLock()
        self._recorded: _Recorded | None = None
        # The versions that the last run made, which `after` still holds.
        self._made: list[int] = []
        self._read = {slot for step in self.binding.steps for slot in step.inputs}
        self._read.update(output.slot for output in self.binding.outputs if output)
        # Weights that change once, as a learning rate or a model in training, tend to do so again.
        self._changing: set[int] = set()

    def runner(self) -> Runner:
        return self._transact if self.binding.program.updates else self._run

    def evict(self) -> None:
        self._recorded = None

    def _run(self, feeds: Sequence[Any]) -> Any:
        return self._run_and_commit(feeds, self._draw_step())

    def _run_and_commit(self, feeds: Sequence[Any], step: int) -> Any:
        if self.binding.program.step:
            feeds = [*feeds, np.array(step, np.int64)]
        with self._lock:
            if (outcome := self._attempt(feeds)) is None:
                self._engine.evict()
                outcome = self._launch(feeds)
            results, values = outcome
            if self._assigned:
                self._state.commit(zip(self._assigned, values, strict=True))
                self._made = [value.version for value in values]
        return results[0] if len(results) == 1 else results

    def _attempt(self, feeds: Sequence[Any]) -> _Outcome | None:
        try:
            return self._launch(feeds)
        except OutOfMemoryError:
            return None  # Leaving the handler frees what the attempt held.

    def _launch(self, feeds: Sequence[Any]) -> _Outcome:
        device, values = self._engine.device, self._state.read(self._variables)
        made, self._made = self._made, []
        loaded = self._load(values)
        if (recorded := self._refreshed(loaded)) is None:
            recorded, made = self._record(loaded), []
        if assigned := values[len(self._unassigned_slots) :]:
            if made == [value.version for value in assigned]:
                device.write(recorded.before, recorded.after)
            else:
                for target, value in zip(self._parts(recorded.before), assigned, strict=True):
                    device.write(target, self._engine.contents(value))
        fetches = recorded.play(feeds)

        # What can wait comes here, while the device is busy.
        self._recorded = recorded
        self._engine.admit(self, type(recorded.play))
        following = self._parts(self._copy(recorded.after)) if assigned else []
        snapshots: list[Snapshot] = [DeviceSnapshot(device, buffer) for buffer in following]
        for check, operand in recorded.checks:
            check(device.read(operand))
        if any(isinstance(feed, Buffer) for feed in feeds):
            arrays = map(
                device.publish, fetches if recorded.play.is_fresh else map(self._copy, fetches)
            )
        else:
            arrays = map(device.read, fetches)
        results = [output and next(arrays) for output in self.binding.outputs[len(assigned) :]]
        device.wait()
        return results, snapshots

    def _refreshed(self, loaded: Loaded) -> _Recorded | None:
        """The recording with these weights, unless it has the address of one that is gone."""
        recorded, self._recorded = self._recorded, None
        if recorded is None or recorded.loaded is loaded:
            return recorded
        old, new = recorded.loaded.weights.buffers, loaded.weights.buffers
        changed = [slot for slot in new.keys() & self._read if new[slot] is not old[slot]]
        if not self._changing.issuperset(changed):
            self._changing.update(changed)
            return None
        for slot in changed:
            self._engine.device.write(recorded.places[slot], new[slot])
        return recorded._replace(loaded=loaded)

    def _record(self, loaded: Loaded) -> _Recorded:
        device, binding, slots = self._engine.device, self.binding, loaded.slots.copy()
        fed = [*binding.program.feeds, *binding.program.step]
        feeds = [stand_in(binding.specs[slot]) for slot in fed]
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
            outputs = [slots[output.slot] for output in binding.outputs if output]
            for value, target in zip(outputs, self._parts(after), strict=False):
                recording.copy(device, value, target)
        play = playback(self._engine, listed, feeds, outputs[len(self._specs) :])
        return _Recorded(loaded, places, before, after, listed.checks, play)

    def _parts(self, block: Buffer) -> list[Buffer]:
        return list(map(block.at, self._offsets, self._specs))

    def _copy(self, source: Buffer) -> Buffer:
        target = self._engine.device.allocate(source.spec)
        self._engine.device.write(target, source)
        return target
