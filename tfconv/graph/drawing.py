"""A graph as Graphviz text, and as a picture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tfconv.graph.errors import ArgumentTypeError
from tfconv.graph.nesting import flatten
from tfconv.graph.tensor import Node, Tensor, node_of, ordered

# Laying out a larger graph takes too long for a notebook's display hook.
_MOST_NODES = 1000
_LAYOUT_SECONDS = 10
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_graphviz(fetches: Any) -> str:
    """The graph behind a tensor, or a nest of them, in Graphviz's DOT language."""
    roots = []
    for fetch in flatten(fetches):
        if not isinstance(fetch, Tensor | Node):
            raise ArgumentTypeError(
                f"to_graphviz takes tensors, or lists, tuples or dicts of them, not {fetch!r}"
            )
        roots.append(node_of(fetch))
    return _dot(ordered(roots))


def picture(node: Node) -> str | None:
    """The graph as SVG, or None if it is too large or Graphviz's `dot` cannot draw it."""
    # Imported here to keep it out of `import tfconv`.
    import subprocess

    if len(nodes := ordered([node])) > _MOST_NODES:
        return None
    try:
        return subprocess.run(
            ["dot", "-Tsvg"],
            input=_dot(nodes),
            capture_output=True,
            encoding="utf-8",
            timeout=_LAYOUT_SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _dot(nodes: Sequence[Node]) -> str:
    numbers = {node: number for number, node in enumerate(nodes)}
    lines = ["digraph {", '  node [shape=box, style=rounded, fontname="sans-serif", fontsize=10]']
    for node, number in numbers.items():
        label = "\\n".join(map(_text, [node.name, node.op.kind, *map(str, node.specs)]))
        style = "" if node.inputs else ", style=dashed"
        lines.append(f'  n{number} [label="{label}"{style}]')
        for tensor in node.inputs:
            output = f' [label="{tensor.index}"]' if len(tensor.node.specs) > 1 else ""
            lines.append(f"  n{numbers[tensor.node]} -> n{number}{output}")
    return "\n".join([*lines, "}", ""])


def _text(text: str) -> str:
    """Part of a quoted label that shows just these characters."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return shown.translate(_ESCAPES)
