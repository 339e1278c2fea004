"""The values of the kernel language. Using an operator on one emits its instruction."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
from llvmlite import ir

from tfconv.engines.cpu.machine import Machine

INDEX = np.dtype(np.int64)
_HALF, _SINGLE, _INT32 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.int32)
I64, I32, ADDRESS = ir.IntType(64), ir.IntType(32), ir.PointerType()


def element_type(dtype: np.dtype) -> ir.Type:
    if dtype.kind == "f":
        return {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    return ir.IntType(8 * dtype.itemsize)


def bits_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


class Emitter:
    """Where instructions go."""

    def __init__(self, builder: ir.IRBuilder, machine: Machine) -> None:
        self.builder = builder
        self.machine = machine

    def invoke(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call an intrinsic or an imported function."""
        module = self.builder.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [a.type for a in arguments]), name)
        return self.builder.call(module.globals[name], arguments)

    def int(self, value: Index) -> Int:
        return value if isinstance(value, Int) else Int(self, I64(int(value)))

    def vector(self, values: Sequence[float], dtype: np.dtype) -> Vec:
        element = element_type(dtype)
        number = float if dtype.kind == "f" else int
        cells = [element(number(value)) for value in values]
        return Vec(self, ir.VectorType(element, len(cells))(cells), dtype)

    def zeros(self, lanes: Lanes, dtype: np.dtype) -> Vec:
        return Vec(self, ir.VectorType(element_type(dtype), lanes)(None), dtype)


class Value:
    def __init__(self, emitter: Emitter, raw: ir.Value) -> None:
        self.emitter = emitter
        self.raw = raw

    def like(self, raw: ir.Value) -> Self:
        twin = copy.copy(self)
        twin.raw = raw
        return twin

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the kernel runs: use Function.when")


V = TypeVar("V", bound=Value)


class Bool(Value):
    """One truth value, or one per lane."""

    def __and__(self, other: Bool) -> Bool:
        return Bool(self.emitter, self.emitter.builder.and_(self.raw, other.raw))

    def __or__(self, other: Bool) -> Bool:
        return Bool(self.emitter, self.emitter.builder.or_(self.raw, other.raw))

    def __invert__(self) -> Bool:
        return Bool(self.emitter, self.emitter.builder.not_(self.raw))

    def select(self, if_true: V, if_false: V) -> V:
        return if_true.like(self.emitter.builder.select(self.raw, if_true.raw, if_false.raw))

    def any(self) -> Bool:
        builder = self.emitter.builder
        mask = builder.bitcast(self.raw, ir.IntType(self.raw.type.count))
        return Bool(self.emitter, builder.icmp_unsigned("!=", mask, mask.type(0)))

    def to_int(self) -> Int:
        return Int(self.emitter, self.emitter.builder.zext(self.raw, I64))


class Int(Value):
    """A signed 64-bit integer."""

    def _apply(self, instruction: str, other: Index) -> Int:
        emit = getattr(self.emitter.builder, instruction)
        return Int(self.emitter, emit(self.raw, self.emitter.int(other).raw))

    def _compare(self, relation: str, other: Index) -> Bool:
        emitter = self.emitter
        return Bool(
            emitter, emitter.builder.icmp_signed(relation, self.raw, emitter.int(other).raw)
        )

    def __add__(self, other: Index) -> Int:
        return self if _is(other, 0) else self._apply("add", other)

    def __sub__(self, other: Index) -> Int:
        return self if _is(other, 0) else self._apply("sub", other)

    def __rsub__(self, other: int) -> Int:
        return self.emitter.int(other) - self

    def __mul__(self, other: Index) -> Int:
        return self if _is(other, 1) else self._apply("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: Index) -> Int:
        """The quotient of two non-negative numbers."""
        return self if _is(other, 1) else self._apply("udiv", other)

    def __mod__(self, other: Index) -> Int:
        return self._apply("urem", other)

    def __divmod__(self, other: Index) -> tuple[Int, Int]:
        return self // other, self % other

    def __and__(self, other: Index) -> Int:
        return self._apply("and_", other)

    def __or__(self, other: Index) -> Int:
        return self._apply("or_", other)

    def __rshift__(self, bits: int) -> Int:
        return self._apply("ashr", bits)

    def ceil_div(self, other: Index) -> Int:
        return (self + (other - 1)) // other

    def __lt__(self, other: Index) -> Bool:
        return self._compare("<", other)

    def __le__(self, other: Index) -> Bool:
        return self._compare("<=", other)

    def __gt__(self, other: Index) -> Bool:
        return self._compare(">", other)

    def __ge__(self, other: Index) -> Bool:
        return self._compare(">=", other)

    def equals(self, other: Index) -> Bool:
        return self._compare("==", other)

    def within(self, extent: Int) -> Bool:
        """Whether 0 <= self < extent."""
        return Bool(self.emitter, self.emitter.builder.icmp_unsigned("<", self.raw, extent.raw))

    def min(self, other: Index) -> Int:
        return (self < other).select(self, self.emitter.int(other))

    def max(self, other: Index) -> Int:
        return (self > other).select(self, self.emitter.int(other))

    def pointer(self, dtype: np.dtype = INDEX) -> Pointer:
        return Pointer(self.emitter, self.emitter.builder.inttoptr(self.raw, ADDRESS), dtype)

    def splat(self, lanes: int, dtype: np.dtype) -> Vec:
        single = self.emitter.builder.bitcast(self.raw, ir.VectorType(I64, 1))
        return Vec(self.emitter, single, INDEX).astype(dtype).shuffle([0] * lanes)


Index: TypeAlias = Int | int
Lanes: TypeAlias = int
# A record is a named tuple of ints when planning, and of Ints once a kernel has read it.
N = TypeVar("N", int, Int)


def _is(value: Index, constant: int) -> bool:
    return isinstance(value, int) and value == constant


class Vec(Value):
    """A vector of floats or signed integers, of any length: LLVM splits or widens it to fit."""

    def __init__(self, emitter: Emitter, raw: ir.Value, dtype: np.dtype) -> None:
        super().__init__(emitter, raw)
        self.dtype = dtype

    @property
    def lanes(self) -> int:
        return int(self.raw.type.count)

    def _operand(self, other: Vec | float) -> ir.Value:
        if isinstance(other, Vec):
            return other.raw
        return self.emitter.vector([other] * self.lanes, self.dtype).raw

    def _apply(self, instruction: str, other: Vec | float) -> Vec:
        emit = getattr(self.emitter.builder, "f" * (self.dtype.kind == "f") + instruction)
        return Vec(self.emitter, emit(self.raw, self._operand(other)), self.dtype)

    def _intrinsic(self, name: str, *others: Vec | float) -> Vec:
        name = f"llvm.{name}.v{self.lanes}{self.dtype.kind}{8 * self.dtype.itemsize}"
        raw = self.emitter.invoke(name, self.raw.type, self.raw, *map(self._operand, others))
        return Vec(self.emitter, raw, self.dtype)

    def __add__(self, other: Vec | float) -> Vec:
        return self._apply("add", other)

    def __sub__(self, other: Vec | float) -> Vec:
        return self._apply("sub", other)

    def __mul__(self, other: Vec | float) -> Vec:
        return self._apply("mul", other)

    def __neg__(self) -> Vec:
        return self.like(self.emitter.builder.fneg(self.raw))

    def __abs__(self) -> Vec:
        return self.magnitude().view(self.dtype)

    def __truediv__(self, other: Vec | float) -> Vec:
        return self._apply("div", other)

    def __and__(self, other: Vec | int) -> Vec:
        return self._apply("and_", other)

    def __or__(self, other: Vec | int) -> Vec:
        return self._apply("or_", other)

    def __xor__(self, other: Vec | int) -> Vec:
        return self._apply("xor", other)

    def __lshift__(self, bits: int) -> Vec:
        return self._apply("shl", bits)

    def __rshift__(self, bits: int) -> Vec:
        return self._apply("lshr", bits)

    def filled(self, value: float) -> Vec:
        return self.like(self._operand(value))

    def __lt__(self, other: Vec | float) -> Bool:
        return self._compare("<", other)

    def __le__(self, other: Vec | float) -> Bool:
        return self._compare("<=", other)

    def equals(self, other: Vec | float) -> Bool:
        return self._compare("==", other)

    def is_nan(self) -> Bool:
        return ~self.equals(self)

    def canonical(self) -> Vec:
        """With one NaN for all. Which one a sum keeps follows the order of an FMA's registers."""
        return self.nan_where(self.is_nan())

    def nan_where(self, condition: Bool) -> Vec:
        """All bits set spell a NaN, and setting them is cheaper than a blend."""
        bits = self.view(bits_dtype(self.dtype))
        mask = self.emitter.builder.sext(condition.raw, bits.raw.type)
        return (bits | bits.like(mask)).view(self.dtype)

    def _compare(self, relation: str, other: Vec | float) -> Bool:
        builder = self.emitter.builder
        compare = builder.fcmp_ordered if self.dtype.kind == "f" else builder.icmp_signed
        return Bool(self.emitter, compare(relation, self.raw, self._operand(other)))

    def fma(self, factor: Vec | float, addend: Vec) -> Vec:
        """self * factor + addend, rounded once where the CPU can."""
        return self._intrinsic("fmuladd", factor, addend)

    def pinned(self) -> Vec:
        """The same value, computed before any load that follows.

        LLVM otherwise hoists the loads of a full register tile above its FMAs, and spills them.
        """
        machine, size = self.emitter.machine, self.lanes * self.dtype.itemsize
        if size not in (16, 32, 64) or size > machine.register_bytes:
            return self
        constraints = f"={'v' if machine.is_x86 else 'w'},0,~{{memory}}"
        signature = ir.FunctionType(self.raw.type, [self.raw.type])
        return self.like(self.emitter.builder.asm(signature, "", constraints, [self.raw], True))

    def floor(self) -> Vec:
        return self._intrinsic("floor")

    def rounded_to_half(self) -> Vec:
        if self.emitter.machine.converts_half:
            return self.astype(_HALF).astype(self.dtype)
        return _widen_half(_narrow_to_half(self))

    def to_float(self, dtype: np.dtype) -> Vec:
        return self._cast("sitofp", dtype)

    def sqrt(self) -> Vec:
        return self._intrinsic("sqrt")

    def max(self, other: Vec) -> Vec:
        """The larger of each pair, or this vector's lane where either is NaN."""
        if self.dtype.kind == "f":
            return (self < other).select(other, self)
        return self._intrinsic("smax", other)

    def min(self, other: Vec) -> Vec:
        """The smaller of each pair, or this vector's lane where either is NaN."""
        return (other < self).select(other, self)

    def magnitude(self) -> Vec:
        """The bits of the absolute value. They order as the values do, with NaN above infinity."""
        bits = self.view(bits_dtype(self.dtype))
        return bits & int(np.iinfo(bits.dtype).max)

    def shuffle(self, picks: Iterable[int], other: Vec | None = None) -> Vec:
        """The picked lanes of this vector followed by `other`."""
        indices = [I32(pick) for pick in picks]
        second = self.raw.type(ir.Undefined) if other is None else other.raw
        mask = ir.VectorType(I32, len(indices))(indices)
        return self.like(self.emitter.builder.shuffle_vector(self.raw, second, mask))

    def fold(self, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """A power-of-two number of lanes combined pairwise, into a vector of one."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).fold(
            combine
        )

    def _cast(self, instruction: str, dtype: np.dtype) -> Vec:
        emit = getattr(self.emitter.builder, instruction)
        target = ir.VectorType(element_type(dtype), self.lanes)
        return Vec(self.emitter, emit(self.raw, target), dtype)

    def view(self, dtype: np.dtype) -> Vec:
        return self._cast("bitcast", dtype)

    def astype(self, dtype: np.dtype) -> Vec:
        """Another width of the same kind."""
        if dtype == self.dtype:
            return self
        widen, narrow = ("fpext", "fptrunc") if dtype.kind == "f" else ("sext", "trunc")
        return self._cast(widen if dtype.itemsize > self.dtype.itemsize else narrow, dtype)


class Pointer(Value):
    """An address and the dtype found there. Offsets count elements.

    Halves load as singles, and a store converts to the pointer's dtype. Indexing reads and writes
    one integer.
    """

    def __init__(self, emitter: Emitter, raw: ir.Value, dtype: np.dtype = INDEX) -> None:
        super().__init__(emitter, raw)
        self.dtype = dtype

    @property
    def loaded_dtype(self) -> np.dtype:
        return _SINGLE if self.dtype == _HALF else self.dtype

    def of(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.emitter, self.raw, dtype)

    def at_byte(self, offset: Index, dtype: np.dtype = INDEX) -> Pointer:
        return (self.of(np.dtype(np.int8)) + offset).of(dtype)

    def address(self) -> Int:
        return Int(self.emitter, self.emitter.builder.ptrtoint(self.raw, I64))

    def __add__(self, offset: Index) -> Pointer:
        if _is(offset, 0):
            return self
        emitter = self.emitter
        step = element_type(self.dtype)
        raw = emitter.builder.gep(self.raw, [emitter.int(offset).raw], source_etype=step)
        return Pointer(emitter, raw, self.dtype)

    def __getitem__(self, offset: Index) -> Int:
        builder = self.emitter.builder
        raw = builder.load((self + offset).raw, typ=element_type(self.dtype))
        return Int(self.emitter, builder.sext(raw, I64))

    def __setitem__(self, offset: Index, value: Index) -> None:
        builder = self.emitter.builder
        raw = builder.trunc(self.emitter.int(value).raw, element_type(self.dtype))
        builder.store(raw, (self + offset).raw)

    def load(self, lanes: int) -> Vec:
        if self.dtype == _HALF and not self.emitter.machine.converts_half:
            return _widen_half(self.of(bits_dtype(_HALF)).load(lanes))
        shape = ir.VectorType(element_type(self.dtype), lanes)
        raw = self.emitter.builder.load(self.raw, typ=shape, align=self.dtype.itemsize)
        loaded = Vec(self.emitter, raw, self.dtype)
        return loaded.astype(self.loaded_dtype)

    def broadcast(self, lanes: int) -> Vec:
        return self.load(1).shuffle([0] * lanes)

    def store(self, vector: Vec) -> None:
        if self.dtype == _HALF:
            vector = vector.astype(_SINGLE)  # x86 converts to half from single only
            if not self.emitter.machine.converts_half:
                self.of(bits_dtype(_HALF)).store(_narrow_to_half(vector))
                return
        raw = vector.astype(self.dtype).raw
        self.emitter.builder.store(raw, self.raw, align=self.dtype.itemsize)

    def prefetch(self) -> None:
        """Ask for this line in the level-2 cache. Any address will do: a prefetch never faults."""
        self.emitter.invoke("llvm.prefetch.p0", ir.VoidType(), self.raw, I32(0), I32(2), I32(1))

    # Sequentially consistent operations on one shared integer.

    def atomic_load(self) -> Int:
        return Int(self.emitter, self.emitter.builder.load_atomic(self.raw, "seq_cst", 8, typ=I64))

    def _atomic(self, operation: str, value: Index) -> Int:
        emitter = self.emitter
        raw = emitter.builder.atomic_rmw(operation, self.raw, emitter.int(value).raw, "seq_cst")
        return Int(emitter, raw)

    def exchange(self, value: Index) -> Int:
        return self._atomic("xchg", value)

    def fetch_add(self, value: Index) -> Int:
        return self._atomic("add", value)

    def replace(self, expected: int, value: int) -> Bool:
        """Store `value` if the integer is `expected`, and tell whether it was."""
        builder: Any = self.emitter.builder
        outcome = builder.cmpxchg(self.raw, I64(expected), I64(value), "seq_cst")
        return Bool(self.emitter, builder.extract_value(outcome, 1))


_REBIAS = (127 - 15) << 23  # the difference between the exponent fields of single and half


def _widen_half(half_bits: Vec) -> Vec:
    bits = half_bits.astype(_INT32)
    shifted = (bits & 0x7FFF) << 13
    finite = (shifted.view(_SINGLE) * 2.0**112).view(_INT32)  # also normalises a subnormal
    magnitude = (shifted < (0x7C00 << 13)).select(finite, shifted | 0x7F800000)
    return (magnitude | ((bits & 0x8000) << 16)).view(_SINGLE)


def _narrow_to_half(single: Vec) -> Vec:
    bits = single.magnitude()
    # Adding 0.5 leaves a subnormal half, correctly rounded, in the low bits.
    subnormal = (bits.view(_SINGLE) + 0.5).view(_INT32) - (126 << 23)
    to_even = (bits >> 13) & 1
    normal = (bits - _REBIAS + 0xFFF + to_even) >> 13
    infinity = single.emitter.vector([0x7C00] * single.lanes, _INT32)
    number = (bits < (_REBIAS + (1 << 23))).select(subnormal, normal.min(infinity))
    magnitude = (bits < 0x7F800001).select(number, infinity | 0x200)
    return magnitude | ((single.view(_INT32) >> 16) & 0x8000)
