"""Running a binding: all that does not depend on the feeds' values is settled up front."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfconv.binding import Binding, Step
from tfconv.engines.host import HostEngine
from tfconv.engines.protocol import Buffer, Engine, Preparation
from tfconv.graph.snapshot import Snapshot
from tfconv.lowering.program import Program

# Takes feeds that are C-ordered, aligned, native and of the binding's shapes. Returns the only
# result of a program that has one, and otherwise a list.
Runner = Callable[[tuple[np.ndarray, ...]], Any]


def make_runner(binding: Binding, snapshots: Sequence[Snapshot], engine: Engine) -> Runner:
    program = binding.program
    # What the slots after the feeds hold when a run starts. Prepared constants get extra ones.
    initial: list[Buffer] = [engine.import_array(snapshot.array) for snapshot in snapshots]
    initial += [None] * (len(binding.specs) - program.constants.stop)

    def resolve(step: Step) -> tuple[list[int], dict[int, Preparation]]:
        """The slots that the step reads, and the preparations that are left for each run."""
        inputs, remaining = list(step.inputs), {}
        for position, preparation in step.kernel.preparations.items():
            if inputs[position] in program.constants:
                index = inputs[position] - program.constants.start
                inputs[position] = len(program.feeds) + len(initial)
                initial.append(_prepared(snapshots[index], initial[index], preparation))
            else:
                remaining[position] = preparation
        return inputs, remaining

    calls = [(step, *resolve(step)) for step in binding.steps]
    if len(calls) == 1 and isinstance(engine, HostEngine):
        step, inputs, preparations = calls[0]
        if len(inputs) == 2 and 0 not in preparations and program.results == (step.outputs.start,):
            return _binary_runner(step.kernel.run, inputs, preparations.get(1), tuple(initial))
    return _general_runner(program, calls, initial, engine)


def _prepared(snapshot: Snapshot, buffer: Buffer, preparation: Preparation) -> Buffer:
    prepared = snapshot.prepared.get(preparation)
    if prepared is None:
        prepared = snapshot.prepared.put(preparation, preparation(buffer))
    return prepared


def _binary_runner(
    kernel: Callable[..., tuple[Buffer, ...]],
    inputs: list[int],
    prepare: Preparation | None,
    initial: tuple[Buffer, ...],
) -> Runner:
    """A lone convolution on host arrays, where the general loop can cost more than the work."""
    first, second = inputs

    def run(feeds: tuple[np.ndarray, ...]) -> Any:
        slots = feeds + initial
        if prepare is None:
            return kernel(slots[first], slots[second])[0]
        return kernel(slots[first], prepare(slots[second]))[0]

    return run


def _general_runner(
    program: Program,
    calls: Sequence[tuple[Step, list[int], Mapping[int, Preparation]]],
    initial: list[Buffer],
    engine: Engine,
) -> Runner:
    # A result belongs to the caller, so one that is an argument or an earlier result is copied.
    exports: list[tuple[int | None, bool]] = []
    taken = set(range(program.constants.stop))
    for result in program.results:
        exports.append((result, result in taken))
        if result is not None:
            taken.add(result)

    def export(buffer: Buffer, shared: bool) -> np.ndarray:
        array = engine.export_array(buffer)
        return array.copy() if shared else array

    def run(feeds: tuple[np.ndarray, ...]) -> Any:
        slots = [*map(engine.import_array, feeds), *initial]
        for step, inputs, preparations in calls:
            operands = [slots[slot] for slot in inputs]
            for position, prepare in preparations.items():
                operands[position] = prepare(operands[position])
            slots[step.outputs.start : step.outputs.stop] = step.kernel.run(*operands)
            for slot in step.released:
                slots[slot] = None
        results = [
            None if slot is None else export(slots[slot], shared) for slot, shared in exports
        ]
        return results[0] if len(results) == 1 else results

    return run
