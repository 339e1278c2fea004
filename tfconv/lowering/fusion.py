"""Fusing elementwise ops with each other, and into the convolutions that feed them."""

from __future__ import annotations

import collections

import attrs

from tfconv.lowering.bound import Convolve, FusedSum, View
from tfconv.lowering.flow import Flow
from tfconv.lowering.program import Instruction
from tfconv.ops.array import Cast
from tfconv.ops.elementwise import Elementwise
from tfconv.ops.expression import FUSIBLE, Expression, Term, is_fusible_dtype
from tfconv.ops.fused import Fused
from tfconv.ops.geometry import Convolution, Primitive
from tfconv.ops.reduction import Reduce

# These keep a kernel quick to compile, and most of its addresses in registers.
MOST_TERMS = 48
MOST_OPERANDS = 20


@attrs.define(eq=False)
class _Group:
    """Ops of one shape, the last one first. They all run where that one stood."""

    position: int
    shape: tuple[int, ...]
    is_summed: bool  # it will become part of a sum, which has no other result
    members: list[Instruction] = attrs.field(factory=list)
    inputs: set[int] = attrs.field(factory=set)
    results: list[int] = attrs.field(factory=list)

    def admit(self, instruction: Instruction, is_result: bool) -> bool:
        slot = instruction.outputs.start
        inputs = self.inputs.union(instruction.inputs) - {slot}
        operands = len(inputs) + len(self.results) + is_result
        is_full = len(self.members) == MOST_TERMS or operands > MOST_OPERANDS
        if self.members and (is_full or (is_result and self.is_summed)):
            return False
        self.members.append(instruction)
        self.inputs = inputs
        if is_result:
            self.results.append(slot)
        return True


def fuse_elementwise(flow: Flow) -> None:
    """Every fusible op of a run becomes part of a `Fused`."""
    groups = _groups(flow)
    renamed: dict[int, int] = {}

    def visit(instruction: Instruction) -> dict[int, int] | None:
        group = groups.get(instruction.outputs.start) if instruction.outputs else None
        if group is None:
            return None
        expression, inputs = _expression(flow, group)
        first = flow.emit(Fused(expression), *(renamed.get(slot, slot) for slot in inputs))
        results = {slot: first + n for n, slot in enumerate(group.results)}
        renamed.update(results)
        return results

    if groups:
        flow.rebuild(visit)


def fuse_sums(flow: Flow) -> None:
    """A `Fused` that only a sum reads is never stored."""
    readers = flow.readers()

    def rule(flow: Flow, instruction: Instruction) -> int | None:
        op, (slot,), outputs = instruction
        assert type(op) is Reduce
        fused, shape = flow.op(slot), flow.shape(slot)
        is_needless = flow.cells(slot) == flow.cells(outputs.start)
        if type(fused) is not Fused or readers[slot] > 1 or is_needless or not _is_plain_sum(op):
            return None
        _, inputs, results = flow.producers[slot]
        runs = slice(op.axes[0]), slice(op.axes[0], op.axes[-1] + 1), slice(op.axes[-1] + 1, None)
        shapes = [(1,) * (len(shape) - len(flow.shape(n))) + flow.shape(n) for n in inputs]
        if len(results) > 1 or not all(
            each[run] == shape[run] or set(each[run]) == {1} for each in shapes for run in runs
        ):
            return None
        total = flow.emit(FusedSum(fused.expression, op.axes), *inputs)
        return flow.view(total, flow.shape(outputs.start))

    flow.apply(rule, Reduce)


def _is_plain_sum(op: object) -> bool:
    """Whether it is a sum over one run of axes."""
    if type(op) is not Reduce or op.function != "sum" or not op.axes:
        return False
    return op.axes[-1] - op.axes[0] < len(op.axes)


def fuse_epilogues(flow: Flow) -> None:
    """A `Fused` that alone reads a convolution is applied before that result is stored.

    This covers a normalisation's scale too. Multiplying it into the filter instead would save one
    operation per output, but could overflow, or turn a zero weight into NaN, where this does not.
    """
    readers = flow.readers()
    positions = {slot: n for n, each in enumerate(flow.instructions) for slot in each.outputs}

    def rule(flow: Flow, instruction: Instruction) -> int | None:
        inputs = instruction.inputs
        # The convolution moves to where the `Fused` is, so the latest one moves least.
        for index in sorted(range(len(inputs)), key=lambda n: -positions.get(inputs[n], -1)):
            slot = inputs[index]
            if readers[slot] == 1 and type(flow.op(slot)) is View:
                slot = flow.source(slot)
            if readers[slot] == 1 and type(flow.op(slot)) is Convolve:
                fused = _with_epilogue(flow, flow.producers[slot], instruction, index)
                if fused is not None:
                    return fused
        return None

    flow.apply(rule, Fused)


def _groups(flow: Flow) -> dict[int, _Group]:
    """The groups, by the slot of their last op.

    An op may join only the group that is the first to read it. Its other readers then still come
    after it, so the order stays valid and no search for cycles is needed.
    """
    prepared = flow.prepared()
    end = len(flow.instructions)
    readers: dict[int, set[int]] = collections.defaultdict(set)
    readers.update((slot, {end}) for slot in flow.outputs if slot is not None)
    at: dict[int, _Group] = {}
    for index, instruction in reversed(list(enumerate(flow.instructions))):
        position, slot = index, instruction.outputs.start
        if is_fusible(flow, instruction) and slot not in prepared:
            group = at.get(min(readers[slot]))
            shape = flow.shape(slot)
            if group and group.shape == shape and group.admit(instruction, len(readers[slot]) > 1):
                position = group.position
            else:
                reader, *others = readers[slot]
                is_alone = not others and reader != end
                is_summed = is_alone and _is_plain_sum(flow.instructions[reader].op)
                at[index] = _Group(index, shape, is_summed)
                at[index].admit(instruction, is_result=True)
        for operand in instruction.inputs:
            readers[operand].add(position)
    return {group.results[0]: group for group in at.values()}


def is_fusible(flow: Flow, instruction: Instruction) -> bool:
    op, inputs, outputs = instruction
    return (type(op) is Cast or (type(op) is Elementwise and op.function in FUSIBLE)) and all(
        is_fusible_dtype(flow.specs[slot].dtype) for slot in (*inputs, *outputs)
    )


def _expression(flow: Flow, group: _Group) -> tuple[Expression, list[int]]:
    members = group.members[::-1]
    read = dict.fromkeys(slot for member in members for slot in member.inputs)
    inputs = [slot for slot in read if slot in group.inputs]
    numbers = {slot: number for number, slot in enumerate(inputs)}
    terms: list[Term] = []
    for op, arguments, outputs in members:
        function = op.function if type(op) is Elementwise else "cast"
        slot = outputs.start
        term = Term(function, tuple(numbers[n] for n in arguments), flow.specs[slot].dtype)
        # Values that were recomputed for each reader meet again here. Each result needs its own.
        if term not in terms or slot in group.results:
            terms.append(term)
        numbers[slot] = len(inputs) + len(terms) - 1 - terms[::-1].index(term)
    dtypes = tuple(flow.specs[slot].dtype for slot in inputs)
    return Expression(dtypes, tuple(terms), tuple(numbers[n] for n in group.results)), inputs


def _with_epilogue(flow: Flow, producer: Instruction, fused: Instruction, index: int) -> int | None:
    """`fused`, whose operand at `index` is `producer`'s result or a view of it, as one op."""
    assert type(producer.op) is Convolve
    assert type(fused.op) is Fused
    convolution, result = producer.op.convolution, fused.outputs.start
    shape = flow.shape(result)
    if (
        len(fused.outputs) > 1
        or convolution.epilogue
        or convolution.primitive is Primitive.FILTER_GRADIENT
        or convolution.dtype != flow.specs[result].dtype
        or flow.shape(fused.inputs[index]) != shape
        or not all(map(flow.cells, (*producer.inputs, result)))
    ):
        return None
    others = [slot for n, slot in enumerate(fused.inputs) if n != index]
    shapes = [_operand_shape(convolution, shape, flow.shape(slot)) for slot in others]
    if not all(shapes):
        return None
    op = producer.op.changed(
        epilogue=_input_first(fused.op.expression, index), epilogue_shapes=tuple(shapes)
    )
    return flow.view(flow.emit(op, *producer.inputs, *map(flow.view, others, shapes)), shape)


def _operand_shape(
    convolution: Convolution, viewed: tuple[int, ...], operand: tuple[int, ...]
) -> tuple[int, ...]:
    """How an operand that broadcasts to `viewed` looks beside the result, or () if it is unfit."""
    result = convolution.result_shape
    operand = (1,) * (len(viewed) - len(operand)) + operand
    if operand == viewed:
        return result
    if set(operand) == {1}:
        return (1,) * len(result)
    if convolution.geometry.channels_first:
        per_channel = (1, result[1]) + (1,) * (len(result) - 2)
        return per_channel if viewed == result and operand == per_channel else ()
    if operand[-1] == result[-1] and set(operand[:-1]) == {1}:
        return (1,) * (len(result) - 1) + result[-1:]
    return ()


def _input_first(expression: Expression, index: int) -> Expression:
    def moved(value: int) -> int:
        return 0 if value == index else value + (value < index)

    inputs = list(expression.inputs)
    inputs.insert(0, inputs.pop(index))
    terms = (
        term._replace(arguments=tuple(map(moved, term.arguments))) for term in expression.terms
    )
    return Expression(tuple(inputs), tuple(terms), expression.results)
