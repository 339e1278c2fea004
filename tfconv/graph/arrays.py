"""Taking in the user's arrays, dtypes and integers, and the rule for converting between dtypes.

`what` names the argument in error messages, as in "conv2D: filter".
"""

from __future__ import annotations

import numbers
import operator
import reprlib
from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np

from tfconv.graph.dtypes import BFLOAT16, is_bfloat16, kind_of
from tfconv.graph.errors import ArgumentError, ArgumentTypeError, DTypeError, RangeError, ShapeError
from tfconv.graph.extras import import_extra
from tfconv.graph.memory import memory_limit, out_of_memory

# A value may move to a kind that ranks at least as high, if it is in range there.
_KIND_RANK = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def as_integer(value: Any, what: str) -> int:
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise ArgumentTypeError(f"{what} takes whole numbers, not {reprlib.repr(value)}")


def as_number(value: Any, what: str) -> float:
    if isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool):
        return float(value)
    raise ArgumentTypeError(f"{what} must be a number, not {reprlib.repr(value)}")


def as_fraction(value: Any, what: str) -> float:
    if not 0 <= (number := as_number(value, what)) < 1:
        raise ArgumentError(f"{what} must be at least 0 and less than 1, not {number}")
    return number


def as_amount(value: Any, what: str) -> float:
    if not 0 <= (number := as_number(value, what)) < np.inf:
        raise ArgumentError(f"{what} must be finite and at least 0, not {number}")
    return number


def as_flag(value: Any, what: str) -> bool:
    if not isinstance(value, int | np.integer | np.bool_):
        raise ArgumentTypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def as_count(value: Any, what: str) -> int:
    if (count := as_integer(value, what)) < 1:
        raise ArgumentError(f"{what} must be at least 1, not {count}")
    return count


def as_choice(value: object, choices: Collection[str], what: str) -> str:
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    raise ArgumentError(f"{what} {value!r} is not one of {', '.join(choices)}")


def as_axis(value: Any, rank: int, what: str) -> int:
    """An axis counted from the front. A negative one counts from the back."""
    axis = as_integer(value, what)
    if not -rank <= axis < rank:
        allowed = f"use {-rank} to {rank - 1}" if rank else "a scalar has no axes"
        raise ShapeError(f"{what} {axis} is out of range for rank {rank}; {allowed}")
    return axis % rank


def as_axes(value: Any, rank: int, what: str) -> tuple[int, ...]:
    """Distinct axes in the order given. None means all."""
    if value is None:
        return tuple(range(rank))
    axes = tuple(as_axis(axis, rank, what) for axis in (value if is_sequence(value) else [value]))
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{what} {list(value)} names an axis of rank {rank} twice")
    return axes


def is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple | range)


def as_dtype(value: Any, what: str) -> np.dtype:
    """A numeric dtype in native byte order."""
    if isinstance(value, str) and value == BFLOAT16:
        import_extra("ml_dtypes", BFLOAT16)  # which teaches NumPy the name
    try:
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or kind_of(dtype) not in _KIND_RANK:
        raise DTypeError(f"{what} must be a numeric dtype such as 'float32', not {value!r}")
    return native(dtype)


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def as_array(value: Any, what: str) -> np.ndarray:
    """A plain numeric ndarray in any memory layout, without a copy where possible."""
    array: np.ndarray = value
    if type(value) is not np.ndarray:
        array = _unmasked(value, what)
    if array.dtype.kind not in _KIND_RANK and not is_bfloat16(array.dtype):
        if type(value) is int:
            raise RangeError(f"{what} is a whole number of more than 64 bits; write it as a float")
        got = reprlib.repr(array.item()) if array.ndim == 0 else f"an array of {array.dtype}"
        raise DTypeError(f"{what} must be an array of numbers, not {got}")
    return array


def _unmasked(value: Any, what: str) -> np.ndarray:
    try:
        # A Dask array tells the kind of its chunks before they are computed.
        if not _is_masked(getattr(value, "_meta", None)):
            array = np.asanyarray(value)
            if not _is_masked(array) and not _holds_mask(value):
                return np.asarray(array)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{what} is not an array: {error}") from None
    except np.ma.MaskError:
        pass
    raise ArgumentTypeError(
        f"{what} is or holds a masked array, and it is ambiguous what masked cells should "
        "count as; pass array.filled(0) to leave them out of sums, or "
        "array.filled(np.nan) to mark every output that reads one"
    )


def _is_masked(value: object) -> bool:
    """Only a subclass can be, which spares others the import of `numpy.ma`."""
    is_subclass = isinstance(value, np.ndarray) and type(value) is not np.ndarray
    return is_subclass and isinstance(value, np.ma.MaskedArray)


def _holds_mask(value: object) -> bool:
    """NumPy drops the masks of a list's items."""
    if not isinstance(value, list | tuple | deque):
        return _is_masked(getattr(value, "_meta", value))
    is_flat = all(issubclass(kind, numbers.Number) for kind in set(map(type, value)))
    return not is_flat and any(map(_holds_mask, value))


def check_convertible(source: np.dtype, target: np.dtype, what: str) -> None:
    if _KIND_RANK[kind_of(source)] > _KIND_RANK[kind_of(target)]:
        raise DTypeError(
            f"{what} is {source}, and converting it to {target} would lose more than rounding; "
            "convert explicitly, with astype or tc.cast"
        )


def conform(array: np.ndarray, dtype: np.dtype, what: str, *, copy: bool = False) -> np.ndarray:
    """The array as a C-ordered, aligned one of `dtype`, if that loses nothing but rounding."""
    same_dtype = array.dtype == dtype
    if same_dtype and not copy and (flags := array.flags).c_contiguous and flags.aligned:
        return array
    # Broadcast and memory-mapped arrays can be far larger than memory.
    if (count := array.size * dtype.itemsize) > memory_limit():
        raise out_of_memory(f"{what} has shape {list(array.shape)}, and its copy", count)
    if same_dtype:
        return array.copy()
    check_convertible(array.dtype, dtype, what)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
    if not np.can_cast(array.dtype, dtype) and (lost := _out_of_range(array, converted)).size:
        raise RangeError(
            f"{what} holds {lost[0]}, which is outside the range of {dtype}; "
            "use a wider dtype, or convert explicitly, with astype or tc.cast"
        )
    return converted


def _out_of_range(original: np.ndarray, converted: np.ndarray) -> np.ndarray:
    if converted.dtype.kind in "iu":
        return np.extract(converted != original, original)
    suspects = original[np.isinf(converted)]
    return np.extract(np.isfinite(suspects), suspects)
