"""A small language that writes a Triton kernel as text, with every size a literal.

Python's `for` unrolls, and a `with` runs in the kernel. Arithmetic on a `Value` adds a line.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfconv.engines.views import View, coalesced
from tfconv.graph.errors import DTypeError
from tfconv.graph.spec import Spec

BOOL, INT8, INT32, INT64, UINT64 = map(np.dtype, ("bool", "int8", "int32", "int64", "uint64"))
HALF, SINGLE, DOUBLE = map(np.dtype, ("float16", "float32", "float64"))

# Offsets are 64-bit from here on. The margin is for the lanes past an array's end.
WIDE_FROM = 2**30
POINTER_ALIGNMENT = 16  # bytes, which lets kernels load whole vectors


class Named(enum.StrEnum):
    """The types that depend on how far a kernel's indices reach."""

    INDEX = "INDEX"
    UNSIGNED = "UNSIGNED"


class Code(NamedTuple):
    """All that compiling a kernel takes. It holds no user data, nor any name of theirs."""

    name: str
    text: str
    signature: tuple[str, ...]  # Triton's name for each parameter's type
    warps: int
    stages: int


class Array(NamedTuple):
    """One of a step's operands, results or scratch arrays."""

    number: int
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)


def _operator(symbol: str, identity: object = None) -> Callable[[Value, Operand], Value]:
    def method(value: Value, other: Operand) -> Value:
        if type(other) is type(identity) and other == identity:
            return value
        return value.source.let(f"{value} {symbol} {_text(other)}")

    return method


class Value:
    """A scalar or a tile in the kernel. `//` and `%` round toward zero."""

    __add__ = __radd__ = _operator("+", 0)
    __mul__ = __rmul__ = _operator("*", 1)
    __and__ = __rand__ = _operator("&", True)
    __sub__, __floordiv__, __mod__ = _operator("-", 0), _operator("//", 1), _operator("%")
    __truediv__, __or__, __xor__, __rshift__ = map(_operator, ("/", "|", "^", ">>"))
    __lt__, __le__, __gt__, __ge__, equals, differs = map(
        _operator, ("<", "<=", ">", ">=", "==", "!=")
    )

    def __init__(self, source: Source, name: str) -> None:
        self.source, self.name = source, name

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is being written")

    def __rsub__(self, other: float) -> Value:
        return self.source.let(f"{_text(other)} - {self}")

    def __invert__(self) -> Value:
        return self.source.let(f"~{self}")

    @property
    def as_rows(self) -> Value:
        return self.source.let(f"{self}[:, None]")

    @property
    def as_columns(self) -> Value:
        return self.source.let(f"{self}[None, :]")

    def to(self, dtype: np.dtype | Named, *, bitcast: bool = False) -> Value:
        if not isinstance(dtype, Named) and dtype == BOOL:
            return self.differs(0)
        return self.source.let(f"{self}.to({_text(dtype)}, bitcast={bitcast})")

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        return self.source.call("tl.where", self, chosen, otherwise)

    def is_within(self, extent: Index) -> Value:
        return (self >= 0) & (self < extent)

    def set(self, value: Value) -> None:
        """For a `Source.variable`."""
        self.source.line(f"{self} = {value}")


Operand = Value | float
Index = Value | int
Mask = Value | bool


class Source:
    """The kernel that is being written."""

    def __init__(self) -> None:
        self.arrays: dict[Array, str] = {}
        self.takes_turn = False
        self._lines: list[str] = []
        self._depth, self._reach = 1, 0
        self._names = (f"v{n}" for n in itertools.count())

    def finished(self, name: str, warps: int, stages: int) -> Code:
        parameters = [*self.arrays.values(), *["turn"] * self.takes_turn]
        signature = [f"*{_short_name(array.dtype)}" for array in self.arrays]
        bits = 64 if self._reach >= WIDE_FROM else 32
        head = (
            f"def {name}({', '.join(parameters)}):\n"
            f"    INDEX: tl.constexpr = tl.int{bits}\n"
            f"    UNSIGNED: tl.constexpr = tl.uint{bits}\n"
        )
        text = head + "".join(self._lines)
        return Code(name, text, (*signature, *["i64"] * self.takes_turn), warps, stages)

    def line(self, text: str) -> None:
        self._lines.append(f"{'    ' * self._depth}{text}\n")

    def let(self, expression: str) -> Value:
        self.line(f"{(name := next(self._names))} = {expression}")
        return Value(self, name)

    def call(self, function: str, *arguments: Any, **keywords: Any) -> Value:
        listed = [*map(_text, arguments), *(f"{k}={_text(v)}" for k, v in keywords.items())]
        return self.let(f"{function}({', '.join(listed)})")

    def reaches(self, index: int) -> None:
        """Declares how large an index may get, beside the offsets into arrays."""
        self._reach = max(self._reach, index)

    def program(self, *counts: int) -> list[Value]:
        """This program's place in a grid."""
        return unravel(self.let("tl.program_id(0).to(INDEX)"), counts)

    def turn(self) -> Value:
        """The number that tells this launch from the kernel's others."""
        self.takes_turn = True
        return self.let("turn.to(INDEX)")

    def lanes(self, block: Index, width: int) -> Value:
        """The indices in one of consecutive blocks."""
        return self.let(f"tl.arange(0, {width}).to(INDEX)") + block * width

    def full(self, shape: Sequence[int], value: float, dtype: np.dtype | Named) -> Value:
        return self.call("tl.full", list(shape), value, dtype)

    def variable(self, initial: Value) -> Value:
        """What loops may `set`, to values of its own shape and dtype."""
        return self.let(str(initial))

    @contextlib.contextmanager
    def loop(self, count: int) -> Iterator[Value]:
        self.reaches(count)
        self.line(f"for {(name := next(self._names))} in range({count}):")
        self._depth += 1
        yield self.let(f"tl.full([], 0, INDEX) + {name}")
        self._depth -= 1

    @contextlib.contextmanager
    def branch(self, condition: Value) -> Iterator[None]:
        self.line(f"if {condition}:")
        self._depth += 1
        yield
        self._depth -= 1

    def load(self, array: Array, offset: Index, mask: Mask = True, other: float = 0) -> Value:
        pointer, condition = self._pointer(array, offset, mask)
        masking = (condition, other) if condition is not None else ()
        value = self.call("tl.load", pointer, *masking)
        return value.to(BOOL) if array.dtype == BOOL else value

    def store(self, array: Array, offset: Index, value: Value, mask: Mask = True) -> None:
        """It converts the value to the array's dtype."""
        value = value.to(array.dtype)
        pointer, condition = self._pointer(array, offset, mask)
        stored = value.to(INT8) if array.dtype == BOOL else value
        self.line(f"tl.store({pointer}, {stored}, {condition})")

    def _pointer(self, array: Array, offset: Index, mask: Mask) -> tuple[Value, Value | None]:
        self.reaches(array.cells)
        name = self.arrays.setdefault(array, f"array{len(self.arrays)}")
        pointer = Value(self, name) + offset
        if not isinstance(mask, Value):
            return pointer, None
        both = self.call("tl.broadcast", pointer, mask)
        return self.let(f"{both}[0]"), self.let(f"{both}[1]")


def unravel(index: Value, extents: Sequence[int]) -> list[Value]:
    """Its coordinates in row-major order. Past the end, the first one goes on growing."""
    coordinates, rest = [], index.to(Named.UNSIGNED)  # which divides in fewer instructions
    for extent in reversed(extents[1:]):
        coordinates.append(rest % max(extent, 1))
        rest //= max(extent, 1)
    return [each.to(Named.INDEX) for each in (rest, *reversed(coordinates))][: len(extents)]


def strided(index: Value, extents: Sequence[int], steps: Sequence[int]) -> Index:
    """The offset of a view's cell. It divides only where the view has gaps."""
    extents, (view,) = coalesced(extents, [View(0, 0, list(steps))])
    if extents[:-1] == [1]:
        return index * view.steps[-1]
    return dot(unravel(index, extents), view.steps)


def below(index: Value, count: int, width: int) -> Mask:
    """For the indices of just enough blocks of this width to cover the count."""
    return index < count if count % width else True


def dot(coordinates: Iterable[Index], steps: Iterable[int]) -> Index:
    return sum(at * step for at, step in zip(coordinates, steps, strict=True) if step)


def blocks(count: int, width: int) -> int:
    return -(-count // width)


def fitted(count: int, least: int, most: int) -> int:
    """The power of two that holds `count`, within bounds."""
    return min(max(1 << max(count - 1, 0).bit_length(), least), most)


def check_dtype(dtype: np.dtype, what: str) -> None:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise lacking(str(dtype), what)


def lacking(feature: str, what: str) -> DTypeError:
    return DTypeError(f"{what}: the cuda engine lacks {feature}; use Session(engine='cpu')")


def _short_name(dtype: np.dtype) -> str:
    return {"b": "i", "f": "fp"}.get(dtype.kind, dtype.kind) + str(8 * dtype.itemsize)


def _text(value: object) -> str:
    if isinstance(value, np.dtype):
        return "tl.int1" if value == BOOL else f"tl.{value.name}"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return str(value) if isinstance(value, Value | Named) else repr(value)
