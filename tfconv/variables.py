"""The state of one session: its variables' values and its count of random draws."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Iterable, Sequence

from tfconv.graph.snapshot import Snapshot
from tfconv.ops.state import Variable


class State:
    """A value is an immutable snapshot, so an update replaces it and readers need no lock.

    `read` and `commit` each touch the dict in a single call into C. Neither another thread nor a
    signal handler can run in the middle of one, so a commit is seen whole or not at all.
    """

    def __init__(self) -> None:
        # Held from a run's first read to its commit, so that no update is lost.
        self.update_lock = threading.RLock()
        # How many runs have drawn random numbers.
        self.step = 0
        self._step_lock = threading.RLock()
        # Both are keyed by the variable's id, and lose an entry when its variable dies.
        self._values: dict[int, Snapshot] = {}
        self._watchers: dict[int, weakref.ref[Variable]] = {}
        _states.add(self)

    def __contains__(self, variable: Variable) -> bool:
        return id(variable) in self._values

    def initialise(self, variable: Variable, value: Snapshot) -> None:
        """Gives the variable its first value, unless another thread just has."""
        key = id(variable)
        forget = functools.partial(_forget, weakref.ref(self), key)
        self._watchers.setdefault(key, weakref.ref(variable, forget))
        self._values.setdefault(key, value)

    def read(self, variables: Sequence[Variable]) -> list[Snapshot]:
        return list(map(self._values.__getitem__, map(id, variables)))

    def commit(self, updates: Iterable[tuple[Variable, Snapshot]]) -> None:
        staged = {id(variable): value for variable, value in updates}
        # Freeing a value can run Python code, so the old ones outlive the update.
        replaced = [self._values[key] for key in staged]
        self._values.update(staged)
        replaced.clear()

    def next_step(self) -> int:
        with self._step_lock:
            self.step = (step := self.step) + 1
        return step


_states: weakref.WeakSet[State] = weakref.WeakSet()


def _forget(reference: weakref.ref[State], key: int, _: object) -> None:
    if (state := reference()) is not None:
        state._values.pop(key, None)
        state._watchers.pop(key, None)


def _replace_locks() -> None:
    """The threads that held them do not exist in a forked child."""
    for state in _states:
        state.update_lock, state._step_lock = threading.RLock(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_locks)
