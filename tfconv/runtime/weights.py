"""Weight preparation: running a binding's prelude once for each version of what it reads."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from tfconv.engines.protocol import Buffer, Engine
from tfconv.graph.snapshot import Snapshot
from tfconv.runtime.binding import Binding, Prepare, Step


class Derivation:
    """One op applied to particular versions of constants and variables, or to other derivations."""

    __slots__ = ("__weakref__", "results")

    def __init__(self) -> None:
        # Kept only if some run reads them: a filter on its way to being packed is not.
        self.results: tuple[Buffer, ...] | None = None


class Weights(NamedTuple):
    buffers: dict[int, Buffer]
    # Holding these lets other bindings find the buffers.
    derivations: list[Derivation]


class WeightCache:
    """Shares prepared weights among a session's runners, for as long as any of them uses them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._derivations: weakref.WeakValueDictionary[Hashable, Derivation]
        self._derivations = weakref.WeakValueDictionary()

    def load(self, binding: Binding, snapshots: Mapping[int, Snapshot]) -> Weights:
        """The buffers of the slots in `snapshots`, and of the binding's prepared slots."""
        buffers = {slot: self._engine.import_snapshot(each) for slot, each in snapshots.items()}
        identities: dict[int, Hashable] = {slot: each.version for slot, each in snapshots.items()}
        derived: list[tuple[Step, Derivation]] = []
        for step in binding.prelude:
            key = (step.op, *(identities[slot] for slot in step.inputs))
            if type(step.op) is Prepare and (source := step.inputs[0]) in snapshots:
                buffers[step.outputs.start] = _packed(snapshots[source], buffers[source], step.op)
                identities[step.outputs.start] = key
            else:
                derivation = self._derivations.setdefault(key, Derivation())
                identities.update((slot, (derivation, n)) for n, slot in enumerate(step.outputs))
                derived.append((step, derivation))
        if derived:
            _compute(derived, buffers, {*snapshots, *binding.prepared})
        return Weights(buffers, [derivation for _, derivation in derived])


def _packed(snapshot: Snapshot, buffer: Buffer, op: Prepare) -> Buffer:
    """It is kept with the snapshot, and so serves every session until that is dropped."""
    packed = snapshot.prepared.get(op.preparation)
    if packed is None:
        packed = snapshot.prepared.put(op.preparation, op.preparation(buffer))
    return packed


def _compute(
    derived: list[tuple[Step, Derivation]], buffers: dict[int, Buffer], kept: set[int]
) -> None:
    """Adds the kept slots to `buffers`, running only the steps whose results are not at hand."""
    needed = set(kept)
    schedule: list[tuple[Step, Derivation, set[int]]] = []
    for step, derivation in reversed(derived):
        if needed.isdisjoint(step.outputs):
            continue
        if derivation.results is None:
            schedule.append((step, derivation, {*step.inputs, *step.outputs} - needed))
            needed.update(step.inputs)
        else:
            buffers.update(zip(step.outputs, derivation.results, strict=True))
    for step, derivation, released in reversed(schedule):
        results = step.kernel.run(*(buffers[slot] for slot in step.inputs))
        buffers.update(zip(step.outputs, results, strict=True))
        if not kept.isdisjoint(step.outputs):
            derivation.results = results
        for slot in released:
            del buffers[slot]
