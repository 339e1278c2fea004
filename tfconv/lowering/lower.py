"""Lowering: cut a graph at its feeds, prune it, merge what is equal and number the rest."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tfconv.graph.errors import ArgumentError
from tfconv.graph.op import Effect, Op
from tfconv.graph.snapshot import Snapshot
from tfconv.graph.spec import is_known
from tfconv.graph.tensor import Node, Tensor, node_of, ordered
from tfconv.lowering.program import Instruction, Program
from tfconv.ops.array import ShapeOf
from tfconv.ops.boundary import without_boundary
from tfconv.ops.convolution import ConvolutionOp
from tfconv.ops.pad import Pad
from tfconv.ops.sources import Constant, Placeholder
from tfconv.ops.state import Assign, Group, Variable

# A node is fetched to run it for its effect.
Fetch = Tensor | Node


class Lowered(NamedTuple):
    """A program, and the arguments that it takes beside its feeds."""

    program: Program
    constants: list[Snapshot]
    variables: list[Variable]


def lower(fetches: Sequence[Fetch], feeds: Sequence[Tensor]) -> Lowered:
    """The program that computes the fetches from the feeds."""
    fed = {tensor: slot for slot, tensor in enumerate(feeds)}
    roots = [node_of(fetch) for fetch in fetches if fetch not in fed]
    nodes = ordered(roots, cut=fed)
    _check_feeds_suffice(nodes, roots, fed)
    _check_assignments(nodes, fed)
    nodes, stand_ins = _expand_boundaries(nodes)
    snapshots, first_slots = _merge_constants(nodes, first_slot=len(feeds))
    constants = range(len(feeds), len(feeds) + len(snapshots))
    variables = {node: node.op for node in nodes if type(node.op) is Variable}
    variable_slots = range(constants.stop, constants.stop + len(variables))
    first_slots.update(zip(variables, variable_slots, strict=True))
    is_random = any(node.op.effect is Effect.RANDOM for node in nodes)
    step = range(variable_slots.stop, variable_slots.stop + is_random)

    def slot_of(tensor: Tensor) -> int:
        if tensor in fed:
            return fed[tensor]
        return first_slots[stand_ins.get(tensor.node, tensor.node)] + tensor.index

    instructions: list[Instruction] = []

    def emit(op: Op, inputs: tuple[int, ...], count: int) -> int:
        first = instructions[-1].outputs.stop if instructions else step.stop
        instructions.append(Instruction(op, inputs, range(first, first + count)))
        return first

    computed: dict[tuple[Op, tuple[int, ...]], int] = {}
    updates: dict[int, int] = {}
    for node in nodes:
        op, count = node.op, len(node.specs)
        if node in first_slots or type(op) is Group:
            continue
        inputs = (*map(slot_of, node.inputs), *(step if op.effect is Effect.RANDOM else ()))
        if op.effect is not Effect.PURE:
            first = emit(op, inputs, count)
        # An equal pure op on the same slots has already computed the same values.
        elif (first := computed.get((op, inputs), -1)) < 0:
            first = computed[op, inputs] = emit(op, inputs, count)
        first_slots[node] = first
        if type(op) is Assign:
            target, value = inputs
            updates[target] = emit(op, (updates[target], value), 1) if target in updates else first

    program = Program(
        feeds=range(len(feeds)),
        constants=constants,
        variables=variable_slots,
        step=step,
        instructions=tuple(instructions),
        results=tuple(slot_of(fetch) if isinstance(fetch, Tensor) else None for fetch in fetches),
        updates=tuple(updates.items()),
        size_arguments=_size_arguments(instructions, constants),
    )
    return Lowered(program, snapshots, list(variables.values()))


def _check_feeds_suffice(nodes: list[Node], roots: list[Node], fed: dict[Tensor, int]) -> None:
    """A placeholder may go unfed only if nothing but its shape is used, and that is known."""
    unfed = [node for node in nodes if type(node.op) is Placeholder]
    if not unfed:
        return
    read = set(roots)
    for node in reversed(nodes):
        if (node in read or node.op.effect is not Effect.PURE) and type(node.op) is not ShapeOf:
            read.update(tensor.node for tensor in node.inputs if tensor not in fed)
    missing = [
        f"{node.name!r} ({node.specs[0]})"
        for node in unfed
        if node in read or not is_known(node.specs[0].shape)
    ]
    if missing:
        raise ArgumentError(
            f"no feed for the placeholder {' or '.join(missing)}; give it a value among the feeds, "
            "as in session.run(y, {x: array}), or list it, as in session.compile(y, [x])"
        )


def _check_assignments(nodes: list[Node], fed: dict[Tensor, int]) -> None:
    """A run has no order among its updates, so only additions may share a variable."""
    first_to_assign: dict[Node, Node] = {}
    for node in nodes:
        if type(node.op) is not Assign:
            continue
        target = node.inputs[0]
        if target in fed:
            raise ArgumentError(
                f"the variable {target.name!r} is both fed and, by {node.name!r}, assigned; "
                "to give it a value, feed the value of a tc.assign in a run of its own"
            )
        rival = first_to_assign.setdefault(target.node, node)
        if rival is not node and not (node.op.accumulate and rival.op == node.op):
            raise ArgumentError(
                f"{rival.name!r} and {node.name!r} both update the variable {target.name!r} in "
                "one run, where neither comes first; run them one after the other, or make "
                "both tc.assign_add"
            )


def _expand_boundaries(nodes: list[Node]) -> tuple[list[Node], dict[Node, Node]]:
    """Adds the ops that stand in for each convolution whose padding is not zeros.

    The original stays, unread, so that its shape rule reports errors in the user's terms.
    """
    expanded: list[Node] = []
    stand_ins: dict[Node, Node] = {}
    for node in nodes:
        expanded.append(node)
        if isinstance(node.op, ConvolutionOp) and node.op.boundary != "constant":
            stand_ins[node] = without_boundary(node.op, node.inputs).node
            expanded += ordered([stand_ins[node]], cut=node.inputs)
    return expanded, stand_ins


def _merge_constants(nodes: list[Node], first_slot: int) -> tuple[list[Snapshot], dict[Node, int]]:
    """The distinct snapshots, and each constant node's slot."""
    snapshots: list[Snapshot] = []
    slots: dict[Node, int] = {}
    first_with: dict[Hashable, Snapshot] = {}
    positions: dict[Hashable, int] = {}
    for node in nodes:
        if type(node.op) is not Constant:
            continue
        snapshot = node.op.snapshot
        key = snapshot.fingerprint()
        # Only look-alikes are read in full. Keying them by digest keeps many of them linear.
        if first_with.setdefault(key, snapshot) != snapshot:
            key = (key, snapshot.digest())
        position = positions.setdefault(key, len(snapshots))
        if position == len(snapshots):
            snapshots.append(snapshot)
        slots[node] = first_slot + position
    return snapshots, slots


def _size_arguments(instructions: list[Instruction], constants: range) -> frozenset[int]:
    """The arguments whose values reach a shape rule or a rewrite."""
    sizes: set[int] = set()
    for op, inputs, outputs in reversed(instructions):
        sizes.update(inputs[index] for index in op.size_operands if index < len(inputs))
        if type(op) is Pad and inputs[2] in constants:
            sizes.add(inputs[2])
        if type(op) is not ShapeOf and not sizes.isdisjoint(outputs):
            sizes.update(inputs)
    return frozenset(slot for slot in sizes if slot < constants.stop)
