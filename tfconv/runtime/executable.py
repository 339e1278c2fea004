"""A lowered graph with its constants: checks feeds and finds the runner for their shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfconv.graph.arrays import as_array, conform
from tfconv.graph.cache import BoundedCache
from tfconv.graph.errors import ArgumentTypeError, ShapeError
from tfconv.graph.spec import Spec, compatible
from tfconv.graph.tensor import Tensor
from tfconv.lowering.lower import Fetch, lower
from tfconv.lowering.program import Program
from tfconv.runtime.binding import Binding, bind
from tfconv.runtime.interpreter import Interpreter, Runner, Runtime

_RUNNERS = 256
_STEP = Spec(np.dtype(np.int64), ())

_Signature = tuple[object, ...]

# Shared by a session's executables, so that a graph that is built anew is not bound anew.
BindingCache = BoundedCache[tuple[Program, tuple[Spec, ...]], Binding]


class Executable:
    """It refers to no fetch or feed, so caching it does not keep a graph alive."""

    def __init__(
        self,
        fetches: Sequence[Fetch],
        feeds: Sequence[Tensor],
        runtime: Runtime,
        bindings: BindingCache,
    ) -> None:
        self.lowered = lower(fetches, feeds)
        self._feeds = [(tensor.spec, f"the feed for {tensor.name!r}") for tensor in feeds]
        size_arguments = self.lowered.program.size_arguments
        self._size_feeds = [slot for slot in size_arguments if slot < len(feeds)]
        self._runtime, self._is_host = runtime, runtime.engine.is_host
        self._bindings = bindings
        self._runners: BoundedCache[_Signature, Runner] = BoundedCache(_RUNNERS)

    def run(self, values: Sequence[Any]) -> Any:
        """Runs on any array-likes, and returns what a `Runner` does."""
        arrays = self.conform(values)
        key = _signature(arrays) if self._is_host else tuple(array.shape for array in arrays)
        for slot in self._size_feeds:
            key += (Spec.of(arrays[slot]).values,)
        runner = self._runners.get(key)
        if runner is None:
            runner = self._runners.put(key, self.interpreter(arrays).runner())
        return runner(arrays)

    def function(self) -> Callable[..., Any]:
        """`run`, with a short cut for arrays that are just like some that it has already checked.

        Anything else misses the cache, as does every call whose feeds include sizes.
        """
        find_runner, run = self._runners.get, self.run
        if not self._is_host:
            return lambda *arrays: run(arrays)

        def compiled(*arrays: Any) -> Any:
            key: _Signature
            try:
                # `_signature`, unrolled: its loop would double the cost of the whole short cut.
                if len(arrays) == 1:
                    (a,) = arrays
                    key = (type(a), a.shape, a.dtype, a.flags.num)
                elif len(arrays) == 2:
                    a, b = arrays
                    key = (
                        type(a), a.shape, a.dtype, a.flags.num,
                        type(b), b.shape, b.dtype, b.flags.num,
                    )  # fmt: skip
                else:
                    key = _signature(arrays)
                runner = find_runner(key, run)
            except (AttributeError, TypeError):
                runner = run
            return runner(arrays)

        return compiled

    def conform(self, values: Sequence[Any]) -> tuple[np.ndarray, ...]:
        if len(values) != len(self._feeds):
            expected = ", ".join(what for _, what in self._feeds) or "it has no feeds"
            raise ArgumentTypeError(
                f"the compiled function takes {len(self._feeds)} arrays ({expected}), "
                f"but was given {len(values)}"
            )
        return tuple(map(self._conformed, range(len(values)), values))

    def _conformed(self, slot: int, value: Any) -> Any:
        spec, what = self._feeds[slot]
        engine = self._runtime.engine
        if self._is_host or (buffer := engine.adopt(value, spec.dtype, what)) is None:
            return conform(as_array(value, what), spec.dtype, what)
        return engine.export_array(buffer) if slot in self._size_feeds else buffer

    def interpreter(self, arrays: Sequence[np.ndarray]) -> Interpreter:
        if self._is_host:
            return Interpreter(self._binding(arrays), self.lowered, self._runtime)
        from tfconv.runtime.replay import Replayer  # here, to keep it out of `import tfconv`

        return Replayer(self._binding(arrays), self.lowered, self._runtime)

    def _binding(self, arrays: Sequence[np.ndarray]) -> Binding:
        for array, (spec, what) in zip(arrays, self._feeds, strict=True):
            if not compatible(array.shape, spec.shape):
                raise ShapeError(
                    f"{what} has shape {list(array.shape)}, but the tensor's is "
                    f"{list(spec.shape)}; None in a placeholder's shape accepts any extent"
                )
        program, constants, variables = self.lowered
        arguments = (
            *(
                Spec.of(array) if slot in program.size_arguments else Spec(array.dtype, array.shape)
                for slot, array in enumerate([*arrays, *(each.array for each in constants)])
            ),
            *(variable.infer([])[0] for variable in variables),
            *(_STEP for _ in program.step),
        )
        key = (program, arguments)
        return self._bindings.get(key) or self._bindings.put(
            key, bind(program, arguments, self._runtime.engine)
        )


def _signature(arrays: Sequence[np.ndarray]) -> _Signature:
    """Arrays with equal signatures pass the same checks. The flags cover order and alignment."""
    key: _Signature = ()
    for array in arrays:
        key += (type(array), array.shape, array.dtype, array.flags.num)
    return key
