"""Copying a graph with some of its tensors replaced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from tfconv.graph.tensor import Node, Tensor, ordered


def rebuilt(
    roots: Iterable[Tensor],
    replacements: Mapping[Tensor, Tensor],
    edit: Callable[[Tensor, Tensor], Tensor] = lambda old, new: new,
) -> dict[Tensor, Tensor]:
    """For each tensor that the roots depend on, its counterpart. What is unaffected is shared.

    `edit` gets each other tensor and its copy, and gives what should stand in its place.
    """
    copies = dict(replacements)
    for node in ordered((root.node for root in roots if root not in copies), cut=replacements):
        copy, inputs = node, tuple(copies[tensor] for tensor in node.inputs)
        if inputs != node.inputs:
            copy = Node(node.op, inputs, node.op.infer([t.spec for t in inputs]), node.name)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            if old not in copies:
                copies[old] = edit(old, new)
    return copies
