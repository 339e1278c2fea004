"""Lowering: cut a graph at its feeds, prune it, merge what is equal and number the rest."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tfconv.graph.errors import ArgumentError
from tfconv.graph.op import Effect, Op
from tfconv.graph.snapshot import Snapshot
from tfconv.graph.spec import is_known
from tfconv.graph.tensor import Node, Tensor, ordered
from tfconv.lowering.program import Instruction, Program
from tfconv.ops.array import ShapeOf
from tfconv.ops.sources import Constant, Placeholder

# A node is fetched to run it for its effect.
Fetch = Tensor | Node


def lower(fetches: Sequence[Fetch], feeds: Sequence[Tensor]) -> tuple[Program, list[Snapshot]]:
    """The program that computes the fetches from the feeds, and its constant arguments."""
    fed = {tensor: slot for slot, tensor in enumerate(feeds)}
    roots = [_node_of(fetch) for fetch in fetches if fetch not in fed]
    nodes = ordered(roots, cut=fed)
    _check_feeds_suffice(nodes, roots, fed)
    snapshots, first_slots = _merge_constants(nodes, first_slot=len(feeds))
    constants = range(len(feeds), len(feeds) + len(snapshots))

    def slot_of(tensor: Tensor) -> int:
        return fed[tensor] if tensor in fed else first_slots[tensor.node] + tensor.index

    instructions = []
    computed: dict[tuple[Op, tuple[int, ...]], int] = {}
    free_slot = constants.stop
    for node in nodes:
        if node in first_slots:
            continue
        inputs = tuple(map(slot_of, node.inputs))
        if node.op.effect is Effect.PURE and node.specs:
            # An equal pure op on the same slots has already computed the same values.
            first_slots[node] = computed.setdefault((node.op, inputs), free_slot)
        if first_slots.setdefault(node, free_slot) == free_slot:
            outputs = range(free_slot, free_slot + len(node.specs))
            instructions.append(Instruction(node.op, inputs, outputs))
            free_slot = outputs.stop

    program = Program(
        feeds=range(len(feeds)),
        constants=constants,
        instructions=tuple(instructions),
        results=tuple(slot_of(fetch) if isinstance(fetch, Tensor) else None for fetch in fetches),
        size_arguments=_size_arguments(instructions, argument_count=constants.stop),
    )
    return program, snapshots


def _node_of(fetch: Fetch) -> Node:
    return fetch.node if isinstance(fetch, Tensor) else fetch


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
            f"no feed for the placeholder {' or '.join(missing)}; give it a value, as in "
            "session.run(y, {x: array}), or list it, as in session.compile(y, [x])"
        )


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


def _size_arguments(instructions: list[Instruction], argument_count: int) -> frozenset[int]:
    """The arguments whose values reach a shape rule."""
    sizes: set[int] = set()
    for op, inputs, outputs in reversed(instructions):
        sizes.update(inputs[index] for index in op.size_operands if index < len(inputs))
        if type(op) is not ShapeOf and not sizes.isdisjoint(outputs):
            sizes.update(inputs)
    return frozenset(slot for slot in sizes if slot < argument_count)
