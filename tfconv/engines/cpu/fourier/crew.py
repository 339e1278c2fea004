"""Sharing blocks among Python threads, as NumPy's transforms release the GIL."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """`map`, in waves that bound the results in flight. No thread outlives its wave."""
    remaining = iter(items)
    while wave := list(itertools.islice(remaining, 16 * threads)):
        yield from _run(work, wave, min(threads, len(wave)))


def _run(work: Callable[[Item], Result], items: list[Item], threads: int) -> list[Result]:
    waiting = collections.deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: list[Exception] = []

    def drain() -> None:
        while True:
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[position] = work(item)
            except Exception as error:
                errors.append(error)
                waiting.clear()

    helpers = []
    try:
        # An executor would refuse once the main thread has ended. Here the caller just works alone.
        with contextlib.suppress(RuntimeError):
            for _ in range(threads - 1):
                helper = threading.Thread(target=drain)
                helper.start()
                helpers.append(helper)
        drain()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(items))]
