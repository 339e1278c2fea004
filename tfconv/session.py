"""The session: where graphs are run."""

from __future__ import annotations

import functools
import reprlib
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tfconv.engines import create_engine
from tfconv.engines.protocol import Engine
from tfconv.executable import BindingCache, Executable
from tfconv.explain import describe
from tfconv.graph.cache import BoundedCache
from tfconv.graph.errors import ArgumentError, ArgumentTypeError, ClosedSessionError
from tfconv.graph.tensor import Node, Tensor
from tfconv.lowering.lower import Fetch
from tfconv.nesting import flatten, map_leaves, unflatten
from tfconv.ops.array import as_tensor

_BINDINGS = 1024
_EXECUTABLES = 128

Feeds = Mapping[Tensor, ArrayLike]


class Session:
    """Evaluates tensors on one engine. Many threads may share a session.

    Args:
        engine: "cpu" for generated vector code, or "numpy" for the plain reference.
        threads: how many the CPU engine may use. By default, all that the process is allowed.
        algorithm: "auto" lets the engine choose; "direct" always computes the plain sum.
    """

    def __init__(
        self, engine: str = "cpu", threads: int | None = None, algorithm: str = "auto"
    ) -> None:
        self._engine: Engine | None = create_engine(engine, threads, algorithm)
        self._settings = f"engine={engine!r}, threads={threads}, algorithm={algorithm!r}"
        self._bindings: BindingCache = BoundedCache(_BINDINGS)
        # By the ids of the fetches and feeds, with the weak references that remove the entry.
        self._executables: BoundedCache[tuple[int, ...], tuple[Executable, object]]
        self._executables = BoundedCache(_EXECUTABLES)

    def run(self, fetches: Any, feeds: Feeds | None = None) -> Any:
        """The values of `fetches`: a tensor, or a list, tuple or dict of them, nested.

        `feeds` gives values for placeholders, or for any other tensors. The results are arranged
        like `fetches` and belong to the caller.
        """
        feeds = _checked_feeds(feeds)
        if isinstance(fetches, Tensor):
            return self._executable([fetches], feeds).run(list(feeds.values()))
        leaves = _leaves(fetches)
        results = self._executable(leaves, feeds).run(list(feeds.values()))
        return _arranged(fetches, len(leaves), results)

    def compile(self, fetches: Any, feeds: Sequence[Tensor] = ()) -> Callable[..., Any]:
        """A function from one array for each of `feeds` to what `run` would return.

        It has the lowest cost per call, and goes on working after the session is closed.
        """
        if not isinstance(feeds, list | tuple):
            raise ArgumentTypeError(
                f"compile: feeds must be a list of tensors, as in [x], not {reprlib.repr(feeds)}"
            )
        leaves = _leaves(fetches)
        function = self._executable(leaves, feeds).function()
        if not isinstance(fetches, Tensor):
            function = _arranging(function, map_leaves(lambda _: None, fetches), len(leaves))
        vars(function)["session"] = self
        return function

    def explain(self, fetches: Any, feeds: Feeds | None = None) -> str:
        """The steps that `run` would take, with their shapes, algorithms, FLOPs and bytes."""
        feeds = _checked_feeds(feeds)
        executable = self._executable(_leaves(fetches), feeds)
        binding = executable.binding(executable.conform(list(feeds.values())))
        return f"{self!r}\n{describe(binding)}"

    def close(self) -> None:
        """Lets go of the engine and the caches. Closing twice is harmless."""
        self._engine = None
        self._executables.clear()
        self._bindings.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Session({self._settings})"

    def _executable(self, fetches: Sequence[Fetch], feeds: Collection[Tensor]) -> Executable:
        engine, cache = self._engine, self._executables
        if engine is None:
            raise ClosedSessionError("this session is closed; create a new tc.Session()")
        key = (len(fetches), *map(id, fetches), *map(id, feeds))
        if entry := cache.get(key):
            return entry[0]
        _check_fed_tensors(feeds)
        executable = Executable(fetches, list(feeds), engine, self._bindings)
        # The entry goes when any of its tensors does: that frees its constants, and happens before
        # another object can take over the id.
        forget = functools.partial(cache.pop, key)
        cache.put(key, (executable, [weakref.ref(each, forget) for each in (*fetches, *feeds)]))
        return executable


def evaluate(fetches: Any, feeds: Feeds | None = None, *, session: Session | None = None) -> Any:
    """`Session.run` without the ceremony, by default on a shared session with the CPU engine."""
    return session_or_default(session).run(fetches, feeds)


def session_or_default(session: Session | None) -> Session:
    if session is None:
        return _default_session()
    if not isinstance(session, Session):
        raise ArgumentTypeError(f"session must be a tc.Session or None, not {session!r}")
    return session


@functools.cache
def _default_session() -> Session:
    return Session()


def _leaves(fetches: Any) -> list[Fetch]:
    leaves = flatten(fetches)
    for leaf in leaves:
        if not isinstance(leaf, Tensor | Node | np.ndarray):
            raise ArgumentTypeError(
                f"fetches must be tensors, or lists, tuples or dicts of them, not {leaf!r}"
            )
    return [leaf if isinstance(leaf, Node) else as_tensor(leaf, "a fetch") for leaf in leaves]


def _arranged(template: Any, count: int, results: Any) -> Any:
    return unflatten(template, [results] if count == 1 else results)


def _arranging(function: Callable[..., Any], template: Any, count: int) -> Callable[..., Any]:
    def compiled(*arrays: Any) -> Any:
        return _arranged(template, count, function(*arrays))

    return compiled


def _checked_feeds(feeds: Feeds | None) -> Feeds:
    if feeds is None:
        return {}
    if not isinstance(feeds, dict | Mapping):
        raise ArgumentTypeError(
            f"feeds must map tensors to arrays, as in {{x: array}}, not be a {type(feeds).__name__}"
        )
    return feeds


def _check_fed_tensors(feeds: Collection[Tensor]) -> None:
    seen = set()
    for tensor in feeds:
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(f"only tensors can be fed, not {reprlib.repr(tensor)}")
        if tensor in seen:
            raise ArgumentError(f"{tensor!r} is listed twice among the feeds")
        seen.add(tensor)
