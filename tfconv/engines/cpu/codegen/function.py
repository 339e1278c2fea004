"""Control flow for the kernel language: a Python `for` unrolls, a `with` runs in the kernel.

No optimiser runs on the IR, which keeps compiling quick. So values that change in a loop or a
branch are named in its `carry` list, and a generator hoists what it wants hoisted.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import attrs
import numpy as np
from llvmlite import ir

from tfconv.engines.cpu.codegen.values import (
    ADDRESS,
    I32,
    I64,
    INDEX,
    Bool,
    Emitter,
    Index,
    Int,
    Pointer,
    element_type,
)
from tfconv.engines.cpu.machine import CACHE_LINE, Machine

R = TypeVar("R")
Carry = list[Any]


class Routine:
    """A frozen attrs description of one generated function. Its fields are its cache key.

    `emit` takes a Function and then the function's parameters, each annotated Int or Pointer, and
    may return an Int. A routine can call the routines in its fields, which are compiled apart and
    shared.
    """

    emit: Callable[..., Int | None]
    # A routine that only strings calls together compiles five times sooner if left unoptimised.
    hot: ClassVar[bool] = True

    @property
    def callees(self) -> list[Routine]:
        fields = attrs.astuple(self, recurse=False)  # type: ignore[arg-type]
        flat = (item for f in fields for item in (f if isinstance(f, tuple) else (f,)))
        return [item for item in flat if isinstance(item, Routine)]


def callee_symbol(position: int) -> str:
    return f"callee_{position}"


class Function(Emitter):
    """The function being generated for one routine."""

    SYMBOL = "routine"

    def __init__(self, routine: Routine, machine: Machine) -> None:
        parameters = list(inspect.signature(routine.emit).parameters.values())[1:]
        types = [ADDRESS if p.annotation in (Pointer, "Pointer") else I64 for p in parameters]
        self.module = ir.Module(context=ir.Context())
        self.module.triple = machine.triple
        self._function = ir.Function(self.module, ir.FunctionType(I64, types), self.SYMBOL)
        self._function.attributes.add("nounwind")
        self._callees = routine.callees
        self._locals = ir.IRBuilder(self._block())
        body = self._block()
        super().__init__(ir.IRBuilder(body), machine)

        arguments = [(Int if a.type == I64 else Pointer)(self, a) for a in self._function.args]
        result = routine.emit(self, *arguments)
        self.builder.ret(I64(0) if result is None else result.raw)
        self._locals.branch(body)

    def _block(self) -> ir.Block:
        return self._function.append_basic_block()

    def _join(self, carry: Carry, *arrivals: tuple[ir.Block, Carry]) -> None:
        """Replace each carried value by the one from whichever block ran last."""
        for position, value in enumerate(carry):
            carry[position] = value.like(self.builder.phi(value.raw.type))
            for block, values in arrivals:
                carry[position].raw.add_incoming(values[position].raw, block)

    @contextlib.contextmanager
    def loop(
        self, stop: Index, *, start: Index = 0, step: Index = 1, carry: Carry | None = None
    ) -> Iterator[Int]:
        """Run the body for each of `range(start, stop, step)`."""
        carry = [] if carry is None else carry
        builder, first = self.builder, self.int(start)
        with self.when(first < stop, carry):
            entry, body = builder.block, self._block()
            builder.branch(body)
            builder.position_at_end(body)
            counter = [first]
            self._join(counter, (entry, [first]))
            self._join(carry, (entry, list(carry)))
            at_top = [*counter, *carry]
            yield counter[0]
            following = counter[0] + step
            for top, bottom in zip(at_top, [following, *carry], strict=True):
                top.raw.add_incoming(bottom.raw, builder.block)
            after = self._block()
            builder.cbranch((following < stop).raw, body, after)
            builder.position_at_end(after)

    @contextlib.contextmanager
    def loops(self, stops: Sequence[Index], carry: Carry | None = None) -> Iterator[list[Int]]:
        """One nested loop per stop, the first outermost."""
        with contextlib.ExitStack() as nest:
            yield [
                self.int(0)
                if isinstance(stop, int) and stop == 1
                else nest.enter_context(self.loop(stop, carry=carry))
                for stop in stops
            ]

    def vectors(self, count: Index, widths: Sequence[int]) -> Iterator[tuple[int, Int]]:
        """Cover `range(count)` by a loop for each width, the last of them 1 or a divisor of it.

        The body of `for lanes, first in k.vectors(...)` is emitted once per width.
        """
        count, done = self.int(count), self.int(0)
        for lanes in widths:
            end = count - (count - done) % lanes
            with self.loop(end, start=done, step=lanes) as first:
                yield lanes, first
            done = end

    @contextlib.contextmanager
    def when(self, condition: Bool, carry: Carry | None = None) -> Iterator[None]:
        carry = [] if carry is None else carry
        builder = self.builder
        skipped = (builder.block, list(carry))
        body, after = self._block(), self._block()
        builder.cbranch(condition.raw, body, after)
        builder.position_at_end(body)
        yield
        taken = (builder.block, list(carry))
        builder.branch(after)
        builder.position_at_end(after)
        self._join(carry, skipped, taken)

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[Bool], None]]:
        """Run the body until a condition handed to the yielded function holds."""
        builder = self.builder
        body, after = self._block(), self._block()

        def stop_if(condition: Bool) -> None:
            rest = self._block()
            builder.cbranch(condition.raw, after, rest)
            builder.position_at_end(rest)

        builder.branch(body)
        builder.position_at_end(body)
        yield stop_if
        builder.branch(body)
        builder.position_at_end(after)

    def leave(self, result: Index = 0) -> None:
        """Return early. Use it as the last statement under a `when`."""
        self.builder.ret(self.int(result).raw)
        self.builder.position_at_end(self._block())

    def local(self, count: int, dtype: np.dtype = INDEX) -> Pointer:
        """An array on the stack."""
        array = self._locals.alloca(element_type(dtype), count)
        array.align, array.type = CACHE_LINE, ADDRESS
        return Pointer(self, array, dtype)

    def table(self, values: Sequence[Index]) -> Pointer:
        """The values, in an array on the stack."""
        table = self.local(len(values))
        for position, value in enumerate(values):
            table[position] = value
        return table

    def read(self, record: Callable[..., R], table: Pointer, position: Index = 0) -> R:
        """Load one of a table's records, each a named tuple of integers."""
        size = len(record._fields)  # type: ignore[attr-defined]
        start = table + position * size
        return record(*(start[field] for field in range(size)))

    def _raw(self, arguments: Sequence[Index | Pointer]) -> list[ir.Value]:
        return [(a if isinstance(a, Pointer) else self.int(a)).raw for a in arguments]

    def call(self, callee: Routine | Int | str, *arguments: Index | Pointer) -> Int:
        """Call a routine, an address, or a function of Python's C API by name."""
        raw = self._raw(arguments)
        if isinstance(callee, Int):
            signature = ir.FunctionType(I64, [argument.type for argument in raw])
            function = self.builder.inttoptr(callee.raw, signature.as_pointer())
            return Int(self, self.builder.call(function, raw))
        name = callee if isinstance(callee, str) else callee_symbol(self._callees.index(callee))
        return Int(self, self.invoke(name, I64, *raw))

    def pause(self) -> None:
        """Idle for a few dozen cycles of a spin-wait."""
        if self.machine.is_x86:
            self.invoke("llvm.x86.sse2.pause", ir.VoidType())
        else:
            self.invoke("llvm.aarch64.isb", ir.VoidType(), I32(15))


def dot(first: Sequence[Index], second: Sequence[Index]) -> Index:
    return sum(a * b for a, b in zip(first, second, strict=True))
