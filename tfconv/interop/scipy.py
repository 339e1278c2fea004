"""`scipy.signal`'s `convolve` and `correlate`, and convolutions as SciPy's linear operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

import tfconv as tc
from tfconv.graph.arrays import as_array, as_choice, as_count, native
from tfconv.graph.extras import import_extra
from tfconv.graph.spec import known
from tfconv.graph.tensor import Tensor
from tfconv.ops.array import as_type
from tfconv.ops.builders import MAX_RANK
from tfconv.ops.options import BOUNDARIES
from tfconv.session import session_or_default

Shape = tuple[int, ...]
Data = TypeVar("Data", Tensor, np.ndarray)

# From the taps on an axis to its pads, for the filter as it is slid over the data.
_PADS: dict[str, Callable[[int], tuple[int, int]]] = {
    "full": lambda taps: (taps - 1, taps - 1),
    "same": lambda taps: (taps // 2, (taps - 1) // 2),
    "valid": lambda taps: (0, 0),
}
_METHODS = ("auto", "direct", "fft")
# For the dtypes that convolutions lack, those that give the same sums after a cast back.
_STAND_INS = {"bool": "uint8", "uint32": "int32", "uint64": "int64"}


def convolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", *,
    boundary: str = "constant",
) -> np.ndarray:  # fmt: skip
    """As `scipy.signal.convolve`, on two arrays of one rank.

    Args:
        mode: "full", "same" (the shape of `in1`) or "valid".
        method: "direct" computes the plain sum. With "auto" or "fft", tfconv chooses.
        boundary: what lies beyond `in1`, as for `tc.conv`.
    """
    x = as_array(in1, "convolve: in1")
    w = as_array(in2, "convolve: in2")
    return _slide("convolve", x, _flipped(w), mode, method, boundary)


def correlate(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", *,
    boundary: str = "constant",
) -> np.ndarray:  # fmt: skip
    """As `scipy.signal.correlate`: `convolve` with `in2` reversed and conjugated."""
    x = as_array(in1, "correlate: in1")
    w = as_array(in2, "correlate: in2")
    return _slide("correlate", x, w.conj() if w.dtype.kind == "c" else w, mode, method, boundary)


def convolution_operator(
    *, input: ArrayLike | None = None, filter: ArrayLike | None = None,
    input_shape: Sequence[int] | None = None, filter_shape: Sequence[int] | None = None,
    mode: str | None = None, session: tc.Session | None = None, **options: Any,
) -> Any:  # fmt: skip
    """A `scipy.sparse.linalg.LinearOperator` on flattened arrays, with the exact adjoint.

    Give `filter` and `input_shape` for one that is linear in the input, or `input` and
    `filter_shape`. It has the shapes of its vectors as `operand_shape` and `result_shape`.

    Args:
        mode: makes it `convolve` of plain N-d arrays. Without it, it is `tc.conv`.
        options: `boundary`, and without a `mode` the other keywords of `tc.conv`.
    """
    kind, linalg = "convolution_operator", import_extra("scipy.sparse.linalg", "scipy")
    given = [each is not None for each in (filter, input_shape, input, filter_shape)]
    if given not in ([True, True, False, False], [False, False, True, True]):
        raise tc.ArgumentError(f"{kind}: give filter and input_shape, or input and filter_shape")
    array = as_array(filter if given[0] else input, f"{kind}: the array")
    dtype = np.dtype(np.float64) if array.dtype.kind in "biu" else native(array.dtype)
    sizes: Any = input_shape if given[0] else filter_shape
    unknown = tc.placeholder(dtype, [as_count(n, f"{kind}: an extent") for n in np.ravel(sizes)])
    x, w = (unknown, tc.constant(array, dtype))[:: 1 if given[0] else -1]
    if mode is None:
        y = tc.conv(x, w, **options)
    else:
        boundary = options.pop("boundary", "constant")
        if options:
            raise tc.ArgumentError(f"{kind}: with a mode it takes only boundary, not {[*options]}")
        if _swaps(kind, known(x.spec.shape), known(w.spec.shape), mode, "auto", boundary):
            x, w = w, x
        y = _plain(functools.partial(_padded, mode=mode, boundary=boundary), x, _flipped(w))
    slope = tc.placeholder(dtype, y.shape)
    runner = session_or_default(session)

    def on_vectors(result: Tensor, operand: Tensor) -> Callable[[np.ndarray], np.ndarray]:
        compiled, shape = runner.compile(result, [operand]), operand.shape

        def product(vector: np.ndarray) -> Any:
            if np.iscomplexobj(vector) and dtype.kind != "c":
                return product(vector.real) + 1j * product(vector.imag)
            return compiled(np.asarray(vector).reshape(shape)).ravel()

        return product

    (adjoint,) = tc.gradients(y, [unknown], slope)
    operator = linalg.LinearOperator(
        [math.prod(n or 0 for n in each.shape) for each in (y, unknown)],
        matvec=on_vectors(y, unknown),
        rmatvec=on_vectors(adjoint, slope),
        dtype=dtype,
    )
    operator.operand_shape, operator.result_shape = unknown.shape, y.shape
    return operator


def _flipped(array: Any) -> Any:
    return array[(slice(None, None, -1),) * array.ndim]


def _slide(
    kind: str, x: np.ndarray, w: np.ndarray, mode: str, method: str, boundary: str
) -> np.ndarray:
    """The correlation, without conjugating."""
    dtype = np.promote_types(x.dtype, w.dtype)
    swaps = _swaps(kind, x.shape, w.shape, mode, method, boundary)
    # As a weight, a NaN would also meet the padding.
    if swaps and (mode == "valid" or np.isfinite(x).all()):
        x, w = _flipped(w), _flipped(x)
    if not x.ndim:
        return np.asarray(x * w)
    compiled, fed = _compiled(w.shape, dtype, mode, method.lower() == "direct", boundary)
    return _plain(compiled, np.ascontiguousarray(x, fed), np.ascontiguousarray(w, fed))


def _swaps(kind: str, x: Shape, w: Shape, mode: str, method: str, boundary: str) -> bool:
    """Checks a call, and tells whether the second array should be the one that is slid over."""
    try:
        return _checked(kind, x, w, mode, method, boundary)
    except TypeError:  # the cache could not hash one
        raise tc.ArgumentTypeError(f"{kind}: mode, method and boundary must be strings") from None


@functools.lru_cache(maxsize=256)
def _checked(kind: str, x: Shape, w: Shape, mode: str, method: str, boundary: str) -> bool:
    as_choice(method, _METHODS, f"{kind}: method")
    for what, value, choices in (("mode", mode, _PADS), ("boundary", boundary, BOUNDARIES)):
        if value not in choices:
            raise tc.ArgumentError(f"{kind}: {what} {value!r} is not one of {', '.join(choices)}")
    if len(x) != len(w):
        raise tc.ShapeError(
            f"{kind}: shapes {list(x)} and {list(w)} differ in rank; give the filter an axis of 1 "
            "for each that it should not mix, as in kernel[..., None] for colours"
        )
    if len(x) > MAX_RANK:
        raise tc.ShapeError(f"{kind} takes at most {MAX_RANK} axes, not {len(x)}")
    if 0 in (*x, *w):
        raise tc.ShapeError(f"{kind} takes no empty array; the shapes are {list(x)} and {list(w)}")
    if mode != "valid":
        return mode == "full" and boundary == "constant" and math.prod(w) > math.prod(x)
    if boundary != "constant":
        raise tc.ArgumentError(f"{kind}: boundary {boundary!r} has nothing to fill in mode 'valid'")
    is_shorter, is_longer = np.less(x, w).any(), np.greater(x, w).any()
    if is_shorter and is_longer:
        raise tc.ShapeError(
            f"{kind}: in mode 'valid', one of {list(x)} and {list(w)} must be at least as large as "
            "the other on every axis"
        )
    return bool(is_shorter)


def _plain(conv: Callable[[Data, Data], Data], x: Data, w: Data) -> Data:
    """A convolution of arrays that lack the batch and the channels."""
    return conv(x[None, ..., None], w[..., None, None])[0, ..., 0]


def _padded(x: Tensor, w: Tensor, mode: str, boundary: str) -> Tensor:
    pads = [_PADS[mode](taps or 1) for taps in w.shape[:-2]]
    return tc.conv(x, w, padding=pads, boundary=boundary)


@functools.lru_cache(maxsize=256)
def _compiled(
    taps: Shape, dtype: np.dtype, mode: str, is_direct: bool, boundary: str
) -> tuple[Callable[..., np.ndarray], np.dtype]:
    """With the dtype of its operands."""
    fed = np.dtype(_STAND_INS.get(dtype.name, dtype))
    x = tc.placeholder(fed, [1, *[None] * len(taps), 1])
    w = tc.placeholder(fed, [*taps, 1, 1])
    y = as_type(_padded(x, w, mode, boundary), dtype)
    return _session(is_direct).compile(y, [x, w]), fed


@functools.cache
def _session(is_direct: bool) -> tc.Session:
    return tc.Session("cpu", algorithm="direct" if is_direct else "auto")
