"""The values of the kernel language. Using an operator on one emits its instruction."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
from llvmlite import ir

from tfconv.engines.cpu.codegen import halves
from tfconv.engines.cpu.machine import Machine
from tfconv.graph.dtypes import is_half

INDEX = np.dtype(np.int64)
_SINGLE, _DOUBLE, _INT32 = map(np.dtype, ("float32", "float64", "int32"))
# Two 16-bit integers in a lane. Multiplying two such gives the sum of both products, and adding
# treats the lanes as the 32-bit integers that those are.
PAIRS = np.dtype([("low", np.int16), ("high", np.int16)])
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
    """A vector of floats or integers, of any length: LLVM splits or widens it to fit."""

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
        if self.dtype != PAIRS:
            return self._apply("mul", other)
        # LLVM makes one instruction of this on x86.
        builder = self.emitter.builder
        split = ir.VectorType(ir.IntType(16), 2 * self.lanes)
        a, b = (
            Vec(self.emitter, builder.bitcast(raw, split), PAIRS["low"]).astype(_INT32)
            for raw in (self.raw, self._operand(other))
        )
        products = a * b
        low, high = (products.shuffle(range(first, products.lanes, 2)) for first in (0, 1))
        return (low + high).view(PAIRS)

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
        return self.nan_where(self.is_nan()) if self.dtype.kind == "f" else self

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
        if self.dtype.kind != "f":
            return self * factor + addend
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

    def rounded_to(self, half: np.dtype) -> Vec:
        """Singles with the values that they would have as float16 or bfloat16."""
        return halves.widened(halves.narrowed(self, half), half)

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
        """Integers wrap. A float becomes the nearest integer, and must be below 2**51."""
        if dtype == self.dtype:
            return self
        if self.dtype.kind == "f" and dtype.kind != "f":
            # Adding this leaves the integer in the low bits. Only AVX-512 has an instruction.
            bias = self.astype(_DOUBLE).filled(1.5 * 2**52)
            return ((self.astype(_DOUBLE) + bias).view(INDEX) - bias.view(INDEX)).astype(dtype)
        is_unsigned = self.dtype.kind == "u"
        if dtype.kind == "f" and self.dtype.kind != "f":
            return self._cast("uitofp" if is_unsigned else "sitofp", dtype)
        widen = "fpext" if dtype.kind == "f" else "zext" if is_unsigned else "sext"
        narrow = "fptrunc" if dtype.kind == "f" else "trunc"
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
        return _SINGLE if is_half(self.dtype) else self.dtype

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
        if is_half(self.dtype):
            return halves.widened(self.of(bits_dtype(self.dtype)).load(lanes), self.dtype)
        shape = ir.VectorType(element_type(self.dtype), lanes)
        raw = self.emitter.builder.load(self.raw, typ=shape, align=self.dtype.itemsize)
        return Vec(self.emitter, raw, self.dtype)

    def broadcast(self, lanes: int) -> Vec:
        return self.load(1).shuffle([0] * lanes)

    def store(self, vector: Vec) -> None:
        if is_half(self.dtype):
            bits = halves.narrowed(vector.astype(_SINGLE), self.dtype)
            self.of(bits.dtype).store(bits)
        else:
            raw = vector.astype(self.dtype).raw
            self.emitter.builder.store(raw, self.raw, align=self.dtype.itemsize)

    def prefetch(self, level: int = 2) -> None:
        """Ask for this line in a cache. Any address will do: a prefetch never faults."""
        locality = I32(4 - level)
        self.emitter.invoke("llvm.prefetch.p0", ir.VoidType(), self.raw, I32(0), locality, I32(1))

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
