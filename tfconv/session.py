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
from tfconv.engines.residence import copied
from tfconv.graph.arrays import as_count, as_integer
from tfconv.graph.cache import BoundedCache
from tfconv.graph.errors import ArgumentError, ArgumentTypeError, ClosedSessionError, ShapeError
from tfconv.graph.nesting import flatten, map_leaves, unflatten
from tfconv.graph.snapshot import Snapshot
from tfconv.graph.tensor import Node, Tensor
from tfconv.lowering.lower import Fetch
from tfconv.ops.array import as_tensor
from tfconv.ops.sources import Constant
from tfconv.ops.state import Variable, as_variable, variables_of
from tfconv.runtime.executable import BindingCache, Executable
from tfconv.runtime.explain import MemoryUse, describe, memory_use
from tfconv.runtime.interpreter import Interpreter, Runtime
from tfconv.runtime.profiling import Profile, profile
from tfconv.runtime.variables import State
from tfconv.runtime.weights import WeightCache

_BINDINGS = 1024
_EXECUTABLES = 128

Feeds = Mapping[Tensor, ArrayLike]


class Session:
    """Evaluates tensors on one engine and holds variables' values. Many threads may share one.

    Args:
        engine: "cpu" for generated vector code, "cuda" for an NVIDIA GPU, or "numpy" for the
            plain reference.
        threads: how many the CPU engine may use. By default, all that the process is allowed.
        algorithm: "auto" lets the engine choose; "direct" always computes the plain sum.
    """

    def __init__(
        self, engine: str = "cpu", threads: int | None = None, algorithm: str = "auto"
    ) -> None:
        created = create_engine(engine, threads, algorithm)
        self._runtime: Runtime | None = Runtime(created, State(), WeightCache(created))
        self._settings = f"engine={engine!r}, threads={threads}, algorithm={algorithm!r}"
        self._bindings: BindingCache = BoundedCache(_BINDINGS)
        # By the ids of the fetches and feeds, with the weak references that remove the entry.
        self._executables: BoundedCache[tuple[int, ...], tuple[Executable, object]]
        self._executables = BoundedCache(_EXECUTABLES)

    def run(self, fetches: Any, feeds: Feeds | None = None) -> Any:
        """The values of `fetches`: a tensor, or a list, tuple or dict of them, nested.

        `feeds` gives values for placeholders, or for any other tensors. The results are arranged
        like `fetches` and belong to the caller. Variables are read as they were before the run,
        and are updated at its end: all of them, or none if it fails.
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
        """The steps that `run` would take: their fusions, shapes, algorithms, FLOPs and bytes."""
        interpreter, _ = self._interpreter(fetches, feeds)
        return f"{self!r}\n{describe(interpreter.binding, memory_use(interpreter))}"

    def memory(self, fetches: Any, feeds: Feeds | None = None) -> MemoryUse:
        """The bytes of activations and of prepared weights that `run` would use."""
        interpreter, _ = self._interpreter(fetches, feeds)
        return memory_use(interpreter)

    def profile(self, fetches: Any, feeds: Feeds | None = None, repeats: int = 5) -> Profile:
        """The median time of each step over some runs, which update no variable."""
        repeats = as_count(repeats, "profile: repeats")
        return profile(*self._interpreter(fetches, feeds), repeats)

    def read(self, variables: Sequence[Tensor]) -> list[np.ndarray]:
        """The variables' values at one moment. They are read-only, and so need no copies."""
        if not isinstance(variables, list | tuple):
            raise ArgumentTypeError(
                f"read: variables must be a list, as in [v], not {reprlib.repr(variables)}"
            )
        return [value.array.view() for value in self._values(variables)]

    def write(self, values: Feeds) -> None:
        """Gives variables copies of these arrays: all of them, or none if one does not fit."""
        updates = []
        for tensor, value in _checked_feeds(values).items():
            variable = as_variable(tensor, "write: each key")
            what = f"write: the value for {tensor.name!r}"
            copy = copied(self._open().engine, value, tensor.dtype, what)
            if copy.shape != tensor.spec.shape:
                raise ShapeError(
                    f"{what} has shape {list(copy.shape)}, but the variable's is "
                    f"{list(tensor.spec.shape)}"
                )
            updates.append((variable, copy))
        state = self._open().state
        self._initialise([variable for variable, _ in updates])
        with state.update_lock:
            state.commit(updates)

    @property
    def step(self) -> int:
        """How many runs have drawn random numbers. Setting it repeats the draws from there."""
        return self._open().state.step

    @step.setter
    def step(self, value: int) -> None:
        if not 0 <= (value := as_integer(value, "Session: step")) < 2**62:
            raise ArgumentError(f"Session: step must be from 0 to 2**62, not {value}")
        self._open().state.step = value

    def close(self) -> None:
        """Lets go of the engine, the variables and the caches. Closing twice is harmless."""
        self._runtime = None
        self._executables.clear()
        self._bindings.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Session({self._settings})"

    def _open(self) -> Runtime:
        if (runtime := self._runtime) is None:
            raise ClosedSessionError("this session is closed; create a new tc.Session()")
        return runtime

    def _values(self, variables: Sequence[Tensor]) -> list[Snapshot]:
        ops = [as_variable(each, "read: each variable") for each in variables]
        self._initialise(ops)
        return self._open().state.read(ops)

    def _interpreter(
        self, fetches: Any, feeds: Feeds | None
    ) -> tuple[Interpreter, tuple[np.ndarray, ...]]:
        feeds = _checked_feeds(feeds)
        executable = self._executable(_leaves(fetches), feeds)
        arrays = executable.conform(list(feeds.values()))
        return executable.interpreter(arrays), arrays

    def _initialise(self, variables: Sequence[Variable]) -> None:
        """Gives each variable that is new here its initial value, after those that it reads."""
        state, pending = self._open().state, list(reversed(variables))
        while pending:
            if (variable := pending.pop()) in state:
                continue
            initial = variable.initial
            sources = (as_variable(each, "a source") for each in variables_of([initial]))
            if missing := [source for source in sources if source not in state]:
                pending += [variable, *missing]
            elif type(initial.op) is Constant:
                state.initialise(variable, initial.op.snapshot)
            else:
                try:
                    state.initialise(variable, Snapshot(self.run(initial)))
                except ArgumentError as error:
                    raise ArgumentError(
                        f"a variable's initial value {initial.name!r} is computed without feeds, "
                        f"and that failed: {error}"
                    ) from None

    def _executable(self, fetches: Sequence[Fetch], feeds: Collection[Tensor]) -> Executable:
        runtime, cache = self._open(), self._executables
        key = (len(fetches), *map(id, fetches), *map(id, feeds))
        if entry := cache.get(key):
            return entry[0]
        _check_fed_tensors(feeds)
        executable = Executable(fetches, list(feeds), runtime, self._bindings)
        self._initialise(executable.lowered.variables)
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


def engine_of(session: Session | None) -> Engine:
    return session_or_default(session)._open().engine


def snapshots_of(session: Session, variables: Sequence[Tensor]) -> list[Snapshot]:
    """Their values at one moment, wherever those lie."""
    return session._values(variables)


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
