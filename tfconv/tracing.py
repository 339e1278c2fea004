"""`jit`: a function on tensors as a function on arrays."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any, overload

import numpy as np

from tfconv.engines.residence import as_feed
from tfconv.graph.arrays import native
from tfconv.graph.cache import BoundedCache
from tfconv.graph.errors import ArgumentTypeError, ShapeError
from tfconv.graph.tensor import ExtentsNeeded, Tensor, apply, tracing_any_size
from tfconv.ops.sources import Placeholder
from tfconv.session import Session, engine_of, session_or_default

_TRACES = 128

Function = Callable[..., Any]


@overload
def jit(function: Function, *, session: Session | None = None) -> Function: ...
@overload
def jit(*, session: Session | None = None) -> Callable[[Function], Function]: ...
def jit(function: Function | None = None, *, session: Session | None = None) -> Function:
    """Compiles a function that builds tensors into one that takes and returns arrays.

    The function is traced once for each combination of dtypes and ranks, or for each combination
    of shapes if it reads a `.shape` that depends on its arguments, or an op needs one. Python
    numbers, strings, enums, None and tuples of these reach it unchanged, and each new value is
    traced anew. Arrays that it captures become constants when it is traced. Given a tensor, it
    just builds its graph.
    """
    if function is None:
        return functools.partial(jit, session=session)
    if not callable(function):
        raise ArgumentTypeError(f"jit: function must be callable, not {function!r}")
    # None marks the signatures that must be traced for each shape.
    traces: BoundedCache[tuple[object, ...], Function | None] = BoundedCache(_TRACES)

    @functools.wraps(function)
    def jitted(*args: Any, **kwargs: Any) -> Any:
        arguments: dict[Any, Any] = dict(enumerate(args), **kwargs)
        arrays = []
        signature: tuple[object, ...] = ()
        for place, value in arguments.items():
            if type(value) is np.ndarray:
                array = value
            elif isinstance(value, Tensor):
                return function(*args, **kwargs)
            elif _is_setting(value):
                # Unlike the values, their reprs tell 1 from 1.0 and True, and 0.0 from -0.0.
                signature += (place, type(value), repr(value))
                continue
            else:
                what = f"jit: argument {place}"
                array = arguments[place] = as_feed(engine_of(session), value, what)
            arrays.append(array)
            signature += (place, array.dtype, array.ndim)

        compiled = traces.get(signature)
        if compiled is None and signature not in traces:
            compiled = traces.put(signature, _trace(function, arguments, session, any_size=True))
        if compiled is None:
            key = (signature, *(array.shape for array in arrays))
            compiled = traces.get(key) or traces.put(
                key, _trace(function, arguments, session, any_size=False)
            )
            assert compiled is not None
        return compiled(*arrays)

    return jitted


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    is_number = isinstance(value, int | float) or type(value) is complex
    return is_number or value is None or isinstance(value, str | enum.Enum)


def _trace(
    function: Function,
    arguments: Mapping[int | str, Any],
    session: Session | None,
    *,
    any_size: bool,
) -> Function | None:
    """The compiled graph, or None if it was to serve any size but depends on the extents."""
    placeholders = {
        place: _stand_in(value, f"argument_{place}", any_size)
        for place, value in arguments.items()
        if not _is_setting(value)
    }
    traced = {**arguments, **placeholders}
    token = tracing_any_size.set(any_size)
    try:
        fetches = function(
            *(value for place, value in traced.items() if isinstance(place, int)),
            **{place: value for place, value in traced.items() if isinstance(place, str)},
        )
    except ExtentsNeeded:
        return None
    except ShapeError:
        if any_size:  # The op may just need its extents, as reshape needs the length of its sizes.
            return None
        raise
    finally:
        tracing_any_size.reset(token)
    return session_or_default(session).compile(fetches, list(placeholders.values()))


def _stand_in(array: np.ndarray, name: str, any_size: bool) -> Tensor:
    shape = (None,) * array.ndim if any_size else array.shape
    return apply(Placeholder(native(array.dtype), shape, stands_for_array=True), name=name).output()
