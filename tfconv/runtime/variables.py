"""The state of one session: its variables' values and its count of random draws."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from tfconv.graph.memory import aligned
from tfconv.graph.snapshot import Snapshot
from tfconv.ops.state import Variable

# Each is a built-in and its arguments.
Calls = Sequence[Sequence[Any]]
T = TypeVar("T")


class _Loan:
    """A read-only look at a variable's own memory. It lives as long as any view of that does."""

    def __init__(self, memory: np.ndarray, loans: weakref.WeakSet[_Loan]) -> None:
        self.memory = memory
        # Every loan of this memory that is still alive, this one included.
        self.loans = loans
        loans.add(self)
        interface = memory.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], True)}

    def snapshot(self) -> Snapshot:
        """The loan is its `array.base.base`. The view is for bfloat16, which has no typestr."""
        return Snapshot(np.asarray(self).view(self.memory.dtype))


class State:
    """A value is a snapshot that never changes while anyone can see it.

    An update either replaces it, or claims its memory once no reader is left and overwrites that.
    """

    def __init__(self) -> None:
        # Held from a run's first read to its commit, so that no update is lost.
        self.update_lock = threading.RLock()
        # Keeps readers out from a claim to its commit.
        self._lock = threading.RLock()
        # How many runs have drawn random numbers.
        self.step = 0
        self._has_committed = False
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
        with self._lock:
            return list(map(self._values.__getitem__, map(id, variables)))

    def overwrite(
        self, claimed: Sequence[Variable], writes: Callable[[list[np.ndarray]], Calls],
        updates: Iterable[tuple[Variable, Snapshot]],
    ) -> None:  # fmt: skip
        """A commit. From the memory of the claimed variables, `writes` gives the calls to make."""
        with _overwriting, self._lock:
            self.commit(updates, writes([self._claim(variable) for variable in claimed]))

    def _claim(self, variable: Variable) -> np.ndarray:
        """Memory that holds the value and that nobody else can see: a copy, if somebody could."""
        key = id(variable)
        loan: object = getattr(self._values[key].array.base, "base", None)
        if isinstance(loan, _Loan):
            memory, loans = loan.memory, loan.loans
            del loan
            # With the old snapshot go its packed filters, and the idle runners that loaded it.
            self._values[key] = _Loan(memory, loans).snapshot()
            if len(loans) == 1:
                return memory
        value = self._values[key].array
        memory = aligned(value.shape, value.dtype)
        memory[...] = value
        self._values[key] = _Loan(memory, weakref.WeakSet()).snapshot()
        return memory

    def commit(self, updates: Iterable[tuple[Variable, Snapshot]], writes: Calls = ()) -> None:
        """Makes the calls and stores the updates.

        That is a single call into C, in which no signal handler can run: all of it happens or none.
        """
        staged = {id(variable): value for variable, value in updates}
        # Freeing a value can run Python code, so the old ones outlive the update.
        replaced = [self._values[key] for key in staged]
        calls = [*writes, (self._values.update, staged), (setattr, self, "_has_committed", True)]
        collections.deque(itertools.starmap(operator.call, calls), maxlen=0)
        replaced.clear()

    def next_step(self) -> int:
        with self._lock:
            self.step = (step := self.step) + 1
        return step

    def transact(self, run: Callable[[int], T], *, is_random: bool) -> T:
        """Calls `run` with its step. If it commits nothing, the next run gets the same step."""
        with self.update_lock:
            drawn, self._has_committed = None, False
            try:
                return run((drawn := self.next_step()) if is_random else 0)
            except BaseException:
                with self._lock:
                    # Unless another thread has drawn since.
                    if drawn == self.step - 1 and not self._has_committed:
                        self.step -= 1
                raise


_states: weakref.WeakSet[State] = weakref.WeakSet()
# A fork waits for this, or its child could find a variable half overwritten.
_overwriting = threading.RLock()


def _forget(reference: weakref.ref[State], key: int, _: object) -> None:
    if (state := reference()) is not None:
        state._values.pop(key, None)
        state._watchers.pop(key, None)


def _replace_locks() -> None:
    """The threads that held them do not exist in a forked child."""
    _overwriting.release()
    for state in _states:
        state.update_lock, state._lock = threading.RLock(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_overwriting.acquire,
        after_in_parent=_overwriting.release,
        after_in_child=_replace_locks,
    )
