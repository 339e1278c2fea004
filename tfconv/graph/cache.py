"""The bounded cache that every stage uses."""

from __future__ import annotations

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedCache(dict[Key, Value]):
    """A dict that forgets its oldest entries when `put` overfills it.

    It relies on single dict operations being atomic and takes no lock, so it is safe across
    threads, after a fork and in weakref callbacks. Racing threads at worst repeat some work.
    """

    __slots__ = ("capacity",)

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def put(self, key: Key, value: Value) -> Value:
        self[key] = value
        if len(self) > self.capacity:
            # Dropping a quarter at a time pays for the copy of the keys.
            for stale in list(self)[: self.capacity // 4 - self.capacity]:
                self.pop(stale, None)
        return value
