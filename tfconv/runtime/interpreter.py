"""Running a binding: all that does not depend on the feeds' values is settled up front."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfconv.engines.protocol import Buffer, Engine, Preparation
from tfconv.graph.snapshot import Snapshot
from tfconv.lowering.bound import Update
from tfconv.lowering.lower import Lowered
from tfconv.ops.state import Variable
from tfconv.runtime.binding import Binding, Output, Step
from tfconv.runtime.variables import Calls, State
from tfconv.runtime.weights import WeightCache, Weights

# Takes feeds that are C-ordered, aligned, native and of the binding's shapes. Returns the only
# result of a program that has one, and otherwise a list.
Runner = Callable[[tuple[np.ndarray, ...]], Any]


class Runtime(NamedTuple):
    """What a session's runners share."""

    engine: Engine
    state: State
    weights: WeightCache


class Call(NamedTuple):
    function: Callable[..., Any]
    # Picks the function's arguments from the slots.
    arguments: Callable[[list[Buffer]], Sequence[Buffer]]
    # The slots that take what it returns, or None if it writes into the arena.
    target: slice | None
    released: Sequence[int]


class Loaded(NamedTuple):
    """What the slots hold when a run starts, for some versions of the unassigned variables."""

    versions: list[int]
    slots: list[Buffer]
    weights: Weights
    # These unload it once a version is gone, or each idle runner would keep stale weights alive.
    watchers: list[weakref.ref[Snapshot]]


class Interpreter:
    """One binding with its constants and variables. Many threads may run it at once."""

    def __init__(self, binding: Binding, lowered: Lowered, runtime: Runtime) -> None:
        self.binding = binding
        self.calls = [
            _call(step, released, binding.offsets)
            for step, released in zip(binding.steps, binding.released, strict=True)
        ]
        self._writes = [
            (step.kernel.write, operator.itemgetter(*step.inputs, *step.outputs))
            for step in binding.steps
            if type(step.op) is Update
        ]
        self._before_updates = self.calls[: len(self.calls) - len(self._writes)]
        program = binding.program
        self._engine, self._state, self._cache = runtime
        self._constants = dict(zip(program.constants, lowered.constants, strict=True))
        variables = dict(zip(program.variables, lowered.variables, strict=True))
        self._assigned_slots = [slot for slot, _ in program.updates]
        self._assigned = [variables.pop(slot) for slot in self._assigned_slots]
        self._unassigned_slots = list(variables)
        self._variables = [*variables.values(), *self._assigned]
        self._places = [(slot, at, binding.specs[slot]) for slot, at in binding.offsets.items()]
        self._loaded: Loaded | None = None

    def runner(self) -> Runner:
        program, steps = self.binding.program, self.binding.steps
        if program.updates:
            return self._transact
        if (
            len(steps) == 1
            and len(steps[0].inputs) == 2
            and self.binding.outputs == [Output(steps[0].outputs.start, shared=False)]
            and 0 not in steps[0].kernel.preparations
            and not (program.variables or program.step)
            and self._engine.is_host
        ):
            return _binary_runner(steps[0], self._load([]), len(program.feeds))
        return self._run

    def weights(self) -> Weights:
        return self._load(self._state.read(self._variables)).weights

    def compute(
        self, feeds: Sequence[np.ndarray], calls: Sequence[Call], step: int
    ) -> list[np.ndarray | None]:
        """The binding's outputs, which belong to the caller. It changes no variable."""
        slots, arena = self._execute(feeds, calls, step)
        if arena is not None:
            self._engine.return_arena(arena)
        return [output and self._export(slots, output) for output in self.binding.outputs]

    def _execute(
        self, feeds: Sequence[np.ndarray], calls: Sequence[Call], step: int
    ) -> tuple[list[Buffer], Buffer | None]:
        """The slots after the calls, and the arena that some of them lie in."""
        engine, binding = self._engine, self.binding
        values = self._state.read(self._variables)
        slots = self._load(values).slots.copy()
        slots[: len(feeds)] = map(engine.import_array, feeds)
        for slot, value in zip(reversed(self._assigned_slots), reversed(values), strict=False):
            slots[slot] = engine.import_snapshot(value)
        for slot in binding.program.step:
            slots[slot] = engine.import_array(np.array(step, np.int64))
        return slots, self._call_all(slots, calls)

    def _call_all(self, slots: list[Buffer], calls: Sequence[Call]) -> Buffer | None:
        engine = self._engine
        # A run that fails keeps its arena, in case an interrupted kernel is still writing to it.
        arena = engine.borrow_arena(self.binding.arena_bytes) if self._places else None
        for slot, offset, spec in self._places:
            slots[slot] = engine.place(arena, offset, spec)

        for function, arguments, target, released in calls:
            if target is None:
                function(*arguments(slots))
            else:
                slots[target] = function(*arguments(slots))
            for slot in released:
                slots[slot] = None
        return arena

    def _run(self, feeds: tuple[np.ndarray, ...]) -> Any:
        results = self.compute(feeds, self.calls, self._draw_step())
        return results[0] if len(results) == 1 else results

    def _transact(self, feeds: Sequence[np.ndarray]) -> Any:
        run = functools.partial(self._run_and_commit, feeds)
        return self._state.transact(run, is_random=bool(self.binding.program.step))

    def _run_and_commit(self, feeds: Sequence[np.ndarray], step: int) -> Any:
        in_place, count = self.binding.in_place, len(self._assigned)
        slots, arena = self._execute(feeds, self._before_updates, step)
        outputs = [
            None if not output or output.slot in in_place else self._export(slots, output)
            for output in self.binding.outputs
        ]
        updates = [
            (variable, Snapshot(value))
            for variable, value in zip(self._assigned, outputs, strict=False)
            if value is not None
        ]
        if in_place:
            self._overwrite(slots, updates)
        else:
            self._state.commit(updates)
        if arena is not None:
            self._engine.return_arena(arena)
        return outputs[count] if len(outputs) == count + 1 else outputs[count:]

    def _overwrite(self, slots: list[Buffer], updates: list[tuple[Variable, Snapshot]]) -> None:
        in_place = self.binding.in_place
        for number in in_place.values():
            slots[self._assigned_slots[number]] = None  # or this run would count as a reader

        def writes(memories: list[np.ndarray]) -> Calls:
            for (result, number), memory in zip(in_place.items(), memories, strict=True):
                slots[self._assigned_slots[number]] = slots[result] = memory
            return [(write, *pick(slots)) for write, pick in self._writes]

        self._state.overwrite([self._assigned[n] for n in in_place.values()], writes, updates)

    def _draw_step(self) -> int:
        return self._state.next_step() if self.binding.program.step else 0

    def _load(self, values: list[Snapshot]) -> Loaded:
        values = values[: len(self._unassigned_slots)]
        versions = [value.version for value in values]
        loaded = self._loaded
        if loaded is None or loaded.versions != versions:
            snapshots = self._constants | dict(zip(self._unassigned_slots, values, strict=True))
            weights = self._cache.load(self.binding, snapshots)
            slots = list(map(weights.buffers.get, range(len(self.binding.specs))))
            unload = functools.partial(_unload, weakref.ref(self))
            watchers = [weakref.ref(value, unload) for value in values]
            loaded = self._loaded = Loaded(versions, slots, weights, watchers)
        return loaded

    def _export(self, slots: list[Buffer], output: Output) -> np.ndarray:
        array = self._engine.export_array(slots[output.slot])
        return array.copy() if output.shared else array


def _unload(reference: weakref.ref[Interpreter], _: object) -> None:
    if (interpreter := reference()) is not None:
        interpreter._loaded = None


def _call(step: Step, released: Sequence[int], offsets: Mapping[int, int]) -> Call:
    _, inputs, outputs, kernel = step
    function: Callable[..., Any] = kernel.run
    target: slice | None = slice(outputs.start, outputs.stop)
    if kernel.write and outputs and outputs.start in offsets:
        function, inputs, target = kernel.write, (*inputs, *outputs), None
    if kernel.preparations:
        function = _preparing_first(function, kernel.preparations)
    # With fewer than two indices, `itemgetter` gives a sequence only for a slice.
    start = inputs[0] if inputs else 0
    indices = inputs if len(inputs) > 1 else [slice(start, start + len(inputs))]
    return Call(function, operator.itemgetter(*indices), target, released)


def _preparing_first(
    function: Callable[..., Any], preparations: Mapping[int, Preparation]
) -> Callable[..., Any]:
    def call(*operands: Buffer) -> Any:
        prepared = list(operands)
        for position, prepare in preparations.items():
            prepared[position] = prepare(operands[position])
        return function(*prepared)

    return call


def _binary_runner(step: Step, loaded: Loaded, feed_count: int) -> Runner:
    """A lone convolution on host arrays, where the general loop can cost more than the work."""
    first, second = step.inputs
    kernel, prepare = step.kernel.run, step.kernel.preparations.get(1)
    # The weights ride along, so that other runners go on finding them.
    initial = (*loaded.slots[feed_count:], loaded.weights)

    def run(feeds: tuple[np.ndarray, ...]) -> Any:
        slots = feeds + initial
        if prepare is None:
            return kernel(slots[first], slots[second])[0]
        return kernel(slots[first], prepare(slots[second]))[0]

    return run
